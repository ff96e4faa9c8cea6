"""vllm-ascend's released compiler and pass manager, on a CPU, with stand-ins for its kernels."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch
from layers import SUMS_AS_OPS, compile_on_two, config_of, keeping_mode_3
from npu_wheel import vendor_ops
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms.cpu import CpuPlatform

import specfx
from specfx.vllm import compilation_config, private, rules

SOURCE = Path(__file__).parents[2] / ".vllm-ascend" / "vllm_ascend"
WITH_ITS_PASSES = {"ascend_compilation_config": {"enable_npugraph_ex": False}}


def in_source(file, pattern):
    return re.findall(pattern, (SOURCE / file).read_text())


@contextmanager
def ascend(has_own_sp=False):
    """For a rank's process. All that needs CANN is left out."""
    package, (key,) = (
        ModuleType("vllm_ascend"),
        in_source("utils.py", r'COMPILATION_PASS_KEY = "(\w+)"'),
    )
    package.__path__ = [str(SOURCE)]
    utils = mock.Mock(COMPILATION_PASS_KEY=key, enable_sp=lambda _: has_own_sp)
    own_config = mock.Mock()
    own_config.get_ascend_config().ascend_compilation_config = mock.Mock(
        enable_npugraph_ex=False,
        fuse_norm_quant=False,
        fuse_qknorm_rope=False,
        fuse_muls_add=False,
        enable_static_kernel=False,
        enable_super_kernel=False,
    )
    hardware = mock.Mock()
    hardware.get_current_hardware_profile().supports.return_value = False
    parts = {".utils": utils, ".ascend_config": own_config, ".device.hardware_profile": hardware}
    compiler, manager = (
        in_source("platform.py", rf'"(vllm_ascend\.compilation\.[\w.]+{name})"')[0]
        for name in ("Compiler", "PassManager")
    )
    sys.modules.update(
        {f"vllm_ascend{name}": part for name, part in {"": package, **parts}.items()}
    )
    sys.modules["torch_npu"] = mock.Mock(__version__="none")
    with (
        mock.patch.object(private, "is_ascend", return_value=True),
        mock.patch.multiple(
            CpuPlatform,
            pass_key=key,
            get_compile_backend=lambda *_: compiler,
            get_pass_manager_cls=lambda *_: manager,
        ),
        keeping_mode_3(),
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


def compile_for_ascend(folders, has_own_sp=False, after=None):
    config = compilation_config(sequence_parallel=True) | {"splitting_ops": []}
    parts = {"norm": AscendNorm, "after": after}
    settings = {"optimization_level": 0, "additional_config": WITH_ITS_PASSES}
    return compile_on_two(folders["dense"], config, [ascend(has_own_sp)], parts, **settings)


def test_its_pass_manager_runs_the_passes_over_its_norms(folders):
    (report,), warned = compile_for_ascend(folders, after=maybe_pad_and_reduce)
    assert (report.collectives, warned) == ({"reduce_scatter": 2, "all_gather": 2}, [])
    assert "vllm::maybe_pad_and_reduce stays" in report.declined[0].reason


def test_its_own_sequence_parallelism_goes_first(folders):
    (report,), (warning,) = compile_for_ascend(folders, has_own_sp=True)
    assert report.sp_min_tokens is None
    assert "the engine's own is on" in warning


def test_its_default_compiler_runs_no_passes(folders):
    assert in_source("ascend_config.py", "enable_npugraph_ex: bool = True")
    on_ascend = mock.patch.object(private, "is_ascend", return_value=True)
    with on_ascend, pytest.warns(specfx.SpecfxWarning, match='"enable_npugraph_ex": false'):
        config_of(folders["dense"], compilation_config())


def test_the_tables_name_the_ops_that_it_has():
    defined = in_source("ops/register_custom_ops.py", r'op_name="(maybe_\w+)"')
    assert {f"vllm::{name}" for name in defined} == set(rules.CONDITIONAL_COLLECTIVES)
    called = in_source("ops/layernorm.py", r"\.(npu_\w*rms_norm\w*)\(")
    assert set(called) <= {name.partition("::")[2] for name in rules.BY_ROWS}
