"""Each C++ kernel against its op's reference, for every instruction set that this machine has."""

import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx import Graph, GraphModule

import specfx
from specfx.ir import ops, references
from specfx.lowering import cpu
from specfx.lowering.cpu import build

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
dtypes, seeds = st.sampled_from(DTYPES), st.integers(0, 2**16)
layouts = st.sampled_from(["dense", "padded", "stepped", "transposed"])
leading = st.lists(st.integers(0, 5), max_size=3) | st.tuples(st.integers(1, 135)).map(list)

_HAS = torch.cpu.get_capabilities()
INSTRUCTION_SETS = {
    "portable": ([], True),
    "avx2": (build._AVX2, _HAS.get("avx2")),
    "avx512": (build._AVX512, _HAS.get("avx512_vl")),
    "avx512_bf16": ([*build._AVX512, "-mavx512bf16"], _HAS.get("avx512_bf16")),
}


@pytest.fixture(scope="module", params=INSTRUCTION_SETS, autouse=True)
def instruction_set(request):
    flags, available = INSTRUCTION_SETS[request.param]
    if not available:
        pytest.skip(f"this processor lacks {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_instruction_set_flags", lambda: flags)
        yield


def kernel(op, *arguments):
    graph, tensors, operands = Graph(), [], []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            tensors.append(argument)
            argument = graph.placeholder(f"input{len(tensors)}")
            argument.meta["val"] = tensors[-1]
        operands.append(argument)
    result = graph.call_function(op, tuple(operands))
    if op is ops.add_rms_norm:
        result = [graph.call_function(operator.getitem, (result, i)) for i in (0, 1)]
    graph.output(result)
    record = cpu.lower(graph)
    assert (record.changed, record.declined) == ({ops.NAMES[op]: 1}, [])
    assert not graph.find_nodes(op="call_function", target=op)
    return GraphModule({}, graph)(*tensors)


def random(shape, dtype, layout="dense", scale=1.0):
    *rows, width = shape
    if layout == "transposed":
        return (scale * torch.randn(shape[::-1])).to(dtype).permute(*reversed(range(len(shape))))
    whole = (scale * torch.randn(*rows, 2 * width + 3)).to(dtype)
    if layout == "stepped":
        return whole[..., : 2 * width : 2]
    return whole[..., 3 : 3 + width] if layout == "padded" else whole[..., :width].contiguous()


def exactly(op, *arguments):
    """The reference in float64."""
    is_float = [isinstance(a, torch.Tensor) and a.is_floating_point() for a in arguments]
    return op(*(a.double() if wide else a for a, wide in zip(arguments, is_float, strict=True)))


def assert_rounded(actual, exact, roundings=1):
    """Within that many roundings to its dtype, and float32's error in a sum of values near 1."""
    assert actual.is_contiguous()
    tolerance = roundings * torch.finfo(actual.dtype).eps / 2 + 1e-5
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=2e-5)


depths = st.integers(0, 100) | st.sampled_from([576, 1500, 4099])
weight_layouts = st.sampled_from(["dense", "padded", "transposed"])


@given(dtypes, leading, depths, st.integers(0, 300), layouts, weight_layouts, st.booleans(), seeds)
def test_linear(dtype, rows, depth, features, layout, weight_layout, has_bias, seed):
    torch.manual_seed(seed)
    x = random([*rows, depth], dtype, layout)
    weight = random([features, depth], dtype, weight_layout, scale=max(depth, 1) ** -0.5)
    bias = random([features], dtype, layout) if has_bias else None
    assert_rounded(kernel(ops.linear, x, weight, bias), exactly(ops.linear, x, weight, bias))


@given(
    dtypes,
    leading,
    st.integers(1, 100),
    st.integers(1, 150),
    weight_layouts,
    st.sampled_from(list(references.ACTIVATIONS)),
    st.booleans(),
    seeds,
)
def test_gated_mlp(dtype, rows, depth, features, layout, activation, has_bias, seed):
    torch.manual_seed(seed)
    x = random([*rows, depth], dtype)
    gate, up = (
        [
            random([features, depth], dtype, layout, scale=2 * depth**-0.5),
            random([features], dtype) if has_bias else None,
        ]
        for _ in range(2)
    )
    # Eager mode rounds both projections, and an activation's tail magnifies that: start from there.
    projected = [kernel(ops.linear, x, *operands).double() for operands in (gate, up)]
    exact = references.ACTIVATIONS[activation](projected[0]) * projected[1]
    assert_rounded(kernel(ops.gated_mlp, x, *gate, *up, activation), exact, roundings=2)


