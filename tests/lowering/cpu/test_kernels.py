"""What is particular to the C++ kernels, for every instruction set that this machine has."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import specfx
from specfx.ir import ops
from tests.support.operands import (
    DTYPES,
    assert_rounded,
    attention_inputs,
    block_inputs,
    dtypes,
    exactly,
    expert_inputs,
    leading,
    lowered,
    random,
    seeds,
    weight_layouts,
)
from tests.support.packed import in_integers, in_q8_0
from tests.support.targets import CPU, INSTRUCTION_SETS, on_threads, ready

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


@given(
    dtypes,
    st.integers(1, 14),
    st.sampled_from([32, 96, 576]),
    st.integers(1, 300),
    weight_layouts,
    seeds,
)
def test_projections_by_int8_copies(dtype, rows, depth, features, layout, seed):
    torch.manual_seed(seed)
    x, bias = random([rows, depth], dtype, "stepped"), random([features], dtype)
    gate, up = (random([features, depth], dtype, layout, depth**-0.5) for _ in range(2))
    gate[0] = 0
    projected = [int8_kernel(ops.linear, x, weight, bias) for weight in (gate, up)]
    assert_rounded(projected[0], exactly(ops.linear, in_integers(x), in_q8_0(gate), bias))
    exact = projected[0].double().relu() * projected[1]
    assert_rounded(int8_kernel(ops.gated_mlp, x, gate, bias, up, bias, "relu"), exact)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_a_gates_activations_over_their_whole_range(activation):
    extremes = torch.tensor([-1e30, -200, 200, 1e30, torch.nan])
    x = torch.cat([torch.linspace(-100, 100, 4001), extremes])[:, None]
    one, zero = torch.ones(1, 1), torch.zeros(1, 1)
    actual = kernel(ops.gated_mlp, x, one, None, zero, one[0], activation)
    exact = ops.ACTIVATIONS[activation](x.double()).float().double()  # a square overflows
    torch.testing.assert_close(actual.double(), exact, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_converts_as_in_pytorch(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 64)
    residual = x.flip(0).roll(7)
    for other in (torch.zeros_like(x), x.roll(1), residual):
        _, total = kernel(ops.add_rms_norm, x, other, None, 1e-6, 0.0, False)
        torch.testing.assert_close(total, x + other, rtol=0, atol=0, equal_nan=True)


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
    whole = kernel(ops.linear, x, weight, None)
    for rows in (*range(1, 14), 17, 37, 59):
        with on_threads(1 + rows % 3):
            assert torch.equal(kernel(ops.linear, x[-rows:], weight, None), whole[-rows:])


@settings(max_examples=12)
@given(dtypes, st.integers(60, 260), st.integers(256, 300), st.integers(1, 70), seeds)
def test_a_prompts_tiles_give_the_bits_of_a_steps(dtype, rows, depth, features, seed):
    torch.manual_seed(seed)
    x = random([rows, depth], dtype, "stepped")
    gate, up = (random([features, depth], dtype, scale=depth**-0.5) for _ in range(2))
    x[0, -1], up[-1, 0] = torch.nan, torch.inf  # neither may reach a neighbour
    whole = kernel(ops.gated_mlp, x, gate, None, up, None, "silu")
    assert whole[1:, :-1].isfinite().all()
    for count in (5, 30):
        parts = [kernel(ops.gated_mlp, own, gate, None, up, None, "silu") for own in x.split(count)]
        torch.testing.assert_close(torch.cat(parts), whole, rtol=0, atol=0, equal_nan=True)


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
def test_experts_round_as_the_dense_kernels_do(
    dtype, tokens, sizes, layout, activation, place, is_narrow, seed
):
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


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tokens_experts_do_not_depend_on_its_batch_or_the_threads(dtype):
    inputs, settings = expert_inputs(dtype, 300, 3, 5, 100, 70), ("silu", 0, 5)
    whole = kernel(ops.moe_experts, *inputs, *settings)
    for rows in range(1, 14):
        with on_threads(1 + rows % 7):
            last = [table[-rows:] for table in inputs[:3]]
            assert torch.equal(
                kernel(ops.moe_experts, *last, *inputs[3:], *settings), whole[-rows:]
            )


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


@pytest.mark.parametrize("wave", [torch.cos, torch.sin])
def test_a_rotary_table_is_right_at_any_position(wave, new_reports):
    def table(positions, frequencies, identity):
        return torch.nn.functional.linear(wave(positions[:, None].float() * frequencies), identity)

    far = torch.tensor([2**24 - 1, 2**24 + 1, 2**40 + 3, 2**63 - 1])
    positions = torch.cat([torch.arange(-50, 400), torch.arange(400, 2**25, 9973), far])
    positions = positions.repeat_interleave(2)[::2]
    frequencies = torch.cat([torch.logspace(0, -6, 17), torch.tensor([torch.pi / 2, 1e-30])])
    with torch.no_grad():
        actual = specfx.compile(table)(positions, frequencies, torch.eye(19))
    exact = wave((positions[:, None].float() * frequencies).double())
    torch.testing.assert_close(actual.double(), exact, rtol=2**-23, atol=0)
    assert new_reports()[0].aten_ops == {}
