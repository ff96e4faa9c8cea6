"""What is particular to the C++ kernels, for every instruction set that this machine has."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import specfx
from specfx.ir import ops
from tests.support.operands import (
    DTYPES,
    assert_rounded,
    attention_inputs,
    block_inputs,
    depths,
    dtypes,
    exactly,
    expert_inputs,
    layouts,
    leading,
    lowered,
    random,
    routings,
    sampler_settings,
    seeds,
    some_logits,
    through_int8,
    weight_layouts,
)
from tests.support.targets import CPU, INSTRUCTION_SETS, ready

kernel = CPU.kernel


@pytest.fixture(scope="module", params=INSTRUCTION_SETS, autouse=True)
def instruction_set(request):
    with ready(request.param):
        yield


@given(
    dtypes,
    leading,
    st.integers(1, 100),
    st.integers(1, 150),
    weight_layouts,
    st.sampled_from(list(ops.ACTIVATIONS)),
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
    exact = ops.ACTIVATIONS[activation](projected[0]) * projected[1]
    assert_rounded(kernel(ops.gated_mlp, x, *gate, *up, activation), exact, roundings=2)


def int8_kernel(op, *arguments):
    def lower(graph):
        return CPU.lowering.lower(graph, None, set(graph.find_nodes(op="placeholder")))

    return lowered(lower, op, *arguments, suffix="_int8")


@given(dtypes, st.integers(1, 8), depths.filter(bool), st.integers(1, 300), weight_layouts, seeds)
def test_projections_by_int8_copies(dtype, rows, depth, features, layout, seed):
    torch.manual_seed(seed)
    x, bias = random([rows, depth], dtype, "stepped"), random([features], dtype)
    gate, up = (random([features, depth], dtype, layout, depth**-0.5) for _ in range(2))
    gate[0] = 0
    projected = [int8_kernel(ops.linear, x, weight, bias) for weight in (gate, up)]
    assert_rounded(projected[0], exactly(ops.linear, x, through_int8(gate), bias))
    exact = projected[0].double().relu() * projected[1]
    assert_rounded(int8_kernel(ops.gated_mlp, x, gate, bias, up, bias, "relu"), exact)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_a_gates_activations_over_their_whole_range(activation):
    extremes = torch.tensor([-1e30, -200, 200, 1e30, torch.nan])
    x = torch.cat([torch.linspace(-100, 100, 4001), extremes])[:, None]
    one, zero = torch.ones(1, 1), torch.zeros(1, 1)
    actual = kernel(ops.gated_mlp, x, one, None, zero, one[0], activation)
    exact = ops.ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(actual.double(), exact, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_converts_as_in_pytorch(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 64)
    residual = x.flip(0).roll(7)
    for other in (torch.zeros_like(x), x.roll(1), residual):
        _, total = kernel(ops.add_rms_norm, x, other, None, 1e-6, 0.0, False)
        torch.testing.assert_close(total, x + other, rtol=0, atol=0, equal_nan=True)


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


@pytest.mark.parametrize("dtype", DTYPES)
def test_block_attention(dtype):
    ours = block_inputs(dtype, [(70, 6), (0, 9), (3, 1)])
    theirs = [t.double() if t.is_floating_point() else t for t in ours]
    assert_rounded(kernel(ops.block_attention, *ours, 0.25), ops.block_attention(*theirs, 0.25))


@pytest.mark.parametrize("position", [-1, 7, 2**62])
def test_attention_refuses_a_position_outside_the_cache(position):
    block = block_inputs(torch.float32, [(3, 1)])
    block[-1][0] = position
    with pytest.raises(specfx.ArgumentError, match="outside its cache"):
        kernel(ops.block_attention, *block, 1.0)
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


@given(dtypes, leading, routings(), st.booleans(), st.booleans(), layouts, seeds)
def test_moe_route_chooses_as_the_reference_even_among_ties(
    dtype, rows, routing, has_bias, is_coarse, layout, seed
):
    torch.manual_seed(seed)
    experts, settings = routing
    logits = random([*rows, experts], dtype, layout)
    if is_coarse:
        logits.round_()
    bias = random([experts], torch.float32, layout) if has_bias else None
    weights, ids = kernel(ops.moe_route, logits, bias, *settings)
    exact, expected = ops.moe_route(logits, bias, *settings[:-1], torch.float64)
    assert torch.equal(ids, expected)
    assert weights.dtype == settings[-1]
    assert_rounded(weights, exact)


@pytest.mark.parametrize("scoring", ops.SCORINGS)
def test_logits_that_are_not_finite_still_name_experts(scoring):
    logits = torch.randn(4, 8)
    logits[0], logits[1, ::2], logits[2] = torch.nan, torch.inf, -torch.inf
    settings = None, scoring, 3, 4, 2, 0.0, 1.0, torch.float32
    weights, ids = kernel(ops.moe_route, logits, *settings)
    assert all(len(set(row) & set(range(8))) == 3 for row in ids.tolist())
    torch.testing.assert_close(weights, ops.moe_route(logits, *settings)[0], equal_nan=True)


@given(
    dtypes,
    st.integers(0, 7) | st.sampled_from([40, 300]),
    st.tuples(st.integers(1, 4), st.integers(0, 6), *[st.integers(1, 80) | st.just(300)] * 2),
    weight_layouts,
    st.sampled_from(list(ops.ACTIVATIONS)),
    st.tuples(st.integers(0, 3), st.integers(0, 2)),
    st.booleans(),
    seeds,
)
def test_moe_experts(dtype, tokens, sizes, layout, activation, place, is_narrow, seed):
    torch.manual_seed(seed)
    x, weights, ids, gate_up, down = expert_inputs(dtype, tokens, *sizes, layout, *place)
    weights = weights.to(dtype) if is_narrow else weights
    actual = kernel(ops.moe_experts, x, weights, ids, gate_up, down, activation, place[0], 9)

    # Each expert by the dense kernels, which round where eager mode does.
    results = x.new_zeros((*ids.shape, x.shape[1]))
    for expert, ((gate, up), last) in enumerate(
        zip((w.chunk(2) for w in gate_up), down, strict=True)
    ):
        rows, slots = (ids == place[0] + expert).nonzero(as_tuple=True)
        hidden = kernel(ops.gated_mlp, x[rows], gate, None, up, None, activation)
        results[rows, slots] = kernel(ops.linear, hidden, last, None)
    assert_rounded(actual, (results * weights[..., None]).double().sum(1))
    if dtype == torch.float32:
        arguments = x, weights, ids, gate_up, down, activation, place[0], 9
        assert_rounded(actual, exactly(ops.moe_experts, *arguments))


@pytest.mark.parametrize("run", [kernel, lambda op, *arguments: op(*arguments)])
def test_idle_experts_and_rows_without_one_play_no_part(run):
    inputs = x, weights, ids, gate_up, down = expert_inputs(torch.float32, 9, 2, 6, 16, 24)
    ids[ids % 2 == 0], ids[-2:] = 1, -1
    expected = run(ops.moe_experts, *inputs, "silu", 0, 6)
    for unused in (gate_up[::2], down[::2], x[-2:], weights[-2:]):
        unused.fill_(torch.nan)
    assert torch.equal(run(ops.moe_experts, *inputs, "silu", 0, 6), expected)
    assert expected[:-2].all()
    assert not expected[-2:].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tokens_experts_do_not_depend_on_its_batch_or_the_threads(dtype):
    inputs, settings = expert_inputs(dtype, 300, 3, 5, 100, 70), ("silu", 0, 5)
    whole, threads = kernel(ops.moe_experts, *inputs, *settings), torch.get_num_threads()
    try:
        for rows in range(1, 14):
            torch.set_num_threads(1 + rows % 7)
            last = [table[-rows:] for table in inputs[:3]]
            assert torch.equal(
                kernel(ops.moe_experts, *last, *inputs[3:], *settings), whole[-rows:]
            )
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_between_kernels_joins_their_program_and_rounds_as_eager_mode(dtype):
    def glued(x, gate, wide, linear=ops.linear):
        opened = torch.sigmoid(linear(x, gate, None))
        return linear((opened * x + x * opened * 0.22).float(), wide, None)

    inputs = random([5, 37], dtype), random([1, 37], dtype), torch.eye(37)
    module = make_fx(lambda *tensors: glued(*tensors), tracing_mode="fake")(*inputs)
    assert CPU.lowering.lower(module.graph).changed == {"linear": 2}
    module.recompile()
    calls = [node.target for node in module.graph.nodes if node.op == "call_function"]
    assert [call.__name__ for call in calls] == ["cpu_program", "getitem"]
    expected = glued(*inputs, linear=lambda *arguments: kernel(ops.linear, *arguments))
    torch.testing.assert_close(module(*inputs), expected, rtol=1e-6, atol=0)


@given(
    st.sampled_from([*DTYPES, torch.float64]),
    st.integers(1, 300) | st.sampled_from([1024, 4099]),
    layouts,
    st.sampled_from(["plain", "flat", "steep", "tied", "masked", "rising"]),
    st.tuples(st.booleans(), st.booleans()),
    seeds,
)
def test_the_samplers_keep_and_draw_what_the_sort_does(dtype, size, layout, kind, ties, seed):
    torch.manual_seed(seed)
    rows = 24
    logits = some_logits(rows, size, dtype, layout, kind)
    settings = sampler_settings(rows, size)
    before, noise = logits.clone(), torch.randint(-(2**63), 2**63 - 1, (2, rows))
    for op, rest in ((ops.filter_logits, ties), (ops.sample, (*noise, seed))):
        assert torch.equal(kernel(op, logits, *settings, *rest), op(logits, *settings, *rest))
    assert torch.equal(logits, before)


def test_the_tokens_whose_logits_are_wanted_are_picked_inside_the_program():
    def head(x, weight, keep):
        return ops.linear(ops.linear(x, weight, None)[:, keep], weight, None)

    x, weight, keep = torch.randn(1, 5, 8), torch.randn(8, 8), torch.tensor([4, -2, 0, 0])
    module = make_fx(head, tracing_mode="fake")(x, weight, keep)
    CPU.lowering.lower(module.graph)
    module.recompile()
    calls = [node.target for node in module.graph.nodes if node.op == "call_function"]
    assert [call.__name__ for call in calls] == ["cpu_program", "getitem"]
    torch.testing.assert_close(module(x, weight, keep), head(x, weight, keep))
    for bad in (5, -6):
        with pytest.raises(IndexError, match="out of range"):
            module(x, weight, torch.tensor([0, 1, 2, bad]))
