"""Ops on packed weights, which kernels read as they are. A target without one widens them."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.fx import Graph, GraphModule

from specfx.ir import ops
from specfx.ir.formats import FAMILIES, FORMATS
from specfx.ir.graph import value_of
from specfx.ir.packing import Packed, Rows
from tests.support import operands
from tests.support.operands import assert_rounded, exactly, random
from tests.support.packed import in_integers
from tests.support.packed import random_packed as packed
from tests.support.targets import CPU, DOT_PRODUCTS, INSTRUCTION_SETS, NPU, TRITON, with_draws

formats = st.sampled_from(list(FORMATS))
each_family = pytest.mark.parametrize("format", [family[0].name for family in FAMILIES.values()])
_CPUS = [*INSTRUCTION_SETS, *(pytest.param(n, marks=pytest.mark.sweep) for n in DOT_PRODUCTS)]
on_cpus = pytest.mark.parametrize("target", _CPUS, indirect=True)
on_kernels = pytest.mark.parametrize("target", [*_CPUS, "triton"], indirect=True)


class Int4Pack(NamedTuple):
    codes: torch.Tensor
    factors: torch.Tensor
    width: int


WIDENINGS = {Packed: ops.widen, Rows: ops.widen_rows, Int4Pack: ops.widen_int4pack}
READERS = {ops.widen: (CPU, TRITON), ops.widen_rows: (CPU, TRITON, NPU), ops.widen_int4pack: (CPU,)}


def lowered(target, op, *arguments):
    graph, tensors = Graph(), []

    def as_input(value):
        if type(value) in WIDENINGS:
            return type(value)(*map(as_input, value))
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value.to(target.device))
        node = graph.placeholder(f"input{len(tensors)}")
        node.meta["val"] = tensors[-1]
        return node

    def call(op, operands):
        node = graph.call_function(op, tuple(operands))
        node.meta["val"] = op(*value_of(node.args)) if op in ops.WIDENINGS else None
        return node

    given = [*map(as_input, arguments)]
    (widening,) = {WIDENINGS[type(x)] for x in given if type(x) in WIDENINGS}
    graph.output(call(op, [call(widening, x) if type(x) in WIDENINGS else x for x in given]))
    record = target.lowering.lower(graph)
    reasons = {(each.what, each.reason) for each in record.declined}
    lacks = f"runs its reference: the {target.lowering.name} lowering has no kernel for it"
    is_read = any(target is each for each in READERS[widening])
    assert reasons == (set() if is_read else {(ops.DEFINITIONS[widening].name, lacks)})
    assert any("widen" in str(node.target) for node in graph.nodes) != is_read
    target.has_run.add(widening)
    return GraphModule({}, graph)(*tensors).cpu()


def as_read(target, x, *weights):
    """The operands in float64. The CPU's kernels round the inputs, and others round the weights."""
    if target is not CPU:
        return x, *(WIDENINGS[type(w)](*w).double() for w in weights)
    return in_integers(x, is_int8(weights[0])), *(in_float64(w) for w in weights)


def is_int8(weight):
    if isinstance(weight, Packed):
        return (FORMATS[weight.format].bits, FORMATS[weight.format].codes) == (8, "integer")
    return isinstance(weight, Rows)


def in_float64(weight):
    if isinstance(weight, Int4Pack):
        return ops.widen_int4pack(*weight._replace(factors=weight.factors.double()))
    return WIDENINGS[type(weight)](*weight[:3], torch.float64)


@with_draws(ops.widen, triton=6, npu=2)
def test_an_embedding_gives_the_widened_rows(target, draw):
    rows = draw(st.integers(1, 40))
    table = packed(draw(formats), rows, 256, dtype=draw(operands.dtypes))
    ids = torch.randint(rows, (draw(st.integers(1, 3)), 5))
    assert_rounded(lowered(target, ops.embedding, table, ids), in_float64(table)[ids])


@on_cpus
@pytest.mark.parametrize("row", [-1, 20])
def test_no_id_reaches_the_rows_that_fill_a_panel(target, row):
    with pytest.raises(IndexError):
        lowered(target, ops.embedding, packed("q4_0", 20, 32), torch.tensor([row]))


@on_kernels
@with_draws(triton=6)
def test_a_linear_layer_is_exact_but_for_rounding_its_operands(target, draw):
    is_cpu, dtype = target is CPU, draw(operands.dtypes)
    features = draw(st.integers(1, 70) | st.just(1100 if is_cpu else 16))
    depth, rows = draw(st.sampled_from([256, 768])), draw(st.integers(0, 23) | st.just(130))
    weight = packed(draw(formats), features, depth, dtype=dtype)
    x = random([rows, depth], dtype, draw(st.sampled_from(["dense", "stepped", "transposed"])))
    bias = random([features], dtype) if draw(st.booleans()) else None
    exact = exactly(ops.linear, *as_read(target, x, weight), bias)
    assert_rounded(lowered(target, ops.linear, x, weight, bias), exact)


@on_kernels
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_multiplied_and_looked_up(target, format):
    depth = 3 * FORMATS[format].scaling.block
    weight, x, ids = packed(format, 20, depth), torch.randn(3, depth), torch.tensor([19, 0, 7])
    exact = exactly(ops.linear, *as_read(target, x, weight), None)
    assert_rounded(lowered(target, ops.linear, x, weight, None), exact)
    assert torch.equal(lowered(target, ops.embedding, weight, ids), ops.widen(*weight)[ids])


