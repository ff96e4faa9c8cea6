"""What a segment's plan does beyond calling one kernel after another."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from specfx.ir import ops
from specfx.ir.packing import rounded
from specfx.lowering.cpu import abi
from specfx.lowering.cpu.plan import Planner
from specfx.lowering.cpu.program import Program
from tests.support.operands import attention_inputs, expert_inputs
from tests.support.targets import CPU, on_threads


@pytest.fixture
def lowered(monkeypatch):
    """Gives a function's result on the kernels, its program, and each (turn, name, rows)."""
    plans, plan = [], Planner.__call__
    monkeypatch.setattr(Planner, "__call__", lambda *a: plans.append(plan(*a)) or plans[-1])

    def run(function, *tensors):
        module = make_fx(function, tracing_mode="fake")(*tensors)
        CPU.lowering.lower(module.graph)
        module.recompile()
        with on_threads(3):
            result = module(*tensors)
        (program,) = (n.target for n in module.graph.nodes if isinstance(n.target, Program))
        words = torch.frombuffer(bytearray(plans[-1].calls), dtype=torch.int64)
        calls = words.view(plans[-1].num_calls, -1)
        operands = calls[:, -abi.MAX_OPERANDS * (3 + 2 * abi.MAX_DIMS) :]
        rows = operands[:, 3 : 2 + abi.MAX_DIMS].prod(1).tolist()
        names = [abi.FUNCTIONS[index] for index in calls[:, 1]]
        return result, program, [*zip(calls[:, 0].tolist(), names, rows, strict=True)]

    return run


def linear(x, weight):
    return ops.linear(x, weight, None)


def test_calls_that_need_nothing_of_each_other_share_a_wave(lowered):
    def layer(x, *weights):
        x = linear(x, weights[0])  # whose memory is free for the next result after this wave
        parts = [linear(x, weight) for weight in weights]
        return [linear(part.view(3, 64), weights[0]) for part in parts[-2:]], parts[:-2]

    given = torch.randn(3, 64), *torch.randn(abi.MAX_WAVE + 2, 64, 64) / 8
    result, _, calls = lowered(layer, *given)
    torch.testing.assert_close(result, layer(*given))
    assert [turn for turn, _, _ in calls] == [0, *range(abi.MAX_WAVE), 0, 1, 0, 1]


def test_a_wave_reuses_no_memory_that_one_of_its_calls_still_reads(lowered):
    def two_chains(x, y, wide, narrow):
        for _ in range(20):
            x, y = linear(x, wide), linear(y, narrow)[:, :8]
        return x, y

    given = torch.randn(2, 1024), torch.randn(2, 8), torch.eye(1024), torch.eye(1024, 8)
    result, _, calls = lowered(two_chains, *given)
    assert all(map(torch.equal, result, given))
    assert [turn for turn, _, _ in calls] == [0, 1] * 20


def test_a_write_to_a_cache_waits_and_is_waited_for(lowered):
    def around(x, *operands):
        keys = operands[3][0, :4]
        return linear(x, keys), ops.cached_attention(*operands, 1.0, 0, 0.0), linear(x, keys)

    x, operands = torch.randn(2, 16), attention_inputs(torch.float32, [(3, 1)])
    (before, _, after), _, calls = lowered(around, x, *operands)
    assert before[:, 3].isnan().all()
    torch.testing.assert_close(after, linear(x, operands[3][0, :4]))
    assert [turn for turn, _, _ in calls] == [0] * 4


def last_layer(mixed, residual, scales, out, gate, up, down, keep):
    normed, residual = ops.add_rms_norm(linear(mixed, out), residual, scales, 1e-6, 0.0, True)
    hidden = ops.gated_mlp(normed.view(-1, 16), gate, None, up, None, "silu")
    final = ops.rms_norm(residual + linear(hidden, down).view(1, -1, 16), scales, 1e-6, 0.0, True)
    return linear(final[:, keep], out), normed


