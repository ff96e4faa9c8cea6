"""What is particular to the Ascend lowering's ops, and the kernels' limits."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from specfx.ir import noise, ops
from specfx.lowering import npu
from specfx.lowering.npu import attention, sampling, vendor
from specfx.lowering.npu import noise as npu_noise
from tests.support.attending import check_attention
from tests.support.npu_stand_ins import STAND_INS
from tests.support.npu_wheel import needs_no_npu, vendor_ops
from tests.support.operands import (
    assert_near,
    assert_rounded,
    attention_inputs,
    block_inputs,
    dtypes,
    exactly,
    layouts,
    leading,
    on_device,
    random,
    seeds,
)
from tests.support.targets import NPU

rows = leading.filter(all)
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


@pytest.mark.parametrize(
    ("spans", "cache_heads", "window"),
    [
        ([(150, 200), (3, 140)], 2, 0),  # prompts
        ([(400, 300)], 1, 5),
        ([(300, 1), (0, 1), (127, 1)], 2, 0),  # no mask
        ([(380, 9), (126, 4)], 2, 130),
    ],
)
def test_attention_over_several_pages(spans, cache_heads, window):
    for capacity in (None, 768, 768 + 64):  # two rows of the last share a page
        sizes = torch.float16, spans, cache_heads, 2, 16, 16, "dense", capacity
        check_attention(NPU, ops.cached_attention, *attention_inputs(*sizes), 0.3, window, 0.0)
        check_attention(NPU, ops.block_attention, *block_inputs(*sizes), 0.3)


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
        check_attention(NPU, ops.cached_attention, *inputs, 0.3, window, 0.0)
        (((_, keys, _), given),) = STAND_INS[name].call_args_list
    assert given.get("actual_seq_lengths_kv") == lengths
    if lengths:
        assert keys.data_ptr() == inputs[3].data_ptr()
    else:
        assert keys.shape[2] == 384  # 347 slots, in whole pages


def test_one_query_over_more_slots_than_the_kernel_gives_it():
    inputs = attention_inputs(torch.float16, [(attention.MAX_SLOTS_FOR_ONE_QUERY, 1)], 1, 1)
    for window in (0, 9):
        check_attention(NPU, ops.cached_attention, *inputs, 1.0, window, 0.0)


@pytest.mark.parametrize("stream", [0, 2**31 - 1])
def test_the_noise_is_the_references_for_a_whole_row_and_for_chosen_ids(stream):
    seed, position = torch.randint(-(2**63), 2**63 - 1, (2, 3))
    expected, ids = noise.uniform(seed, stream, position, 1001).float(), torch.randint(1001, (3, 9))
    drawn = partial(on_device, NPU.device, npu_noise.uniform, seed, stream, position)
    torch.testing.assert_close(drawn(1001), expected, rtol=2**-23, atol=0)
    torch.testing.assert_close(drawn(ids), expected.gather(1, ids), rtol=2**-23, atol=0)


class Launches(TorchDispatchMode):
    """How many elements each call computes. Views compute nothing."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (
            op is torch.ops.aten.__rshift__.Tensor
        ):  # torch_npu's result has its left operand's shape
            assert args[0].shape == torch.broadcast_shapes(args[0].shape, args[1].shape)
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.sizes.append((result[0] if isinstance(result, tuple) else result).numel())
        return result


def test_the_sampler_draws_noise_in_few_calls_and_only_for_the_top_k():
    reals = dict.fromkeys(("temperature", "top_p", "min_p"), empty(5, dtype=torch.float32))
    logits, whole, passes = empty(5, 151_936), empty(5, dtype=torch.int64), {}
    for top_k in (50, 0):
        draw = partial(sampling.sample, logits, whole, whole, 0, [top_k], top_k=whole, **reals)
        draw()  # which makes the constants
        with Launches() as launches:
            draw()
        assert len(launches.sizes) <= 160
        passes[top_k] = sum(size >= logits.numel() for size in launches.sizes)
    assert passes[50] < passes[0] / 3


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