@pytest.mark.parametrize("activation", references.ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    extremes = torch.tensor([-1e30, -200, 200, 1e30, torch.nan])
    x = torch.cat([torch.linspace(-100, 100, 4001), extremes])[:, None]
    one, zero = torch.ones(1, 1), torch.zeros(1, 1)
    actual = kernel(ops.gated_mlp, x, one, None, zero, one[0], activation)
    exact = references.ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(actual.double(), exact, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_converts_as_in_pytorch(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 64)
    residual = x.flip(0).roll(7)
    for other in (torch.zeros_like(x), x.roll(1), residual):
        _, total = kernel(ops.add_rms_norm, x, other, None, 1e-6, 0.0, False)
        torch.testing.assert_close(total, x + other, rtol=0, atol=0, equal_nan=True)


norm_settings = st.tuples(
    st.sampled_from([1e-8, 1e-5, 0.5]), st.sampled_from([0.0, 1.0]), st.booleans()
)


@given(dtypes, leading, st.integers(1, 300), layouts, st.booleans(), norm_settings, seeds)
def test_rms_norm(dtype, rows, width, layout, has_weight, scalars, seed):
    torch.manual_seed(seed)
    x = random([*rows, width], dtype, layout, scale=300)  # its squares overflow float16
    weight = random([width], dtype, layout) if has_weight else None
    actual = kernel(ops.rms_norm, x, weight, *scalars)
    assert_rounded(actual, exactly(ops.rms_norm, x, weight, *scalars), roundings=3)


@given(dtypes, leading, st.integers(1, 300), layouts, layouts, norm_settings, seeds)
def test_add_rms_norm(dtype, rows, width, layout, other_layout, scalars, seed):
    torch.manual_seed(seed)
    x, residual = (random([*rows, width], dtype, each) for each in (layout, other_layout))
    weight = random([width], dtype)
    normed, total = kernel(ops.add_rms_norm, x, residual, weight, *scalars)
    assert torch.equal(total, x + residual)
    assert_rounded(normed, exactly(ops.rms_norm, total, weight, *scalars), roundings=3)


@given(dtypes, leading, st.integers(1, 40), st.integers(0, 20), layouts, st.integers(0, 3), seeds)
def test_rope_is_bitwise_the_reference(dtype, rows, half, kept, layout, shared_dims, seed):
    torch.manual_seed(seed)
    x = random([*rows, 2 * half + kept], dtype, layout)
    cos, sin = (random([*rows[shared_dims:], 2 * half], dtype, layout) for _ in range(2))
    assert torch.equal(kernel(ops.rope, x, cos, sin), ops.rope(x, cos, sin))


def attention_inputs(dtype, spans, cache_heads=2, group=2, depth=16, width=16, layout="dense"):
    """`spans` gives each sequence's cached and new tokens. Slots that nobody may read hold NaN."""
    capacity = max(old + new for old, new in spans) + 3
    starts = torch.tensor(
        [row * capacity for row, (_, new) in enumerate(spans) for _ in range(new)]
    )
    positions = torch.tensor([old + i for old, new in spans for i in range(new)])
    caches = [random([cache_heads, len(spans) * capacity, size], dtype) for size in (depth, width)]
    for cache in caches:
        for row, (old, _) in enumerate(spans):
            cache[:, row * capacity + old : (row + 1) * capacity] = torch.nan
    shapes = (cache_heads * group, depth), (cache_heads, depth), (cache_heads, width)
    return [
        *(random([len(starts), *shape], dtype, layout) for shape in shapes),
        *caches,
        starts,
        positions,
    ]


@given(
    dtypes,
    st.lists(st.tuples(st.integers(0, 150), st.integers(1, 30)), min_size=1, max_size=3),
    st.tuples(
        st.integers(1, 3),
        st.sampled_from([1, 2, 3, 7, 32]),
        st.sampled_from([1, 12, 64, 80]),
        st.sampled_from([5, 64, 96]),
        layouts,
    ),
    st.sampled_from([0, 0, 1, 4, 50]),
    st.sampled_from([0.0, 2.0, 50.0]),
    seeds,
)
def test_cached_attention(dtype, spans, sizes, window, softcap, seed):
    torch.manual_seed(seed)
    ours = attention_inputs(dtype, spans, *sizes)
    theirs = [t.double() if t.is_floating_point() else t for t in ours]
    scalars = sizes[2] ** -0.5, window, softcap
    assert_rounded(
        kernel(ops.cached_attention, *ours, *scalars), ops.cached_attention(*theirs, *scalars)
    )
    for cache in (3, 4):
        torch.testing.assert_close(
            ours[cache].double(), theirs[cache], rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("position", [-1, 7, 2**62])
def test_attention_refuses_a_position_outside_the_cache(position):
    inputs = attention_inputs(torch.float32, [(3, 1)])
    inputs[-1][0] = position
    with pytest.raises(specfx.ArgumentError, match="outside its cache"):
        kernel(ops.cached_attention, *inputs, 1.0, 0, 0.0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_a_row_of_linear_does_not_depend_on_its_batch_or_the_threads(dtype, layout):
    x, weight = random([130, 1100], dtype), random([70, 1100], dtype, layout)
    whole, threads = kernel(ops.linear, x, weight, None), torch.get_num_threads()
    try:
        for rows in range(1, 14):
            torch.set_num_threads(1 + rows % 3)
            assert torch.equal(kernel(ops.linear, x[-rows:], weight, None), whole[-rows:])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [0, 21])
def test_a_token_attends_alike_alone_and_among_drafts(dtype, window):
    inputs = attention_inputs(dtype, [(70, 15), (3, 2)])
    together = kernel(ops.cached_attention, *inputs, 0.25, window, 0.0)
    for token in range(17):
        own = [t if i in (3, 4) else t[token : token + 1] for i, t in enumerate(inputs)]
        assert torch.equal(
            kernel(ops.cached_attention, *own, 0.25, window, 0.0)[0], together[token]
        )
