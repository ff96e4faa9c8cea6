"""Each lowering as the tests of kernels see it, with the CPU's once for each instruction set."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from specfx.ir import ops
from specfx.lowering.base import Lowering
from specfx.lowering.cpu import CpuLowering, build
from specfx.lowering.npu import NpuLowering
from specfx.lowering.triton import TritonLowering
from tests.support import ROOT, operands
from tests.support.devices import TRITON_DEVICE
from tests.support.npu_wheel import NPU_DEVICE, vendor_ops

_HAS = torch.cpu.get_capabilities()
INSTRUCTION_SETS = {
    "portable": ([], True),
    "avx2": (build._AVX2, _HAS.get("avx2")),
    "avx512": (build._AVX512, _HAS.get("avx512_vl")),
    "avx512_bf16": ([*build._AVX512, "-mavx512bf16"], _HAS.get("avx512_bf16")),
}
# For packed weights. Those above use the processor's own dot products, if it has any.
DOT_PRODUCTS = {
    "emulated_vnni": (
        [*build._AVX2, "-include", str(ROOT / "tests/support/vnni.h")],
        _HAS.get("avx2"),
    )
}


@dataclass
class Target:
    lowering: Lowering
    device: str
    rows: st.SearchStrategy = operands.leading  # the sizes before the features
    projected_rows: st.SearchStrategy = operands.leading
    least_size: int = 0
    limits: dict = field(default_factory=dict)  # of hypothesis
    has_run: set = field(default_factory=set)

    def kernel(self, op, *arguments):
        call = partial(operands.lowered, self.lowering.lower, op)
        if self is NPU and op in (ops.filter_logits, ops.sample):
            call = partial(self.lowering.run, op)  # in a graph, its top-k must be a constant
        self.has_run.add(op)
        return operands.on_device(self.device, call, *arguments)

    def declines(self, op, *arguments):
        return self.lowering.refusal(op, arguments, arguments[0].device)


few_rows = st.lists(st.integers(0, 3), max_size=3) | st.tuples(st.integers(1, 32)).map(list)
_FEW = {"max_examples": 20, "phases": [Phase.generate]}  # shrinking would take minutes

CPU = Target(CpuLowering(), "cpu")
TRITON = Target(TritonLowering(), TRITON_DEVICE, projected_rows=few_rows, limits=_FEW)
NPU = Target(NpuLowering("A3"), NPU_DEVICE, *[operands.leading.filter(all)] * 2, least_size=1)
TARGETS = {**dict.fromkeys(INSTRUCTION_SETS, CPU), "triton": TRITON, "npu": NPU}


@contextmanager
def ready(name):
    """The target of this name, with its instruction set or its vendor's ops in place."""
    flags, is_available = (INSTRUCTION_SETS | DOT_PRODUCTS).get(
        name, (build._instruction_set_flags(), True)
    )
    if not is_available:
        pytest.skip(f"this processor lacks {name}")
    chosen = mock.patch.object(build, "_instruction_set_flags", return_value=flags)
    with vendor_ops() if name == "npu" else chosen:
        yield TARGETS.get(name, CPU)


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


slow_in_triton = pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "triton")) for name in TARGETS],
    indirect=True,
)
COVERED = defaultdict(set)  # the ops that each module's tests name to `with_draws`


def with_draws(*covered, **examples):
    """Run `body(target, draw)`, which must reach the kernels of the `covered` ops.

    It gets as many examples as the target has time for, or as `examples` gives that lowering.
    """

    def decorate(body):
        def test(target):
            count = examples.get(target.lowering.name)

            @settings(**target.limits | ({"max_examples": count} if count else {}))
            @given(st.data(), operands.seeds)
            def run(data, seed):
                torch.manual_seed(seed)
                body(target, data.draw)

            target.has_run.clear()
            run()
            assert target.has_run >= set(covered)

        COVERED[body.__module__].update(covered)
        return test

    return decorate
