"""torchao's weight-only layers under plain `torch.compile`, against torchao's own eager mode."""

import sys
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support import ROOT
from tests.support.gguf_files import model_for

with mock.patch.object(sys, "path", [*sys.path, str(ROOT / ".torchao")]):  # `make` puts it there
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import (
        Int8WeightOnlyConfig,
        IntxWeightOnlyConfig,
        PerGroup,
        PerTensor,
        quantize_,
    )

pytestmark = pytest.mark.usefixtures("no_grad")
QUIET = {"set_inductor_config": False}  # or it changes Inductor's settings for the process
CONFIGS = {
    "int8": (Int8WeightOnlyConfig(**QUIET), "widen_rows"),
    "int8 by tensor": (Int8WeightOnlyConfig(granularity=PerTensor(), **QUIET), "widen_rows"),
    "int8 by group": (Int8WeightOnlyConfig(granularity=PerGroup(32), **QUIET), "widen_rows"),
    "int4 in bytes": (IntxWeightOnlyConfig(torch.int4, PerGroup(64)), "widen_rows"),
    "int4": (PrototypeInt4WeightOnlyConfig(32, **QUIET), "widen_int4pack"),
}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(128, 192, bias=False), nn.Linear(128, 192)
        self.down = nn.Linear(192, 64)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def assert_near(actual, expected):
    """The kernels round their inputs to int8, and eager mode rounds its sums to bfloat16."""
    assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
    assert (actual - expected).float().norm() < 0.03 * expected.float().norm()


def is_x86():
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@pytest.mark.parametrize("name", CONFIGS)
def test_layers_reach_the_packed_kernels_and_follow_their_weights(name, new_reports):
    if name == "int4" and not is_x86():
        pytest.skip("ATen packs int4 in another way here")
    (config, widening), (model, other) = CONFIGS[name], (Mlp().bfloat16() for _ in range(2))
    quantize_(model, config)
    quantize_(other, config)
    torch.compiler.reset()
    compiled, x = torch.compile(model, backend="specfx"), torch.randn(2, 3, 128).bfloat16()
    assert_near(compiled(x), before := model(x))
    (report,) = new_reports()
    assert (report.kernels, report.declined) == ({widening: 3, "gated_mlp": 1, "linear": 1}, ())
    assert "aten.mm" not in report.code["plain"]

    model.down.weight.qdata.data[-32:] = other.down.weight.qdata[-32:]
    assert (model(x) - before).float().norm() > 0.2 * before.float().norm()
    assert_near(compiled(x), model(x))


@pytest.mark.slow
def test_a_whole_model_with_any_number_of_tokens(new_reports):
    quantize_(model := model_for("qwen2", dtype=torch.bfloat16), CONFIGS["int8"][0])
    compiled = torch.compile(model, backend="specfx", dynamic=True)
    for shape in ((2, 5), (3, 7)):
        ids = torch.randint(90, shape)
        assert_near(compiled(ids, use_cache=False).logits, model(ids).logits)
    (report,) = new_reports()
    assert (report.kernels["widen_rows"], report.kernels["gated_mlp"]) == (8, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, codes, scales: (x @ codes.t().float()) * scales[:, None],
        lambda x, codes, scales: (x @ codes.t().float() + 1) * scales,
        lambda x, codes, scales: torch.addmm(scales, x, codes.t().float()) * scales,
        lambda x, codes, scales: x @ ((codes.float() - codes[:1].float()) * scales[None]).t(),
    ],
)
def test_other_arithmetic_on_integers_is_left_alone(function, new_reports):
    torch.compiler.reset()
    layer, x = nn.Module(), torch.randn(32, 32)
    layer.codes, layer.scales = (
        nn.Buffer(torch.randint(-9, 9, (32, 32), dtype=torch.int8)),
        nn.Buffer(torch.rand(32)),
    )
    actual = torch.compile(lambda x: function(x, layer.codes, layer.scales), backend="specfx")(x)
    torch.testing.assert_close(actual, function(x, layer.codes, layer.scales), rtol=1e-4, atol=1e-4)
    assert "widen_rows" not in new_reports()[0].recognised


def test_integers_that_are_no_weight_are_multiplied_exactly():
    def scores(x, table, scales):
        return (x @ table.float().t()) * scales

    inputs = torch.randn(4, 32), torch.randint(-9, 9, (8, 32), dtype=torch.int8), torch.rand(8)
    torch.testing.assert_close(torch.compile(scores, backend="specfx")(*inputs), scores(*inputs))
