"""`torch.ops.npu` without an NPU: the real wheel's schemas and meta functions, and stand-ins.

On a machine with an NPU, torch has imported torch_npu, and the tests run on its kernels.
"""

import functools
import inspect
import os
import runpy
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml
from torch.utils._pytree import tree_leaves, tree_map_only

from specfx.lowering.npu import vendor
from tests.support import ROOT
from tests.support.npu_stand_ins import STAND_INS

WHEEL = ROOT / ".torch-npu" / "torch_npu"
NPU_DEVICE = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"

needs_npu = pytest.mark.skipif(NPU_DEVICE == "cpu", reason="there is no NPU")
needs_no_npu = pytest.mark.skipif(NPU_DEVICE == "npu", reason="there is an NPU")


@functools.cache
def schemas():
    assert WHEEL.exists(), "run `make .torch-npu/.installed`"
    with (WHEEL / "csrc/aten/npu_native_functions_by_codegen.yaml").open() as file:
        entries = yaml.load(file, yaml.CSafeLoader)["custom"]
    return {entry["func"].partition("(")[0]: entry["func"] for entry in entries}


@functools.cache
def meta_functions():
    """Collected and not registered, since the file would also replace some of ATen's."""
    found = {}
    package = mock.MagicMock()
    package.npu._backends.get_soc_version.return_value = 260
    package.utils._error_code.ops_error.return_value = ""
    names = ("", ".utils._error_code", ".npu.utils", ".npu._backends")
    modules = {f"torch_npu{n}": functools.reduce(getattr, n.split(".")[1:], package) for n in names}
    with (
        mock.patch.dict(sys.modules, modules),
        mock.patch.dict(os.environ, TORCH_NPU_USE_COMPATIBLE_IMPL="1"),
        mock.patch("torch.library.Library"),
        mock.patch("torch.library.impl", lambda _, name: functools.partial(found.setdefault, name)),
        mock.patch("torch.fx.node.has_side_effect"),
        mock.patch.object(torch.ops, "npu", mock.MagicMock()),
    ):
        runpy.run_path(WHEEL / "op_plugin/meta/_meta_registrations.py")
    return found


def by_meta(name, *args, **kwargs):
    # The dispatcher leaves out trailing defaults, which some of these functions require.
    formals = inspect.signature(meta_functions()[name]).parameters.values()
    missing = sum(formal.default is formal.empty for formal in formals) - len(args)
    return meta_functions()[name](*args, *[None] * missing, **kwargs)


def by_stand_in(name, *args, **kwargs):
    """Its results must have the shapes and dtypes that the vendor's meta function gives."""
    result = STAND_INS[name](*args, **kwargs)
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    expected = tree_leaves(by_meta(name, *args, **kwargs))
    assert [(x.shape, x.dtype) for x in tree_leaves(result)] == [
        (x.shape, x.dtype) for x in expected
    ], name
    return result


@contextmanager
def vendor_ops():
    if NPU_DEVICE == "npu":
        yield
        return
    with (
        torch.library._scoped_library("npu", "FRAGMENT") as library,
        # The stand-ins take a gloo group's name for a communicator's.
        mock.patch.object(vendor, "_hccl", lambda own: mock.Mock(get_hccl_comm_name=lambda _: own)),
    ):
        for name in STAND_INS:
            library.define(schemas()[name])
            library.impl(name, functools.partial(by_meta, name), "Meta")
            library.impl(name, functools.partial(by_stand_in, name), "CPU")
        yield


@functools.cache
def npu_group():
    """The test's ranks, over HCCL if there are NPUs."""
    if NPU_DEVICE == "cpu":
        return dist.group.WORLD
    torch.npu.set_device(dist.get_rank())
    return dist.new_group(backend="hccl")
