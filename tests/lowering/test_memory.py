"""A kernel gets only memory that is there."""

from unittest import mock

import pytest
import torch
from torch import nn

import specfx
from specfx.lowering.memory import Bounds
from specfx.lowering.pins import Pins, call_with
from tests.support.models import plain_decoding, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")
EAGERS_ERROR = "out of bounds for storage"


@pytest.mark.parametrize("options", [{}, {"role": "draft", "draft_weights": "int8"}])
def test_an_operand_whose_storage_was_freed_or_shrunk(options):
    layer, x = nn.Linear(64, 32), torch.randn(2, 64)
    layer.weight.data = torch.randn(33, 64)[1:]  # so its address is not null even when freed
    compiled = specfx.compile(layer, **options)
    expected = compiled(x)
    for tensor in (layer.weight, layer.bias, x):
        storage, values = tensor.untyped_storage(), tensor.clone()
        size = storage.nbytes()
        for smaller in (size - 4, 0):
            storage.resize_(smaller)
            with pytest.raises(RuntimeError, match=EAGERS_ERROR):
                compiled(x)
        storage.resize_(size)
        tensor.data.copy_(values)
        assert torch.equal(compiled(x), expected)


def test_a_view_further_on_in_a_storage_that_was_shrunk():
    compiled, rows = specfx.compile(nn.Linear(8, 4)), torch.randn(6, 8)
    first, last = rows[:2].detach(), rows[4:].detach()
    compiled(first)
    rows.untyped_storage().resize_(first.nbytes)
    compiled(first)
    with pytest.raises(RuntimeError, match=EAGERS_ERROR):
        compiled(last)


def test_logits_without_memory():
    logits = torch.randn(2, 50)
    logits.untyped_storage().resize_(0)
    for function in (specfx.sample, specfx.filter_logits):
        with pytest.raises(RuntimeError, match=EAGERS_ERROR):
            function(logits)


def test_a_weight_that_is_offloaded_between_two_steps():
    model, prompt = tiny(num_hidden_layers=1), random_prompt(5)
    weight, chunks = model.model.norm.weight, []
    speculator, values = specfx.Speculator(model), weight.clone()

    def offload(chunk):
        chunks.append(chunk)
        if len(chunks) == 4:
            weight.untyped_storage().resize_(0)

    with pytest.raises(RuntimeError, match=EAGERS_ERROR):
        speculator.generate([prompt], 8, on_chunk=offload)
    weight.untyped_storage().resize_(values.nbytes)
    weight.copy_(values)
    assert speculator.generate([prompt], 8).tokens == [plain_decoding(model, prompt, 8)]


@pytest.mark.parametrize("has_a_callback", [False, True])
def test_weights_are_checked_again_only_after_the_users_code(has_a_callback):
    model, prompt = tiny(num_hidden_layers=1), random_prompt(5)
    speculator, on_chunk = specfx.Speculator(model, reuse=False), [].append
    speculator.generate([prompt], 40)
    with mock.patch.object(Bounds, "check", autospec=True, side_effect=Bounds.check) as check:
        out = speculator.generate([prompt], 12, on_chunk=on_chunk if has_a_callback else None)
    assert out.tokens == [plain_decoding(model, prompt, 12)]
    assert check.call_count == 12 if has_a_callback else 3 <= check.call_count <= 7


def test_a_weight_that_is_transposed_in_its_own_memory_between_two_steps():
    model, prompt = tiny(num_hidden_layers=1), random_prompt(5)
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.mul_(30)

    def answer(**options):
        chunks = []

        def transpose(chunk):
            chunks.append(chunk)
            if len(chunks) in (4, 12):  # the second time takes it back
                weight.data = weight.data.t()

        speculator = specfx.Speculator(model, **options)
        return speculator.generate([prompt], 12, on_chunk=transpose).tokens[0]

    assert answer() == answer(eager=True) != plain_decoding(model, prompt, 12)


def test_an_operand_that_is_not_pinned_is_checked_in_each_call():
    layer, x = nn.Linear(8, 4), torch.randn(2, 8)
    compiled, pins = specfx.compile(layer), Pins(layer.parameters())
    for given in (x, torch.randn(2, 8), torch.randn(3, 8), torch.randn(2, 8)):
        torch.testing.assert_close(call_with(pins, compiled, given), layer(given))
    layer.weight = nn.Parameter(torch.randn(4, 8))
    torch.testing.assert_close(call_with(pins, compiled, x), layer(x))
    assert pins.notes
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=EAGERS_ERROR):
        call_with(pins, compiled, x)


def move(weight):
    """As offloading does. Its old memory is then put to another use."""
    old, weight.data = weight.data, weight.data.clone()
    old.zero_()


def test_a_shared_weight_that_an_eager_drafters_hook_moves():
    model, draft = tiny(num_hidden_layers=1), tiny(num_hidden_layers=1)
    prompt, draft.lm_head.weight = random_prompt(5), model.lm_head.weight
    draft.model.norm.register_forward_pre_hook(lambda *_: move(model.lm_head.weight))
    speculator = specfx.Speculator(model, draft, 2, draft_eager=True)
    assert speculator.generate([prompt], 24).tokens == [plain_decoding(model, prompt, 24)]


def test_a_weight_that_a_custom_op_moves_within_each_step():
    model, prompt = tiny(num_hidden_layers=1), random_prompt(5)
    expected = plain_decoding(model, prompt, 12)

    @torch.library.custom_op("specfx_tests::moving", mutates_args=())
    def moving(x: torch.Tensor) -> torch.Tensor:
        move(model.lm_head.weight)
        return x.clone()

    moving.register_fake(torch.empty_like)
    model.model.norm.register_forward_hook(lambda _, __, out: moving(out))
    speculator = specfx.Speculator(model)
    assert speculator.generate([prompt], 12).tokens == [expected]
    assert specfx.reports()[-1].replays["replayed"] > 0
