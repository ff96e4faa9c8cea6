"""A kernel gets only memory that is there."""

import pytest
import torch
from torch import nn

import specfx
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
