"""Ops on packed weights. The CPU's kernels read them as they are, and other targets widen them."""

import pytest
import torch
from hypothesis import strategies as st
from torch.fx import Graph, GraphModule

from specfx.decode.packed.blocks import from_blocks
from specfx.decode.packed.layers import Packed
from specfx.ir import ops
from specfx.ir.formats import FORMATS
from specfx.ir.graph import value_of
from tests.support import operands
from tests.support.gguf_files import blocks_of
from tests.support.operands import assert_rounded, exactly, random
from tests.support.targets import CPU, INSTRUCTION_SETS, with_draws

formats = st.sampled_from(list(FORMATS))
on_cpus = pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)


def packed(format, *shape, dtype=torch.float32):
    return from_blocks(blocks_of(torch.randn(shape) * shape[-1] ** -0.5, format), format, dtype)


def lowered(target, op, *arguments):
    graph, tensors = Graph(), []

    def as_input(value):
        if isinstance(value, Packed):
            return value._replace(data=as_input(value.data))
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value.to(target.device))
        node = graph.placeholder(f"input{len(tensors)}")
        node.meta["val"] = tensors[-1]
        return node

    def call(op, operands):
        node = graph.call_function(op, tuple(operands))
        node.meta["val"] = op(*value_of(node.args)) if op is ops.widen else None
        return node

    given = [*map(as_input, arguments)]
    graph.output(call(op, [call(ops.widen, x) if isinstance(x, Packed) else x for x in given]))
    record = target.lowering.lower(graph)
    reasons = {(each.what, each.reason) for each in record.declined}
    lacks = f"runs its reference: the {target.lowering.name} lowering has no kernel for it"
    assert reasons == (set() if target is CPU else {("widen", lacks)})
    assert bool(graph.find_nodes(op="call_function", target=ops.widen)) == (target is not CPU)
    target.has_run.add(ops.widen)
    return GraphModule({}, graph)(*tensors).cpu()


def in_int8(x):
    """What is left of each 32 values after 127 even steps to their largest."""
    groups = x.float().unflatten(-1, (-1, 32))
    limit = groups.abs().amax(-1, keepdim=True)
    codes = (groups * torch.tensor(127.0).div(limit)).nan_to_num().round()
    return (codes.double() * (limit / 127)).flatten(-2)


def in_float64(weight):
    return ops.widen(*weight[:3], torch.float64)


@with_draws(ops.widen, triton=2, npu=2)
def test_an_embedding_gives_the_widened_rows(target, draw):
    rows = draw(st.integers(1, 40))
    table = packed(draw(formats), rows, 256, dtype=draw(operands.dtypes))
    ids = torch.randint(rows, (draw(st.integers(1, 3)), 5))
    assert torch.equal(lowered(target, ops.embedding, table, ids), ops.widen(*table)[ids])


@on_cpus
@pytest.mark.parametrize("row", [-1, 20])
def test_no_id_reaches_the_rows_that_fill_a_panel(target, row):
    with pytest.raises(IndexError):
        lowered(target, ops.embedding, packed("q4_0", 20, 32), torch.tensor([row]))


@on_cpus
@with_draws()
def test_a_linear_layer_is_exact_but_for_rounding_its_inputs(target, draw):
    dtype, features = draw(operands.dtypes), draw(st.integers(1, 70) | st.just(1100))
    depth, rows = draw(st.sampled_from([256, 768])), draw(st.integers(0, 23) | st.just(130))
    weight = packed(draw(formats), features, depth, dtype=dtype)
    x = random([rows, depth], dtype, draw(st.sampled_from(["dense", "stepped", "transposed"])))
    bias = random([features], dtype) if draw(st.booleans()) else None
    exact = exactly(ops.linear, in_int8(x), in_float64(weight), bias)
    assert_rounded(lowered(target, ops.linear, x, weight, bias), exact)


@on_cpus
@pytest.mark.parametrize("format", FORMATS)
def test_the_largest_codes_and_inputs_do_not_overflow(target, format):
    kind = FORMATS[format]
    codes = torch.tensor([0, 7, 15, (1 << kind.bits) - 1], dtype=torch.uint8)[:, None].repeat(
        1, 256
    )
    fields = [
        torch.full((4, 256 // kind.scaling.block, count), 128 if kind.is_e2m1 else 1, dtype=dtype)
        for dtype, count in kind.scaling.fields
    ]
    weight = Packed(kind.pack(codes, *fields), format, 4, torch.float32)
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
    assert torch.equal(lowered(target, ops.linear, x, weight, None), x @ ops.widen(*weight).T)


@on_cpus
@pytest.mark.parametrize("format", FORMATS)
def test_a_rows_bits_do_not_depend_on_its_neighbours(target, format):
    weight, x = packed(format, 40, 512), torch.randn(19, 512)
    x[3, 100], x[4, 7], x[5] = torch.nan, torch.inf, 0
    whole = lowered(target, ops.linear, x, weight, None)
    assert whole.isnan().all(1).tolist() == [row in (3, 4) for row in range(19)]
    assert not whole[5].any()
    for rows in range(1, 13):
        assert torch.equal(lowered(target, ops.linear, x[-rows:], weight, None), whole[-rows:])


@on_cpus
@with_draws(cpu=15)
def test_a_gated_mlp_takes_two_formats(target, draw):
    features, x = draw(st.integers(1, 50)), torch.randn(draw(st.integers(1, 14)), 256)
    gate, up = (packed(draw(formats), features, 256) for _ in range(2))
    bias = torch.randn(features)
    exact = exactly(ops.gated_mlp, in_int8(x), in_float64(gate), None, in_float64(up), bias, "silu")
    operands.assert_near(lowered(target, ops.gated_mlp, x, gate, None, up, bias, "silu"), exact)


@on_cpus
@with_draws(cpu=15)
def test_experts_are_near_their_widened_selves(target, draw):
    tokens, held = draw(st.integers(1, 30)), draw(st.integers(1, 4))
    x, weights, ids, *_ = operands.expert_inputs(torch.float32, tokens, 2, held, 256, 1, spare=1)
    gate_up, down = packed(draw(formats), held, 512, 256), packed(draw(formats), held, 256, 256)
    actual = lowered(target, ops.moe_experts, x, weights, ids, gate_up, down, "silu", 0, held + 1)
    stacks = in_float64(gate_up), in_float64(down)
    exact = exactly(ops.moe_experts, x, weights, ids, *stacks, "silu", 0, held + 1)
    # The inputs are rounded twice, each time by about 1 / 200 of their size.
    assert (actual - exact).norm() <= 0.03 * exact.norm()
