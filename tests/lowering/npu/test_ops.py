"""What is particular to the Ascend lowering's ops, and the kernels' limits."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import specfx
from specfx.ir import ops
from specfx.lowering import npu
from specfx.lowering.npu import attention, vendor
from tests.support.npu_stand_ins import HALVES, STAND_INS
from tests.support.npu_wheel import NPU_DEVICE, needs_no_npu, vendor_ops
from tests.support.operands import (
    assert_near,
    assert_rounded,
    attention_inputs,
    block_inputs,
    dtypes,
    exactly,
    expert_inputs,
    layouts,
    leading,
    random,
    routings,
    sampler_settings,
    seeds,
    some_logits,
    weight_layouts,
)
from tests.support.targets import NPU

halves = st.sampled_from(HALVES)
rows = leading.filter(all)
windows = st.sampled_from([0, 1, 5])
ATTENTION = vendor.fused_infer_attention_score.name
kernel = NPU.kernel
few = settings(max_examples=20)


@pytest.fixture(scope="module", autouse=True)
def defined():
    with vendor_ops():
        yield


def refusal(op, arguments, chip="A3"):
    return npu.NpuLowering(chip).refusal(op, arguments, arguments[0].device)


def test_every_kernel_that_is_emitted_has_a_stand_in():
    assert {op.name for op in vars(vendor).values() if isinstance(op, vendor.Op)} == set(STAND_INS)


@few
@given(dtypes, rows, st.integers(1, 70), st.integers(1, 40), layouts, st.booleans(), seeds)
def test_linear_and_gated_mlp(dtype, rows, depth, width, layout, has_bias, seed):
    torch.manual_seed(seed)
    x, layers = random([*rows, depth], dtype, layout), []
    for _ in range(2):
        bias = random([width], dtype, layout, 0.2) if has_bias else None
        layers += random([width, depth], dtype, layout, depth**-0.5), bias
    assert_near(kernel(ops.linear, x, *layers[:2]), exactly(ops.linear, x, *layers[:2]))
    arguments = x, *layers, "silu"
    assert_near(kernel(ops.gated_mlp, *arguments), exactly(ops.gated_mlp, *arguments))


@pytest.mark.parametrize("layout", ["dense", "stepped", "transposed"])
@pytest.mark.parametrize(
    ("shape", "angles"),
    [
        ([5, 3, 16], [5, 1, 16]),
        ([2, 3, 5, 16], [1, 1, 5, 16]),
        ([2, 5, 3, 20], [2, 5, 1, 8]),
        ([1200, 1, 2, 4], [1200, 1, 1, 4]),  # past the kernel's batch
        ([2, 1200, 4], [2, 1, 4]),  # and past its heads
        ([6], [6]),
    ],
)
def test_rope(shape, angles, layout):
    turns = random(angles, torch.float32, layout)
    arguments = random(shape, torch.float32, layout), turns.cos(), turns.sin()
    assert_rounded(kernel(ops.rope, *arguments), exactly(ops.rope, *arguments))


def check_attention(op, arguments):
    exact = [x.double() if i < 5 else x for i, x in enumerate(arguments)]
    assert_near(kernel(op, *arguments), op(*exact))
    caches = [x.double() for x in arguments[3:5]]
    torch.testing.assert_close(caches, exact[3:5], rtol=0, atol=0, equal_nan=True)


spans = st.lists(st.tuples(st.integers(0, 70), st.integers(1, 9)), min_size=1, max_size=3)


@few
@given(halves, spans, st.integers(1, 3), st.integers(1, 4), layouts, windows, seeds)
@example(torch.float16, [(150, 200), (3, 140)], 2, 2, "dense", 0, 0)  # prompts
@example(torch.float16, [(400, 300)], 1, 2, "dense", 5, 0)
@example(torch.float16, [(300, 1), (0, 1), (127, 1)], 2, 2, "dense", 0, 0)  # no mask
@example(torch.float16, [(380, 9), (126, 4)], 2, 2, "dense", 130, 0)
def test_attention(dtype, spans, cache_heads, group, layout, window, seed):
    torch.manual_seed(seed)
    for capacity in (None, 768, 768 + 64):  # two rows of the last share a page
        sizes = dtype, spans, cache_heads, group, 16, 16, layout, capacity
        check_attention(ops.cached_attention, [*attention_inputs(*sizes), 0.3, window, 0.0])
        check_attention(ops.block_attention, [*block_inputs(*sizes), 0.3])


@needs_no_npu
@pytest.mark.parametrize(
    ("spans", "window", "lengths"),
    [
        ([(300, 1), (5, 1)], 0, [301, 301, 6, 6]),
        ([(300, 5), (5, 2)], 0, [305, 305, 7, 7]),
        ([(300, 5), (5, 2)], 40, [305 - 256, 305 - 256, 7, 7]),
        ([(300, 40), (5, 2)], 0, None),
    ],
)
def test_attention_reads_only_what_is_filled(spans, window, lengths):
    inputs, name = attention_inputs(torch.float16, spans, capacity=8192), ATTENTION
    with mock.patch.dict(STAND_INS, {name: mock.Mock(wraps=STAND_INS[name])}):
        check_attention(ops.cached_attention, [*inputs, 0.3, window, 0.0])
        (((_, keys, _), given),) = STAND_INS[name].call_args_list
    assert given.get("actual_seq_lengths_kv") == lengths
    if lengths:
        assert keys.data_ptr() == inputs[3].data_ptr()
    else:
        assert keys.shape[2] == 384  # 347 slots, in whole pages


def test_one_query_over_more_slots_than_the_kernel_gives_it():
    inputs = attention_inputs(torch.float16, [(attention.MAX_SLOTS_FOR_ONE_QUERY, 1)], 1, 1)
    for window in (0, 9):
        check_attention(ops.cached_attention, [*inputs, 1.0, window, 0.0])


@given(dtypes, rows, routings(), st.booleans(), seeds)
def test_routing(dtype, rows, routing, has_bias, seed):
    torch.manual_seed(seed)
    experts, settings = routing
    logits = torch.rand(*rows, experts).argsort().div(experts).to(dtype)  # without ties
    arguments = logits, torch.randn(experts) / 50 if has_bias else None, *settings
    if refusal(ops.moe_route, arguments):
        assert experts < 3 * settings[2] or settings[0] == "chosen_softmax"
        return
    (weights, ids), (exact, exact_ids) = (
        kernel(ops.moe_route, *arguments),
        ops.moe_route(*arguments),
    )
    assert torch.equal(ids, exact_ids)
    assert_rounded(weights, exact.double(), 2)


@few
@given(dtypes, st.integers(1, 20), st.integers(1, 4), st.integers(1, 6), weight_layouts, seeds)
def test_experts_of_which_some_are_on_other_ranks(dtype, tokens, top_k, held, layout, seed):
    torch.manual_seed(seed)
    inputs = expert_inputs(dtype, tokens, top_k, held, 24, 16, layout, first=3, spare=seed % 3)
    inputs[1][(inputs[2] < 3) | (inputs[2] >= 3 + held)] = torch.nan
    arguments = *inputs, "silu", 3, 20
    assert_near(kernel(ops.moe_experts, *arguments), exactly(ops.moe_experts, *arguments))


kinds = st.sampled_from(["plain", "flat", "steep", "tied", "masked", "rising"])


@given(dtypes, st.integers(1, 4), st.sampled_from([2, 9, 300, 1500]), layouts, kinds, seeds)
def test_the_sampler_keeps_and_draws_the_references_tokens(dtype, rows, size, layout, kind, seed):
    torch.manual_seed(seed)
    logits = some_logits(rows, size, dtype, layout, kind)
    temperature, top_k, top_p, min_p = sampler_settings(rows, size)
    top_p[top_p == 0.9999999] = 0.99  # which float32 tells from 1
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    for function in (specfx.filter_logits, partial(specfx.sample, seed=seed, position=3)):
        result = function(logits.to(NPU_DEVICE), **given, lowering="npu").cpu()
        assert torch.equal(result, function(logits, **given, lowering="reference"))


def test_a_bad_row_is_marked():
    logits = torch.tensor([[0, torch.nan, 1], [-torch.inf] * 3, [0, torch.inf, 1]])
    assert specfx.sample(logits.to(NPU_DEVICE), top_p=0.5, lowering="npu").tolist() == [-1, -1, 1]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def attending(heads=4, cache_heads=2, depth=16, width=16, dtype=torch.bfloat16, softcap=0.0):
    sizes = (3, heads, depth), (3, cache_heads, depth), (3, cache_heads, width)
    sizes += (cache_heads, 9, depth), (cache_heads, 9, width)
    places = [empty(3, dtype=torch.int64)] * 2
    return ops.cached_attention, *(empty(*s, dtype=dtype) for s in sizes), *places, 1.0, 0, softcap


def routing(experts, groups=1, scoring="softmax"):
    return ops.moe_route, empty(3, experts), None, scoring, 2, groups, 1, None, 1.0, torch.float32


def mixing(held=4, top_k=2, activation="silu"):
    tables = empty(3, 8), empty(3, top_k), empty(3, top_k, dtype=torch.int64)
    return ops.moe_experts, *tables, empty(held, 8, 8), empty(held, 8, 4), activation, 0, held


OUTSIDE = {
    "gates by silu, not gelu": (ops.gated_mlp, empty(3, 8), *[empty(4, 8), None] * 2, "gelu"),
    "add 0 or 1 to the weight, not 0.5": (ops.rms_norm, empty(3, 8), empty(8), 1e-6, 0.5, False),
    "2 to 894 rotated features in steps of 2, not 896": (ops.rope, *[empty(3, 896)] * 3),
    "bfloat16 and float16, not torch.float32": attending(dtype=torch.float32),
    "1 to 256 heads, not 264": attending(264, 8),
    "1 to 64 query heads for each key head, not 128": attending(128, 1),
    "16 to 512 features in a head in steps of 16, not 528": attending(depth=528, width=528),
    "keys and values of one size": attending(width=32),
    "no soft cap": attending(softcap=2.0),
    "3 to 2048 experts, not 2049": routing(2049),
    "3 to 2048 experts in a group, not 2": routing(8, 4),
    "with groups padded to 32, not 4096": routing(512, 128),
    "bias or groups go by logits": routing(16, 4, "chosen_softmax"),
    "1 to 1024 experts on a rank, not 1025": mixing(held=1025),
    "1 to 512 choices, not 513": mixing(top_k=513),
    "gates by silu, not relu": mixing(activation="relu"),
    "an operand is empty": (ops.linear, empty(3, 0), empty(4, 0), None),
}


@pytest.mark.parametrize("reason", OUTSIDE)
def test_a_limit_is_named(reason):
    op, *arguments = OUTSIDE[reason]
    assert reason in refusal(op, arguments)


def test_a_310p_has_few_of_the_kernels():
    op, *arguments = attending(dtype=torch.float16)
    assert refusal(op, arguments, "A2") is None
    assert refusal(op, arguments, "310P") == "a 310P has no such kernel"
