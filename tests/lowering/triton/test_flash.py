"""Prompts on PyTorch's flash attention. Without a GPU, a stand-in takes its kernel's place."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import specfx
from specfx.ir import ops
from specfx.lowering.triton import flash
from tests.support.attending import check_attention
from tests.support.devices import TRITON_DEVICE, quiet_interpreter
from tests.support.models import tiny
from tests.support.operands import attention_inputs
from tests.support.targets import TRITON

pytestmark = quiet_interpreter


def kernel(query, key, value, *rest, scale, window_size_left, window_size_right, **_):
    """The mask is aligned at the last key, and a weight of 0 hides no NaN."""
    (query,), (key,), (value,), (starts, ends, count, length, *_) = query, key, value, rest
    assert (starts, ends, count, length, window_size_right) == (None, None, len(query), len(key), 0)
    assert all(x.stride(-1) == 1 and x.itemsize == 2 for x in (query, key, value))
    group, dtype = query.shape[1] // key.shape[1], query.dtype
    key, value = (x.float().repeat_interleave(group, 1) for x in (key, value))
    distance = torch.arange(length - count, length)[:, None] - torch.arange(length)
    hidden = (distance < 0) | (distance > (length if window_size_left < 0 else window_size_left))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    out = torch.einsum("hqk,khd->qhd", weights, value).to(dtype).contiguous()
    return out[None], *(torch.empty(0) for _ in range(4))


@contextmanager
def stand_in():
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(flash, "is_available", return_value=True),
    ):
        library.impl("_flash_attention_forward", kernel, "CPU")
        yield


@pytest.fixture
def calls():
    """Steps of more than 16 tokens count as long, and pieces from 8 on."""
    if TRITON_DEVICE == "cuda" and not flash.is_available(torch.device("cuda")):
        pytest.skip("this torch has no flash attention")
    with (
        stand_in() if TRITON_DEVICE == "cpu" else nullcontext(),
        mock.patch.multiple(flash, MAX_REPLAYED_TOKENS=16, MIN_TOKENS=8),
        mock.patch.object(flash, "_flash", wraps=flash._flash) as spy,
    ):
        yield spy


def inputs_of(spans):
    return attention_inputs(torch.bfloat16, spans, 1, 2, 16, 16)


@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize(
    ("spans", "pieces"), [([(0, 20)], 1), ([(30, 9), (7, 2), (0, 10)], 2), ([(3, 7)] * 3, 0)]
)
def test_long_pieces_go_to_it_and_the_rest_to_our_kernel(calls, spans, pieces, window):
    check_attention(TRITON, ops.cached_attention, *inputs_of(spans), 0.25, window, 0.0)
    assert calls.call_count == pieces


def test_our_kernel_leaves_its_finite_results_alone(calls):
    calls.side_effect = lambda query, *_, **__: torch.ones_like(query)
    assert TRITON.kernel(ops.cached_attention, *inputs_of([(0, 20)]), 0.25, 0, 0.0).eq(1).all()


def test_a_nan_does_not_reach_an_earlier_token(calls):
    inputs = inputs_of([(0, 20)])
    inputs[2][12] = torch.nan
    out = TRITON.kernel(ops.cached_attention, *inputs, 0.25, 0, 0.0)
    assert calls.called
    assert out.isnan().flatten(1).any(1).tolist() == [False] * 12 + [True] * 8


def test_a_soft_cap_stays_with_our_kernel(calls):
    check_attention(TRITON, ops.cached_attention, *inputs_of([(0, 20)]), 0.25, 0, 2.0)
    assert not calls.called


@pytest.mark.slow
def test_the_layers_of_a_step_share_one_look_at_its_places(calls):
    model = tiny(head_dim=16).to(TRITON_DEVICE, torch.bfloat16)
    ids = torch.arange(20, device=TRITON_DEVICE)
    runner = specfx.Speculator(model, lowering="triton")._pair.target
    logits = runner.run(runner.new_cache([20]), [0], [20], ids, [19]).logits
    torch.testing.assert_close(logits, model(ids[None]).logits[0, 19:], rtol=0.05, atol=0.05)
    (report,) = runner.reporter.reports
    assert (calls.call_count, report.code["plain"].count("flash_prompts_in(")) == (2, 1)
