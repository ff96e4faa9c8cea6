"""A NaN or an infinity reaches no token that does not see it, in any lowering."""

from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch

import specfx
from specfx.ir import ops
from tests.support.devices import TRITON_DEVICE, quiet_interpreter
from tests.support.models import plain_decoding, random_prompt, sweep_of, tiny
from tests.support.npu_wheel import NPU_DEVICE, vendor_ops
from tests.support.operands import attention_inputs, expert_inputs, lowered, on_device, some_logits
from tests.support.targets import CPU, NPU, TRITON

pytestmark = [quiet_interpreter, pytest.mark.usefixtures("no_grad")]

DEVICES = {"reference": "cpu", "cpu": "cpu", "triton": TRITON_DEVICE, "npu": NPU_DEVICE}
LOWER = {each.lowering.name: each.lowering.lower for each in (CPU, TRITON, NPU)}
POISONS = torch.nan, -torch.inf
in_each_lowering = pytest.mark.parametrize("lowering", DEVICES)


@pytest.fixture(autouse=True)
def with_vendor_ops(request):
    """Only where they run, since a GPU's machine need not have their wheel."""
    is_needed = "npu" in request.node.callspec.params.values()
    with vendor_ops() if is_needed else nullcontext():
        yield


def run(lowering, op, *arguments):
    call = partial(lowered, LOWER[lowering], op) if lowering in LOWER else op
    return on_device(DEVICES[lowering], call, *arguments)


def check_slots(lowering, op, arguments, first, last, slots):
    """Query `q` sees the slots from `first[q]` to `last[q]`. Each of `slots` is spoilt in turn."""
    clean, written = run(lowering, op, *arguments), arguments[5] + arguments[6]
    assert clean.isfinite().all()
    for turn, (slot, which) in enumerate(product(slots, (1, 2))):
        own = [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]
        poison = POISONS[(turn // 2 + turn) % 2]
        own[which][written == slot, 0, 3] = own[which + 2][0, slot, 3] = poison
        result, sees = run(lowering, op, *own), (first <= slot) & (slot <= last)
        assert 0 < sees.sum() < len(sees)
        assert torch.equal(result[~sees], clean[~sees])
        assert torch.equal(result[:, 2:], clean[:, 2:])  # the heads of the other key head
        if which == 2 or poison is torch.nan:  # an infinite key may score -inf, and drop out
            assert not result[sees, :2, 3].isfinite().any()
        assert not own[which + 2][0, slot, 3].isfinite()


@pytest.mark.parametrize(
    "lowering", ["reference", "cpu", "npu", pytest.param("triton", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("spans", "capacity", "window", "slots"),
    [
        # A later draft, the other sequence's, and the last old token of the first sequence.
        ([(20, 4), (3, 2)], 128, 0, [22, 129, 19]),
        # Two sequences in one page; and tokens that leave the window in the course of the step.
        ([(60, 4), (3, 2)], 64, 0, [63, 64]),
        ([(20, 4), (3, 1)], 128, 6, [16]),
        ([(0, 36)], 128, 3, [1, 25]),
    ],
    ids=["drafts", "neighbours", "window", "prompt"],
)
def test_a_token_is_reached_only_by_what_it_sees(lowering, spans, capacity, window, slots):
    inputs = attention_inputs(torch.float16, spans, capacity=capacity)
    starts, last = inputs[5], inputs[5] + inputs[6]
    first = torch.maximum(starts, last - window + 1) if window else starts
    check_slots(lowering, ops.cached_attention, [*inputs, 0.25, window, 0.0], first, last, slots)


@in_each_lowering
def test_a_query_of_a_block_is_reached_only_by_what_it_sees(lowering):
    inputs = attention_inputs(torch.bfloat16, [(20, 4)], capacity=128)
    first, last = torch.tensor([0, 0, 0, 5]), torch.tensor([23, 20, 22, 23])
    arguments = [*inputs, first, last - first, 0.25]
    check_slots(lowering, ops.block_attention, arguments, first, last, [2, 22])


@in_each_lowering
def test_a_token_is_reached_by_no_other_token_and_no_expert_that_it_did_not_choose(lowering):
    x, weights, _, gate_up, down = expert_inputs(torch.float16, 5, 2, 4, 24, 16)
    # Token 3 chooses an expert on another rank, and token 4 is padding.
    ids = torch.tensor([[0, 1], [0, 1], [2, 0], [0, 7], [-1, -1]])
    arguments = x, weights, ids, gate_up, down, "silu", 0, 8
    clean = run(lowering, ops.moe_experts, *arguments)
    for each in (x[1], x[4], weights[3, 1], weights[4], gate_up[2:], down[2:]):
        each.fill_(torch.nan)
    result = run(lowering, ops.moe_experts, *arguments)
    assert torch.equal(result[[0, 3, 4]], clean[[0, 3, 4]])
    assert result[1:3].isnan().all()


@in_each_lowering
@pytest.mark.parametrize(("scoring", "groups"), [("softmax", 1), ("sigmoid", 4)])
def test_a_bad_row_is_routed_to_real_experts_and_sways_no_other(lowering, scoring, groups):
    logits, settings = torch.randn(4, 16), (None, scoring, 2, groups, 1, 0.0, 1.0, torch.float32)
    clean = run(lowering, ops.moe_route, logits, *settings)
    logits[1], logits[2, 5] = torch.nan, torch.inf
    weights, ids = run(lowering, ops.moe_route, logits, *settings)
    assert all(map(torch.equal, (weights[::3], ids[::3]), (each[::3] for each in clean)))
    assert all(len(set(own) & set(range(16))) == 2 for own in ids.tolist())
    assert weights[1].isnan().all()


@in_each_lowering
@pytest.mark.parametrize("settings", [{"top_k": 5}, {"top_p": 0.8, "min_p": 0.01}], ids=str)
def test_a_bad_row_sways_no_other_rows_draw(lowering, settings):
    logits = some_logits(5, 300, torch.float32, "dense", "masked").to(DEVICES[lowering])
    draw = partial(specfx.sample, logits, **settings, seed=1, lowering=lowering)
    clean = draw().tolist()
    logits[1, 7], logits[2], logits[3, 9] = torch.nan, -torch.inf, torch.inf
    assert draw().tolist() == [clean[0], -1, -1, 9, clean[4]]


@pytest.mark.parametrize("lowering", sweep_of(DEVICES, "cpu"))
def test_a_draft_whose_embedding_is_nan_is_only_rejected(lowering):
    sizes = {"num_hidden_layers": 1, "head_dim": 16}
    dtype, device = torch.float16 if lowering == "npu" else torch.float32, DEVICES[lowering]
    target, draft = (tiny(dtype=dtype, **sizes) for _ in range(2))
    target.model.embed_tokens.weight[70] = torch.nan
    draft.lm_head = torch.nn.Linear(draft.config.hidden_size, len(draft.lm_head.weight)).to(dtype)
    draft.lm_head.bias[70] = 1000
    prompts = [[token for token in random_prompt(n) if token != 70] for n in (9, 4)]
    expected = [plain_decoding(target, prompt, 6) for prompt in prompts]

    options = {"lowering": lowering, "draft_eager": True}
    speculator = specfx.Speculator(target.to(device), draft.to(device), 3, **options)
    assert speculator.draft_logits(prompts[0]).argmax(-1).tolist() == [70] * 3
    result = speculator.generate(prompts, max_new_tokens=6)
    assert result.tokens == expected
    assert result.stats.num_draft_tokens > 10
