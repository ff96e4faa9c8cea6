"""The hooks and rules, on graphs of vLLM's layers."""

import os
import shutil
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

import specfx
from specfx.backend import compiler, stored
from specfx.backend.dump.folders import read
from specfx.vllm import compilation_config, compiling, inductor_pass
from specfx.vllm.settings import SP_MIN_TOKENS
from tests.vllm.layers import (
    OWN_PIPELINE,
    SUMS_AS_OPS,
    WIDTH,
    Fp8,
    Halves,
    Rotations,
    compile_on_two,
    gpus_quantiser,
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """These models are made from arguments that no config, and so no key of vLLM's, shows."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm")))


@pytest.mark.parametrize("norm", [RMSNorm, GemmaRMSNorm])
def test_the_backend_keeps_weights_that_a_cpu_build_would_repack(folders, norm):
    repacks = mock.patch.object(utils, "check_cpu_sgl_kernel", side_effect=AssertionError)
    config = compilation_config(sequence_parallel=True)
    contexts = (repacks, SUMS_AS_OPS) if norm is RMSNorm else (repacks,)
    (report,), _ = compile_on_two(folders["dense"], config, contexts, {"norm": norm})
    assert report.kernels == {"gated_mlp": 2, "linear": 2, "add_rms_norm": 2}
    assert (report.collectives, report.declined) == ({"reduce_scatter": 2, "all_gather": 2}, ())
    assert report.calls == {"plain": 0, "sequence_parallel": 6}


@pytest.mark.parametrize("op", ["rope", "interleaved_rope"])
def test_rope_is_recognised_and_its_angles_are_looked_up_once(folders, op):
    parts = {"kind": Rotations, "is_neox": op == "rope"}
    (report,), _ = compile_on_two(folders["dense"], compilation_config(), parts=parts)
    assert report.kernels == {op: 6}
    assert report.aten_ops["index_select"] == 1
    assert "rotary_embedding" not in report.code["plain"]


def test_activations_are_rounded_to_fp8_by_vllms_one_kernel(folders):
    arguments = folders["dense"], compilation_config(), [gpus_quantiser()], {"kind": Fp8}
    (report,), _ = compile_on_two(*arguments, quantization="fp8", dtype="bfloat16")
    assert report.code["plain"].count("torch.ops._C.dynamic_per_token_scaled_fp8_quant") == 1
    assert "auto_functionalized" not in report.code["plain"]
    assert (report.kernels, "amax" in report.aten_ops) == ({"rms_norm": 1}, False)


def test_a_second_start_traces_nothing_unless_its_graph_would_differ(folders, tmp_path):
    def start(*contexts, **parts):
        config = compilation_config(sp_min_tokens=3)
        return compile_on_two(folders["dense"], config, contexts, parts)[0]

    refuses = mock.patch.object(compiling, "compile_graph", side_effect=ValueError("it traced"))
    (first,), (second,) = start(), start(refuses)
    assert second.calls == {"plain": 2, "sequence_parallel": 4}
    assert (second.kernels, second.collectives) == (first.kernels, first.collectives)
    assert second.declined == ()

    other_release = mock.patch.object(stored, "own_source", return_value="another")
    dumping = mock.patch.dict("os.environ", SPECFX_DUMP_DIR=str(tmp_path))
    for contexts, parts in (([other_release], {}), ([dumping], {}), ([], {"norm": GemmaRMSNorm})):
        with pytest.raises(pytest.fail.Exception, match="it traced"):
            start(refuses, *contexts, **parts)


def test_a_rank_with_a_stored_graph_follows_one_that_fails_to_eager_mode(folders):
    config, source = compilation_config(sp_min_tokens=3, on_error="eager"), stored.own_source()
    compile_on_two(folders["dense"], config)
    second_misses = mock.patch.object(
        stored, "own_source", side_effect=lambda: source + "!" * dist.get_rank()
    )
    fails = mock.patch.object(compiler, "run_passes", side_effect=ValueError("planted"))
    reports, (warning,) = compile_on_two(folders["dense"], config, [second_misses, fails])
    assert (reports[-1].lowering, "planted" in warning) == ("eager", True)


def test_a_graph_that_gives_a_view_of_its_input_is_not_stored_and_says_so(folders):
    for _ in range(2):
        (report,), _ = compile_on_two(folders["dense"], compilation_config(), (), {"kind": Halves})
        (declined,) = report.declined
        assert (declined.what, "views of others" in declined.reason) == ("storing the graph", True)


def test_a_mixture_has_the_dense_threshold(folders):
    (report,), _ = compile_on_two(folders["dense"], compilation_config(moe=True))
    assert (report.is_moe, report.sp_min_tokens) == (True, SP_MIN_TOKENS)
    assert report.calls == {"plain": 6, "sequence_parallel": 0}


class OwnNorm(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))

    def forward(self, x, residual):
        return torch.nn.functional.rms_norm(x + residual, self.weight.shape, self.weight), x


def test_a_layer_outside_vllms_plan_is_not_taken_to_be_replicated(folders):
    config = compilation_config(sequence_parallel=True)
    _, (warning,) = compile_on_two(folders["dense"], config, parts={"norm": OwnNorm})
    assert "pass replicated=['norm.weight']" in warning


def test_the_passes_alone_run_under_plain_inductor(folders, tmp_path):
    config = compilation_config(passes_only=True, sequence_parallel=True, dump_dir=str(tmp_path))
    (report,), warned = compile_on_two(folders["dense"], config)
    assert (report.lowering, report.collectives["reduce_scatter"], warned) == ("vllm", 2, [])
    assert [graph.stages[-1].name for graph in read(tmp_path).graphs] == ["sequence_parallel"] * 2


@torch.library.custom_op("specfx_tests::note_context", mutates_args=())
def note_context(x: torch.Tensor) -> torch.Tensor:
    if context := specfx.forward_context():  # which the eager model that checks the values lacks
        assert (context.num_tokens, context.sequence_parallel) == (len(x), len(x) >= 3)
        warnings.warn(f"{context.role} in context", specfx.SpecfxWarning, stacklevel=1)
    return x.clone()


note_context.register_fake(torch.empty_like)


def test_the_passes_give_the_context_and_their_reports_at_each_start(folders):
    config = compilation_config(passes_only=True, sp_min_tokens=3) | {"splitting_ops": []}
    contexts, parts = (*OWN_PIPELINE, SUMS_AS_OPS), {"after": note_context}
    start = partial(compile_on_two, folders["dense"], config, parts=parts, optimization_level=0)
    no_pass = mock.patch.object(inductor_pass, "rewrite", side_effect=AssertionError)
    for reports, warned in (start(contexts), start([*contexts, no_pass])):
        assert warned == ["target in context"] * 6
        last_calls = {each.sp_min_tokens: each.forward_context.num_tokens for each in reports}
        assert last_calls == {None: 2, 3: WIDTH}

    shutil.rmtree(Path(os.environ["VLLM_CACHE_ROOT"], "torch_compile_cache", "specfx"))
    _, (warning,) = start([*contexts, no_pass])
    assert "the forward context: vLLM's cache has this graph, but not specfx's report" in warning


def test_the_passes_decline_a_graph_that_is_cut_into_pieces(folders):
    config = compilation_config(passes_only=True, sequence_parallel=True)
    config |= {"use_inductor_graph_partition": False, "splitting_ops": ["vllm::all_reduce"]}
    contexts = *OWN_PIPELINE, SUMS_AS_OPS
    reports, warned = compile_on_two(folders["dense"], config, contexts, optimization_level=0)
    assert all(report.sp_min_tokens is None for report in reports)
    assert '"splitting_ops": []' in warned[0]
