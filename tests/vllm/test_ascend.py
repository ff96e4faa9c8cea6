"""vllm-ascend's released config code, compiler and pass manager, on a CPU."""

import re
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock

import pytest
import torch
from vllm.compilation import backends
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms.cpu import CpuPlatform

import specfx
from specfx.vllm import compilation_config, private, rules
from tests.support import ROOT
from tests.support.npu_wheel import vendor_ops
from tests.vllm.layers import SUMS_AS_OPS, compile_on_two, config_of

SOURCE = ROOT / ".vllm-ascend" / "vllm_ascend"
ITS_OWN = (
    *("apply_config_platform_defaults", "check_and_update_config", "support_static_graph_mode"),
    *("pass_key", "get_compile_backend", "get_pass_manager_cls"),
)
CUT = {"splitting_ops": ["vllm::all_reduce"]}  # as a whole model is cut at attention


def in_source(file, pattern):
    return re.findall(pattern, (SOURCE / file).read_text())


@contextmanager
def ascend(has_own_sp=False):
    """For a rank's process: vllm-ascend's platform, on a CPU. All that needs CANN is left out."""
    package = ModuleType("vllm_ascend")
    package.__path__ = [str(SOURCE)]
    parts = {
        "": package,
        ".quantization.utils": mock.Mock(),
        ".quantization.methods.kv_cache.turboquant.config": mock.Mock(),
        ".patch.worker.patch_qwen3_5": mock.Mock(enable_dense_sp=lambda _: has_own_sp),
    }
    sys.modules.update({f"vllm_ascend{name}": part for name, part in parts.items()})
    sys.modules["torch_npu"] = mock.Mock(__version__="none", __spec__=ModuleSpec("torch_npu", None))
    from vllm_ascend.compilation.graph_fusion_pass_manager import GraphFusionPassManager
    from vllm_ascend.platform import NPUPlatform

    theirs = type("OnCpu", (NPUPlatform,), {"device_type": "cpu"})()
    with (
        mock.patch.object(private, "is_ascend", return_value=True),
        mock.patch.multiple(CpuPlatform, **{name: getattr(theirs, name) for name in ITS_OWN}),
        mock.patch.object(GraphFusionPassManager, "configure"),  # adds its own fusions
        mock.patch.object(backends, "wrap_with_cudagraph_if_needed", lambda piece, *_: piece),
        SUMS_AS_OPS,
        vendor_ops(),
    ):
        yield


class AscendNorm(RMSNorm):
    def forward(self, x, residual):
        normed, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, self.weight, 1e-6)
        return normed, total


@torch.library.custom_op("vllm::maybe_pad_and_reduce", mutates_args=())
def maybe_pad_and_reduce(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


maybe_pad_and_reduce.register_fake(torch.empty_like)


def compile_for_ascend(folders, config, has_own_sp=False, after=None, **settings):
    parts = {"norm": AscendNorm, "after": after}
    return compile_on_two(folders["dense"], config, [ascend(has_own_sp)], parts, **settings)


def test_the_documented_configs_run_sequence_parallel_over_its_norms_at_every_start(folders):
    for passes_only in (False, True):  # they come to one key of vLLM's cache
        config = compilation_config(passes_only=passes_only, sequence_parallel=True) | CUT
        (report,), warned = compile_for_ascend(folders, config, after=maybe_pad_and_reduce)
        assert (report.collectives, warned) == ({"reduce_scatter": 2, "all_gather": 2}, [])
        assert "vllm::maybe_pad_and_reduce stays" in report.declined[0].reason


def test_its_own_sequence_parallelism_goes_first(folders):
    config = compilation_config(sequence_parallel=True)
    (report,), (warning,) = compile_for_ascend(folders, config, has_own_sp=True)
    assert report.sp_min_tokens is None
    assert "the engine's own is on" in warning


@pytest.mark.parametrize("mode", ["PIECEWISE", "NONE"])
def test_a_mode_that_the_user_chose_stays_and_the_advice_is_the_one_that_works(folders, mode):
    config = compilation_config(sequence_parallel=True) | CUT | {"cudagraph_mode": mode}
    reports, warned = compile_for_ascend(folders, config)
    assert all(report.sp_min_tokens is None for report in reports)
    assert 'set "cudagraph_mode": "FULL_DECODE_ONLY"' in warned[0]


def test_its_other_compiler_runs_no_passes(folders):
    assert in_source("ascend_config.py", "enable_npugraph_ex: bool = True")
    on_ascend = mock.patch.object(private, "is_ascend", return_value=True)
    chosen = {"ascend_compilation_config": {"enable_npugraph_ex": True}}
    settings = {"tensor_parallel_size": 2, "additional_config": chosen}
    with on_ascend, pytest.warns(specfx.SpecfxWarning, match='"enable_npugraph_ex": false'):
        config_of(folders["dense"], compilation_config(), **settings)


def test_the_tables_name_the_ops_that_it_has():
    defined = in_source("ops/register_custom_ops.py", r'op_name="(maybe_\w+)"')
    assert {f"vllm::{name}" for name in defined} == set(rules.CONDITIONAL_COLLECTIVES)
    called = in_source("ops/layernorm.py", r"\.(npu_\w*rms_norm\w*)\(")
    assert set(called) <= {name.partition("::")[2] for name in rules.BY_ROWS}
