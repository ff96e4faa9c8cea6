"""The hooks and rules, on graphs of vLLM's layers."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from specfx.backend.dump.folders import read
from specfx.vllm import compilation_config
from specfx.vllm.settings import SP_MIN_TOKENS
from tests.vllm.layers import OWN_PIPELINE, SUMS_AS_OPS, Rotations, compile_on_two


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


def test_the_passes_decline_a_graph_that_is_cut_into_pieces(folders):
    config = compilation_config(passes_only=True, sequence_parallel=True)
    config |= {"use_inductor_graph_partition": False, "splitting_ops": ["vllm::all_reduce"]}
    contexts = *OWN_PIPELINE, SUMS_AS_OPS
    reports, warned = compile_on_two(folders["dense"], config, contexts, optimization_level=0)
    assert all(report.sp_min_tokens is None for report in reports)
    assert '"splitting_ops": []' in warned[0]