@on_cpus
@each_family
def test_the_largest_codes_and_inputs_do_not_overflow(target, format):
    kind = FORMATS[format]
    largest = 0xFE if kind.codes == "e4m3" else (1 << kind.bits) - 1
    codes = torch.tensor([0, 7, 15, largest], dtype=torch.uint8)[:, None].repeat(1, 256)
    fields = [
        torch.full((4, 256 // kind.scaling.block, count), 128 if format == "mxfp4" else 1).to(dtype)
        for dtype, count in kind.scaling.fields
    ]
    weight = Packed(kind.pack(codes, *fields), format, 4, torch.float32)
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
    assert torch.equal(lowered(target, ops.linear, x, weight, None), x @ ops.widen(*weight).T)


@on_cpus
@each_family
def test_a_rows_bits_do_not_depend_on_its_neighbours(target, format):
    weight, x = packed(format, 40, 512), torch.randn(19, 512)
    x[3, 100], x[4, 7], x[5] = torch.nan, torch.inf, 0
    whole = lowered(target, ops.linear, x, weight, None)
    assert whole.isnan().all(1).tolist() == [row in (3, 4) for row in range(19)]
    assert not whole[5].any()
    for rows in range(1, 13):
        assert torch.equal(lowered(target, ops.linear, x[-rows:], weight, None), whole[-rows:])


@on_kernels
@with_draws(cpu=15, triton=3)
def test_a_gated_mlp_takes_two_formats(target, draw):
    features, x = draw(st.integers(1, 50)), torch.randn(draw(st.integers(1, 14)), 256)
    gate, up = (packed(draw(formats), features, 256) for _ in range(2))
    bias, (gated, plain) = torch.randn(features), (as_read(target, x, w) for w in (gate, up))
    exact = F.silu(exactly(ops.linear, *gated, None)) * exactly(ops.linear, *plain, bias)
    operands.assert_near(lowered(target, ops.gated_mlp, x, gate, None, up, bias, "silu"), exact)


@on_kernels
@with_draws(cpu=15, triton=1)
def test_experts_are_near_their_widened_selves(target, draw):
    tokens, held = draw(st.integers(2, 30)), draw(st.integers(2, 4))
    x, weights, ids, *_ = operands.expert_inputs(torch.float32, tokens, 2, held, 256, 1, spare=1)
    gate_up, down = packed(draw(formats), held, 512, 256), packed(draw(formats), held, 256, 256)
    actual = lowered(target, ops.moe_experts, x, weights, ids, gate_up, down, "silu", 0, held + 1)
    stacks = in_float64(gate_up), in_float64(down)
    exact = exactly(ops.moe_experts, x, weights, ids, *stacks, "silu", 0, held + 1)
    # A CPU rounds the inputs twice, each time by about 1 / 200 of their size.
    assert 0 < (actual - exact).norm() <= (0.03 if target is CPU else 1e-5) * exact.norm()


@with_draws(ops.widen_rows, cpu=25, triton=6)
def test_a_weight_by_rows_is_read_where_it_lies(target, draw):
    features, groups = draw(st.integers(2, 50)), draw(st.sampled_from([1, 2, 6]))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16]))
    codes = torch.randint(-128, 128, (features, 192), dtype=torch.int8)
    scales = (torch.rand(features, groups) + 0.5).to(dtype) / 1024
    if target is NPU and draw(st.booleans()):
        codes, scales = codes[:, :96].contiguous().view(torch.uint8), scales * 8
    zeros = torch.randint(-8, 8, scales.shape, dtype=torch.int8) if draw(st.booleans()) else None
    weight = Rows(codes, scales.float() if draw(st.booleans()) else scales, zeros, dtype)
    x, bias = (
        random([draw(st.integers(1, 13) | st.just(40)), 192], dtype),
        random([features], dtype),
    )
    exact = exactly(ops.linear, *as_read(target, x, weight), bias)
    assert_rounded(lowered(target, ops.linear, x, weight, bias), exact)


@with_draws(ops.widen_int4pack, cpu=15, triton=1, npu=1)
def test_atens_int4_is_read_where_it_lies(target, draw):
    width, groups = draw(st.sampled_from([32, 64])), draw(st.sampled_from([1, 2, 4]))
    features, x = width * draw(st.integers(1, 3)), torch.randn(draw(st.integers(1, 13)), 128)
    gate, up = (
        Int4Pack(
            torch.randint(256, (features, 64)).byte(), torch.randn(groups, features, 2) / 50, width
        )
        for _ in range(2)
    )
    rounded, *weights = as_read(target, x, gate, up)
    exact = exactly(ops.gated_mlp, rounded, weights[0], None, weights[1], None, "silu")
    operands.assert_near(lowered(target, ops.gated_mlp, x, gate, None, up, None, "silu"), exact)


@pytest.mark.parametrize("target", ["npu"], indirect=True)
def test_an_output_head_beyond_the_npus_limit_goes_in_parts(target):
    codes, half = torch.randint(-128, 128, (70_001, 32), dtype=torch.int8), torch.float16
    weight, x = Rows(codes, torch.rand(70_001, 1).half() / 512, None, half), random([2, 32], half)
    exact = exactly(ops.linear, *as_read(target, x, weight), None)
    assert_rounded(lowered(target, ops.linear, x, weight, None), exact)
