"""vLLM's own wrappers for CUDA graphs around the backend's graph, on a stand-in for the device."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from vllm.compilation import breakable_cudagraph, cuda_graph
from vllm.compilation.breakable_cudagraph import (
    BreakableCUDAGraphWrapper,
    eager_break_during_capture,
)
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, get_forward_context, set_forward_context
from vllm.platforms.cpu import CpuPlatform

from specfx.vllm import compilation_config, compiling
from tests.support.graphs import Graph, simulated_graphs
from tests.vllm.layers import AS_ON_A_GPU, WIDTH, Mlps, compile_on_two, config_of


def attend(x):
    """As attention does, it reads each step's metadata on the host."""
    return x.cumsum(0) * get_forward_context().attn_metadata


@torch.library.custom_op("specfx_tests::attend", mutates_args=["out"])
@eager_break_during_capture
def attend_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.add_(attend(x)) if out.ndim == 3 else out.copy_(attend(x))


@torch.library.custom_op("specfx_tests::attend_anew", mutates_args=[])
def attend_anew(x: torch.Tensor) -> torch.Tensor:
    return attend(x)


attend_anew.register_fake(torch.empty_like)


def into_fresh_memory(x):
    attend_into(x, out := torch.empty_like(x))
    return out


def into_a_used_tensor(x):
    attend_into(x, (out := x * 2)[None])
    return out


@eager_break_during_capture
def with_a_break_in_python(x):
    return x.neg_()


@support_torch_compile
class Layers(Mlps):
    def forward(self, x: torch.Tensor):
        residual = x
        for _ in range(2):
            x, residual = self.norm(self.down(self.gate(self.up(x))), residual)
            x = self.after(x)
        return x


def replay_each_size(model, config, replays, is_breakable=False):
    """Each size is captured in its first call, and replayed on other inputs and metadata."""
    inputs, mode = torch.randn(8, WIDTH), CUDAGraphMode.PIECEWISE
    with set_forward_context(1.0, config):
        model(inputs)
    graphs = BreakableCUDAGraphWrapper(model, config) if is_breakable else model
    for step, count in enumerate([2, 5] * 3):
        x = inputs[:count].copy_(torch.randn(count, WIDTH, generator=torch.manual_seed(step)))
        batch = {"cudagraph_runtime_mode": mode, "batch_descriptor": BatchDescriptor(count)}
        with set_forward_context(step + 1.0, config, **batch):
            with simulated_graphs():
                ours, replayed = graphs(x), Graph.replays
            torch.testing.assert_close(ours, model.forward(x), rtol=1e-4, atol=1e-4)
        assert replayed == replays * (step >= 2), replayed


def stand_ins():
    """Of the GPU's memory pools and weak references."""
    own = {"capture_pool": lambda *_: nullcontext(), "weak_ref_tensors": lambda x: x}
    wrapper = "vllm.compilation.cuda_graph.CUDAGraphWrapper"
    return [
        *AS_ON_A_GPU,
        mock.patch.multiple(cuda_graph, **own, current_stream=mock.Mock()),
        mock.patch.multiple(breakable_cudagraph, **own, weak_ref_tensor=lambda x: x),
        mock.patch.object(CpuPlatform, "get_global_graph_pool", create=True),
        mock.patch.object(CpuPlatform, "get_static_graph_wrapper_cls", return_value=wrapper),
        mock.patch("torch.accelerator.empty_cache"),
    ]


@pytest.fixture
def start(folders, tmp_path, monkeypatch):
    """The stand-in sees ops, and not the CPU's native calls."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    config = compilation_config(sp_min_tokens=3, lowering="reference")
    config["splitting_ops"] = ["specfx_tests::attend", "specfx_tests::attend_anew"]

    def run(after, replays, *contexts, **more):
        parts = {"kind": Layers, "after": after}
        parts["calls"] = partial(replay_each_size, replays=replays, **more)
        return compile_on_two(folders["dense"], config, [*stand_ins(), *contexts], parts)

    return run


def test_piecewise_graphs_are_the_default_on_a_gpu_and_mode_2_gives_them_up(folders):
    with AS_ON_A_GPU[0], AS_ON_A_GPU[1]:
        default, whole = (
            config_of(folders["dense"], compilation_config() | own).compilation_config
            for own in ({}, {"mode": 2})
        )
    assert default.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    assert default.is_attention_compiled_piecewise()  # as vLLM's dispatcher asserts
    assert (whole.mode, whole.cudagraph_mode) == (2, CUDAGraphMode.FULL_DECODE_ONLY)


@pytest.mark.parametrize("after", [into_fresh_memory, into_a_used_tensor])
def test_the_pieces_between_attention_calls_are_replayed_and_shards_cross_them(start, after):
    (report,), _ = start(after, 2)
    assert report.calls == {"plain": 3, "sequence_parallel": 4}
    start(after, 2, mock.patch.object(compiling, "compile_graph", side_effect=AssertionError))


def test_the_stand_in_shows_a_piece_that_reads_a_stale_address(start):
    unpinned = mock.patch("specfx.vllm.pieces._pin_results", side_effect=lambda call: call.users)
    with pytest.raises(pytest.fail.Exception, match="not close"):
        start(into_a_used_tensor, 2, unpinned)


def test_an_op_whose_result_moves_is_not_cut_around(start):
    _, (warning,) = start(attend_anew, 0)
    assert "piecewise CUDA graphs: specfx_tests::attend_anew gives a tensor whose" in warning


def test_breakable_graphs_that_the_user_chose_break_inside_the_compiled_graph(start, monkeypatch):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    (report,), _ = start(into_a_used_tensor, 3, is_breakable=True)
    assert report.calls == {"plain": 1, "sequence_parallel": 2}  # a replay runs no Python


def test_a_break_that_tracing_would_lose_is_refused(start, monkeypatch):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    with pytest.raises(pytest.fail.Exception, match="breaks its CUDA graphs in Python"):
        start(with_a_break_in_python, 3, is_breakable=True)


class IntoABuffer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.chosen = torch.zeros(64, WIDTH)

    def forward(self, x):
        attend_into(x, self.chosen[: len(x)])
        return x


def test_an_op_that_fills_a_buffer_of_the_model_is_refused(start):
    with pytest.raises(pytest.fail.Exception, match="attend writes to a buffer of the model"):
        start(IntoABuffer(), 0)


def test_batch_invariance_is_refused_on_a_gpu(folders, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    on_a_gpu = mock.patch.object(CpuPlatform, "is_cpu", return_value=False)
    with on_a_gpu, pytest.raises(ValueError, match="unset VLLM_BATCH_INVARIANT"):
        config_of(folders["dense"], compilation_config())
