"""Each lowering as the tests of kernels see it, with the CPU's once for each instruction set."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st

from specfx.lowering.base import Lowering
from specfx.lowering.cpu import CpuLowering, build
from specfx.lowering.npu import NpuLowering
from specfx.lowering.triton import TritonLowering
from tests.support import operands
from tests.support.devices import TRITON_DEVICE
from tests.support.npu_wheel import NPU_DEVICE, vendor_ops

_HAS = torch.cpu.get_capabilities()
INSTRUCTION_SETS = {
    "portable": ([], True),
    "avx2": (build._AVX2, _HAS.get("avx2")),
    "avx512": (build._AVX512, _HAS.get("avx512_vl")),
    "avx512_bf16": ([*build._AVX512, "-mavx512bf16"], _HAS.get("avx512_bf16")),
}


@dataclass
class Target:
    lowering: Lowering
    device: str
    rows: st.SearchStrategy = operands.leading  # the sizes before the features
    projected_rows: st.SearchStrategy = operands.leading
    least_size: int = 0
    limits: dict = field(default_factory=dict)  # of hypothesis

    def kernel(self, op, *arguments):
        call = partial(operands.lowered, self.lowering.lower, op)
        return operands.on_device(self.device, call, *arguments)


few_rows = st.lists(st.integers(0, 3), max_size=3) | st.tuples(st.integers(1, 32)).map(list)
_FEW = {"max_examples": 20, "phases": [Phase.generate]}  # shrinking would take minutes
few = settings(settings.get_profile("seeded"), **_FEW)

CPU = Target(CpuLowering(), "cpu")
TRITON = Target(TritonLowering(), TRITON_DEVICE, projected_rows=few_rows, limits=_FEW)
NPU = Target(NpuLowering("A3"), NPU_DEVICE, *[operands.leading.filter(all)] * 2, least_size=1)
TARGETS = {**dict.fromkeys(INSTRUCTION_SETS, CPU), "triton": TRITON, "npu": NPU}


@contextmanager
def ready(name):
    """The target of this name, with its instruction set or its vendor's ops in place."""
    flags, is_available = INSTRUCTION_SETS.get(name, (build._instruction_set_flags(), True))
    if not is_available:
        pytest.skip(f"this processor lacks {name}")
    chosen = mock.patch.object(build, "_instruction_set_flags", return_value=flags)
    with vendor_ops() if name == "npu" else chosen:
        yield TARGETS[name]
