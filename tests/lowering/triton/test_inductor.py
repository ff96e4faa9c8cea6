"""What no op covers is fused. Without a GPU, Inductor writes C++ for the same segments."""

import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import metrics

import specfx
from specfx.backend import pickling
from specfx.lowering.triton import inductor
from tests.support.devices import TRITON_DEVICE, quiet_interpreter

pytestmark = [quiet_interpreter, pytest.mark.usefixtures("no_grad")]


def layers(x, weight):
    for _ in range(3):
        first, second = F.linear(x, weight).chunk(2, -1)
        x = torch.cat([first.sin() * second, second.erf()], -1)
        x = x.view(len(x), 2, 4).clamp(-1, 2).view(len(x), 8)
    return F.linear(x, weight).cos()


def inputs_of(count):
    return torch.randn(count, 8, device=TRITON_DEVICE), torch.randn(8, 8, device=TRITON_DEVICE) / 2


def segments_of(compiled, *inputs):
    with mock.patch.object(
        inductor.Fused, "__call__", autospec=True, side_effect=inductor.Fused.__call__
    ) as spy:
        torch.testing.assert_close(compiled(*inputs), layers(*inputs), rtol=1e-4, atol=1e-4)
    return [call.args[0] for call in spy.call_args_list]


def test_like_layers_share_a_segment_and_a_lone_op_has_none(new_reports):
    first, *others = segments_of(specfx.compile(layers, lowering="triton"), *inputs_of(3))
    assert (others, new_reports()[0].aten_ops) == ([first] * 2, {"cos": 1})
    x = torch.randn(2, 8, device=TRITON_DEVICE)
    torch.testing.assert_close(pickle.loads(pickling.dumps(first))([x], [2]), first([x], [2]))


@pytest.mark.slow
def test_one_kernel_serves_every_layer_and_every_token_count():
    compiled = specfx.compile(layers, lowering="triton")
    metrics.reset()
    with (
        mock.patch.object(inductor, "compiles_for", return_value=True),
        torch._inductor.config.patch(force_disable_caches=True),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        (fused, *_), _ = (segments_of(compiled, *inputs_of(count)) for count in (3, 7))
        fused([torch.randn(1, 8, device=TRITON_DEVICE)], [1])
    assert (
        1 <= metrics.generated_kernel_count <= 3
    )  # of five ops; a CPU's join has a loop for each part


def test_if_inductor_fails_the_ops_run_one_by_one_with_a_warning():
    with (
        mock.patch.object(inductor, "compiles_for", return_value=True),
        mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=ValueError("planted")),
        pytest.warns(specfx.SpecfxWarning, match="launched one by one: .*planted"),
    ):
        segments_of(specfx.compile(layers, lowering="triton"), *inputs_of(3))
