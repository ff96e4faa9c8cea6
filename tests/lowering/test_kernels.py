"""Each kernel against its op's reference, in every lowering.

The files beside this one have attention, experts and the samplers. A lowering's folder has what is
particular to it.
"""

from unittest import mock

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import specfx
from specfx.ir import ops
from tests.support.devices import expects_a_reference, quiet_interpreter
from tests.support.operands import (
    assert_near,
    assert_rounded,
    depths,
    dtypes,
    exactly,
    layouts,
    norm_settings,
    random,
    weight_layouts,
)
from tests.support.targets import CPU, NPU, TRITON, with_draws

pytestmark = quiet_interpreter

widths, flags = st.integers(1, 300) | st.sampled_from([576, 4099]), st.booleans()
shapes = st.sampled_from([[1], [7, 3], [2, 3, 37], [1, 1, 1100], [70, 16]])
activations = st.sampled_from(list(ops.ACTIVATIONS))


def some_rows(target, draw, width, scale=1.0):
    rows = draw(target.rows if width <= 300 else target.projected_rows)  # few, in an interpreter
    return random([*rows, width], draw(dtypes), draw(layouts), scale)


def optional_vector(draw, width, dtype):
    return random([width], dtype, draw(layouts)) if draw(flags) else None


def test_every_op_has_a_kernel(target):
    """But for the packings that only another target's tensors have, and an NPU's layer states."""
    states = {
        ops.short_conv,
        ops.delta_rule,
        ops.selective_scan,
        ops.latent_attention,
        ops.top_keys,
    }
    foreign = {"cpu": set(), "triton": {ops.widen_int4pack}}
    foreign["npu"] = {ops.widen_int4pack, ops.widen, *states}
    # Where PyTorch's and vLLM's own attention stay, no pass makes these ops.
    stock = {ops.masked_attention, ops.paged_attention}
    never_made = set() if target.lowering.reads_masks else stock
    kernels = target.lowering.kernels(torch.device(target.device))
    assert ops.DEFINITIONS.keys() - kernels.keys() == foreign[target.lowering.name] | never_made


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_reference_on_an_accelerator_is_a_warning_too(device):
    with FakeTensorMode():
        x = torch.empty(2, 40_000, device=device)
        graph = make_fx(lambda x: ops.rms_norm(x, None, 1e-6, 0.0, False))(x).graph
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("specfx.lowering.triton.launching.IS_INTERPRETED", True),
    ):
        record = TRITON.lowering.lower(graph)
    message = "rms_norm: runs its reference: the kernel takes 1 to 32768 features"
    assert [f"{each.what}: {each.reason}" for each in record.declined] == [message]
    assert record.warnings == [message] * (device == "cuda")


@expects_a_reference
@pytest.mark.usefixtures("no_grad")
def test_an_op_without_a_kernel_is_declined_and_runs_its_reference(target):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8)).to(target.device)
    x, name = torch.randn(3, 8, device=target.device), target.lowering.name
    with mock.patch.dict(target.lowering.kernels(x.device)) as kernels:
        del kernels[ops.rms_norm]
        torch.testing.assert_close(specfx.compile(model, lowering=name)(x), model(x))
    report = specfx.reports()[-1]
    assert report.kernels == {"linear": 1}
    assert f"rms_norm: runs its reference: the {name} lowering has no kernel" in str(report)


@with_draws(ops.linear)
def test_linear(target, draw):
    dtype, most = draw(dtypes), 300 if target is CPU else 99
    depth = draw(depths if target is CPU else depths.filter(bool))
    features = draw(st.integers(target.least_size, most))
    x = random([*draw(target.projected_rows), depth], dtype, draw(layouts))
    layout = draw(layouts if target is NPU else weight_layouts)
    weight = random([features, depth], dtype, layout, scale=max(depth, 1) ** -0.5)
    arguments = x, weight, optional_vector(draw, features, dtype)
    check = assert_near if target is NPU else assert_rounded  # which may round before the bias
    check(target.kernel(ops.linear, *arguments), exactly(ops.linear, *arguments))


@with_draws(ops.gated_mlp)
def test_gated_mlp(target, draw):
    dtype, depth, features = draw(dtypes), draw(st.integers(1, 100)), draw(st.integers(1, 70))
    rows, layout = draw(target.projected_rows | st.just([3, 30])), draw(weight_layouts)
    activation = "silu" if target is NPU else draw(activations)
    # Sums of these are exact in any order, so each projection is rounded as in eager mode.
    x, gate, up = (
        random([*shape, depth], dtype, layout, scale=8).round_().div_(16)
        for shape in (rows, [features], [features])
    )
    biases = [torch.randint(-9, 9, [features]).to(dtype) if draw(flags) else None for _ in range(2)]
    layers = (gate, biases[0]), (up, biases[1])
    projected = [exactly(ops.linear, x, *layer).to(dtype).double() for layer in layers]
    exact = ops.ACTIVATIONS[activation](projected[0]) * projected[1]
    actual = target.kernel(ops.gated_mlp, x, *layers[0], *layers[1], activation)
    assert_rounded(actual, exact, roundings=2)