def operands_of_a_layer(keep):
    return (
        *torch.randn(2, 1, 9, 16),
        torch.rand(16),
        *torch.randn(4, 16, 16) / 4,
        torch.tensor(keep),
    )


def rows_of_products(calls):
    return [rows for _, name, rows in calls if name in abi.PRODUCTS]


def test_a_last_layer_computes_only_the_tokens_whose_logits_are_wanted(lowered):
    given = operands_of_a_layer([8, -6])
    logits, _, calls = lowered(lambda *own: last_layer(*own)[0], *given)
    torch.testing.assert_close(logits, last_layer(*given)[0])
    assert rows_of_products(calls) == [2, 2, 2, 2]

    (same, normed), _, calls = lowered(last_layer, *given)
    torch.testing.assert_close(normed, last_layer(*given)[1])
    assert torch.equal(same, logits)
    assert rows_of_products(calls) == [9, 2, 2, 2]


def test_a_lookup_in_a_computed_table_stays_where_it_is(lowered):
    given = operands_of_a_layer([1, 2] * 20)
    assert rows_of_products(lowered(last_layer, *given)[2]) == [9, 9, 9, 40]


def test_rows_that_are_the_weight_too_are_all_computed(lowered):
    def similarities(x, weight, keep):
        return linear(rows := linear(x, weight), rows)[None][:, keep]

    given = torch.randn(9, 16), torch.randn(16, 16) / 4, torch.tensor([8, 0])
    torch.testing.assert_close(lowered(similarities, *given)[0], similarities(*given))


def test_experts_run_only_for_those_tokens_too(lowered):
    def mixture(x, router, gate_up, down, keep):
        routing = ops.moe_route(linear(x, router), None, "softmax", 2, 1, 1, 0.0, 1.0, x.dtype)
        mixed = ops.moe_experts(x, *routing, gate_up, down, "silu", 0, 4)
        return linear(mixed[None][:, keep], router)

    x, _, _, gate_up, down, *_ = expert_inputs(torch.float32, 9, 2, 4, 16, 8)
    given = x, torch.randn(4, 16), gate_up, down, torch.tensor([8])
    result, _, calls = lowered(mixture, *given)
    torch.testing.assert_close(result, mixture(*given))
    assert rows_of_products(calls) == [1, 2, 2, 1]


def test_a_program_waits_only_for_the_products_in_its_own_dtypes(lowered):
    x, weight = torch.randn(2, 8, 8).bfloat16()

    def normed(x, weight):
        return ops.rms_norm(linear(x, weight).float(), None, 1e-6, 0.0, True)

    def in_both(x, weight, wide):
        return linear(normed(x, weight), wide)

    assert lowered(normed, x, weight)[1]._libraries == ("plain", "torch.bfloat16")
    result, program, _ = lowered(in_both, x, weight, torch.eye(8))
    assert {*program._libraries} == {"plain", "torch.bfloat16", "torch.float32"}
    torch.testing.assert_close(result, normed(x, weight), atol=0.02, rtol=0)


def test_a_call_in_another_dtype_loads_what_it_needs(lowered):
    given = torch.randn(3, 8), torch.eye(8)
    program = lowered(linear, *given)[1]
    narrow = [each.half() for each in given]
    assert torch.equal(program(narrow, ())[0], narrow[0])


def test_an_op_reads_both_of_its_weights_packed_or_neither():
    def mlp(x, gate, up):
        gate, up = (ops.widen(each, "q8_0", 16, x.dtype) for each in (gate, up))
        return ops.gated_mlp(x, gate, None, up, None, "silu"), up.sum()

    weights = (rounded(torch.randn(16, 32) / 4, "q8_0", torch.float32).data for _ in "gu")
    module = make_fx(mlp, tracing_mode="fake")(*(given := (torch.randn(3, 32), *weights)))
    record = CPU.lowering.lower(module.graph)
    module.recompile()
    assert [each.what for each in record.declined] == ["widen", "widen"]
    torch.testing.assert_close(module(*given), mlp(*given))
