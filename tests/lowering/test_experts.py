"""Routing and experts against their references, in every lowering."""

import pytest
import torch
from hypothesis import strategies as st

from specfx.ir import ops
from tests.support.devices import quiet_interpreter
from tests.support.operands import (
    assert_near,
    assert_rounded,
    dtypes,
    exactly,
    expert_inputs,
    layouts,
    random,
    routings,
    weight_layouts,
)
from tests.support.targets import CPU, INSTRUCTION_SETS, NPU, TRITON, slow_in_triton, with_draws

pytestmark = quiet_interpreter
flags = st.booleans()


def routing_inputs(target, draw, experts):
    """Only the CPU's kernel breaks ties as `torch.topk` does, so the others get none."""
    dtype, layout, has_bias = draw(dtypes), draw(layouts), draw(flags)
    rows = [draw(st.integers(0, 5))] if target is TRITON else draw(target.rows)
    if target is NPU:
        logits = torch.rand(*rows, experts).argsort().div(experts).to(dtype)
        return logits, torch.randn(experts) / 50 if has_bias else None
    logits = random([*rows, experts], dtype, layout)
    if target is TRITON:
        has_bias |= dtype != torch.float32  # rounded logits tie
    elif draw(flags):
        logits.round_()
    return logits, random([experts], torch.float32, layout) if has_bias else None


@with_draws(ops.moe_route)
def test_moe_route(target, draw):
    experts, settings = draw(routings())
    arguments = *routing_inputs(target, draw, experts), *settings
    if target is NPU and target.declines(ops.moe_route, *arguments):
        assert experts < 3 * settings[2] or settings[0] == "chosen_softmax"
        return
    weights, ids = target.kernel(ops.moe_route, *arguments)
    exact, expected = ops.moe_route(*arguments[:-1], torch.float64)
    assert torch.equal(ids, expected)
    assert weights.dtype == settings[-1]
    assert_rounded(weights, exact)
    assert_rounded(weights, exact.to(weights.dtype).double(), roundings=2)


@pytest.mark.parametrize("scoring", ops.SCORINGS)
@pytest.mark.parametrize(("experts", "groups"), [(8, 4), (12, 3)])
def test_logits_that_are_not_finite_still_name_experts(target, scoring, experts, groups):
    logits = torch.randn(4, experts)
    logits[0], logits[1, ::2], logits[2] = torch.nan, torch.inf, -torch.inf
    arguments = logits, None, scoring, 3, groups, 2, 0.0, 1.0, torch.float32
    if target is NPU and target.declines(ops.moe_route, *arguments):
        pytest.skip("it declines these groups")
    weights, ids = target.kernel(ops.moe_route, *arguments)
    assert all(len(set(row) & set(range(experts))) == 3 for row in ids.tolist())
    torch.testing.assert_close(weights, ops.moe_route(*arguments)[0], equal_nan=True)


@slow_in_triton
@with_draws(ops.moe_experts, npu=20)
def test_moe_experts_of_which_some_are_on_other_ranks(target, draw):
    dtype, least = draw(dtypes), target.least_size
    tokens = draw(st.integers(least, 7) | st.sampled_from([20, 40, 300]))
    top_k, held = draw(st.integers(1, 4)), draw(st.integers(least, 6))
    widths = st.integers(1, 80) | st.just(300) if target is CPU else st.integers(1, 80)
    sizes = (24, 16) if target is NPU else (draw(widths), draw(widths))
    first, spare = draw(st.integers(0, 3)), draw(st.integers(0, 2))
    x, weights, ids, *stacked = expert_inputs(
        dtype, tokens, top_k, held, *sizes, draw(weight_layouts), first, spare
    )
    weights[(ids < first) | (ids >= first + held)] = torch.nan
    weights = weights.to(dtype) if draw(flags) else weights
    activation = "silu" if target is NPU else draw(st.sampled_from(list(ops.ACTIVATIONS)))
    if target is not NPU and dtype != torch.float32:
        activation = "relu"
        for each in (x, *stacked):  # sums that are exact in any order are rounded as in eager mode
            each.mul_(8).round_().div_(8)
    arguments = x, weights, ids, *stacked, activation, first, 20
    actual = target.kernel(ops.moe_experts, *arguments)
    if target is NPU:
        assert_near(actual, exactly(ops.moe_experts, *arguments))
        return
    assert_rounded(actual, ops.moe_experts(*arguments).double(), roundings=2)
    if dtype == torch.float32:
        assert_rounded(actual, exactly(ops.moe_experts, *arguments))


def check_idle_experts(run):
    inputs = x, weights, ids, gate_up, down = expert_inputs(torch.float32, 9, 2, 6, 16, 24)
    ids[ids % 2 == 0], ids[-2:] = 1, -1
    arguments = ops.moe_experts, *inputs, "silu", 0, 6
    expected = run(*arguments)
    assert_rounded(expected, exactly(*arguments))
    for unused in (gate_up[::2], down[::2], x[-2:], weights[-2:]):
        unused.fill_(torch.nan)
    assert torch.equal(run(*arguments), expected)
    assert expected[:-2].all()
    assert not expected[-2:].any()


def test_idle_experts_and_rows_without_one_play_no_part(target):
    check_idle_experts(target.kernel)


def test_nor_do_they_in_the_reference():
    check_idle_experts(lambda op, *arguments: op(*arguments))


@pytest.mark.parametrize("target", [*INSTRUCTION_SETS, "triton"], indirect=True)
@with_draws(cpu=8, triton=1)
def test_experts_with_biases_and_other_gatings(target, draw):
    for gating in ops.GATINGS:
        check_gating(target, draw, gating)


def check_gating(target, draw, gating):
    dtype, width = draw(dtypes), draw(st.sampled_from([21, 1, 64]))
    sizes = (
        draw(st.integers(2, 20)),
        2,
        3,
        40,
        width,
        draw(st.sampled_from(["dense", "transposed"])),
    )
    x, weights, ids, gate_up, down = expert_inputs(dtype, *sizes, spare=1)
    gate_up = gate_up[:, :width] if gating == "none" else gate_up
    biases = [random(each.shape[:2], dtype) / 2 for each in (gate_up, down)]
    arguments = x, weights, ids, gate_up, down, "relu2", 0, 4, *biases, gating, 1.5, 1.702
    exact = exactly(ops.moe_experts, *arguments)
    error = target.kernel(ops.moe_experts, *arguments) - exact
    assert error.norm() <= (2 * torch.finfo(dtype).eps + 1e-6) * exact.norm()