@with_draws(ops.rms_norm, ops.add_rms_norm)
def test_rms_norm_alone_and_after_an_add(target, draw):
    x = some_rows(target, draw, width := draw(widths), scale=300)  # its squares overflow float16
    rest = optional_vector(draw, width, x.dtype), *draw(norm_settings)
    check_norm(target, draw, ops.rms_norm, ops.add_rms_norm, x, rest, roundings=3)


@with_draws(ops.layer_norm, ops.add_layer_norm)
def test_layer_norm_alone_and_after_an_add(target, draw):
    x = some_rows(target, draw, width := draw(widths), scale=300).add_(
        draw(st.sampled_from([0, 900]))
    )
    assume(width > 2)  # or the elements may be so near each other that their mean decides all
    vectors = [optional_vector(draw, width, x.dtype) for _ in range(2)]
    rest = *vectors, draw(st.sampled_from([1e-8, 1e-5, 0.5]))
    check_norm(target, draw, ops.layer_norm, ops.add_layer_norm, x, rest, roundings=1)


def check_norm(target, draw, alone, after_add, x, rest, roundings):
    assert_rounded(target.kernel(alone, x, *rest), exactly(alone, x, *rest), roundings)
    residual = random(x.shape, x.dtype, draw(layouts), scale=300)
    normed, total = target.kernel(after_add, x, residual, *rest)
    assert torch.equal(total, x + residual)
    assert_rounded(normed, exactly(alone, total, *rest), roundings)


def check_rope(target, draw, op, angles_in_pair, *flags):
    """Bit for bit, but on an NPU, whose kernel does not round the products."""
    pairs, shared_dims = draw(st.integers(1, 40)), draw(st.integers(0, 3))
    x = some_rows(target, draw, 2 * pairs + draw(st.integers(0, 20)))
    shape = [*x.shape[:-1][shared_dims:], angles_in_pair * pairs]
    cos, sin = (random(shape, x.dtype, draw(layouts), scale=0.7) for _ in range(2))
    arguments = x, cos, sin, *([2 * pairs, *flags] if flags else [])
    if target is NPU:
        assert_rounded(target.kernel(op, *arguments), exactly(op, *arguments))
    else:
        assert torch.equal(target.kernel(op, *arguments), op(*arguments))


@with_draws(ops.rope)
def test_rope(target, draw):
    check_rope(target, draw, ops.rope, 2)


@with_draws(ops.interleaved_rope)
def test_interleaved_rope(target, draw):
    check_rope(target, draw, ops.interleaved_rope, draw(st.sampled_from([1, 2])), draw(flags))


@with_draws(ops.activation, ops.scale, ops.soft_cap)
def test_elementwise_ops(target, draw):
    x, function = random(draw(shapes), draw(dtypes), draw(layouts), scale=3), draw(activations)
    constant = draw(st.sampled_from([0.0625, 0.22, 3.0, 30.0]))
    for op, rest, roundings in (
        (ops.activation, (function, function == "gelu_tanh" and draw(flags)), 1),
        (ops.scale, (constant, draw(flags)), 1),
        (ops.soft_cap, (constant,), 3),
    ):
        assert_rounded(target.kernel(op, x, *rest), exactly(op, x, *rest), roundings)


@pytest.mark.parametrize("function", ops.ACTIVATIONS)
def test_activations_over_their_whole_range(target, function):
    extremes = torch.tensor([-1e30, -200, 200, 1e30, torch.nan])
    x = torch.cat([torch.linspace(-100, 100, 4001), extremes])
    actual, exact = target.kernel(ops.activation, x, function, False), ops.ACTIVATIONS[function]
    # An NPU's is ATen's own.
    expected = exact(x if target is NPU else x.double()).float().double()  # a square overflows
    torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=1e-6, equal_nan=True)


def test_a_soft_cap_far_above_its_input_keeps_its_digits(target):
    x = torch.randn(3, 40)
    assert_rounded(target.kernel(ops.soft_cap, x, 1e4), exactly(ops.soft_cap, x, 1e4))


@pytest.mark.parametrize("shape", [[0, 8], [3, 0]])
def test_nothing_to_do(target, shape):
    if target is NPU:
        pytest.skip("it declines empty operands")
    x, ids = torch.ones(shape), torch.zeros(shape[0], dtype=torch.int64)
    assert target.kernel(ops.activation, x, "gelu", False).shape == x.shape
    assert target.kernel(ops.embedding, x, ids).shape == x.shape


@with_draws(ops.embedding)
def test_embedding(target, draw):
    size = draw(st.integers(1, 50))
    *rows, width = draw(shapes)
    table = random([size, width], draw(dtypes), draw(layouts))
    ids = torch.randint(size, [*rows, 3])[..., :: draw(st.integers(1, 2))]
    assert torch.equal(target.kernel(ops.embedding, table, ids), table[ids])


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_an_id_outside_the_table_reads_no_memory(target, bad):
    table, ids = torch.randn(7, 8)[1:6], torch.tensor([4, bad])
    if target is TRITON:
        rows = target.kernel(ops.embedding, table, ids)
        assert (torch.equal(rows[0], table[4]), rows[1].isnan().all()) == (True, True)
    elif target.device == "cpu":
        with pytest.raises(IndexError, match="out of range"):
            target.kernel(ops.embedding, table, ids)
    else:
        pytest.skip("ATen's own check would end the process's use of the device")
