"""A stand-in for a device's graphs: it records the ops of a capture, and runs them again.

As on a device, a replay runs no Python of the caller's, reads each tensor where it lay, and writes
each result where it went. Unlike there, a capture also runs its ops, so it leaves the same values.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Recorder(TorchDispatchMode):
    """Other libraries' ops are Python around kernels, so it looks inside those."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.graph = None  # that is being captured

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.higher_order.auto_functionalized_v2:
            with self:
                return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](
                    *args, **kwargs
                )
        if op.namespace in ("vllm", "specfx_tests"):
            with self:
                return op.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs
                )
        result = op(*args, **kwargs)
        if self.graph is not None:
            assert op is not aten._local_scalar_dense.default, "a capture waited for the device"
            if not (op.is_view or "empty" in op.__name__):
                self.graph.calls.append((op, args, kwargs, result))
        return result


class Graph:
    recorder = None
    replays = 0

    def __init__(self):
        self.calls = []

    def capture_begin(self, *_, **__):
        self.recorder.graph = self

    def capture_end(self):
        self.recorder.graph = None

    def replay(self):
        Graph.replays += 1
        for op, args, kwargs, result in self.calls:
            for own, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                # A stream would put a collective in order with the rest.
                if isinstance(own, torch.ScriptObject):
                    new.wait()
                elif isinstance(own, torch.Tensor) and own is not new:
                    own.copy_(torch.ops._c10d_functional.wait_tensor(new))


@contextmanager
def capturing(graph, *_, **__):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


@contextmanager
def simulated_graphs():
    """Meanwhile `torch.cuda`'s graphs capture a CPU's ops. Dynamo must not compile then."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capturing))
        stack.enter_context(mock.patch.multiple(Graph, recorder=Recorder(), replays=0))
        with Graph.recorder:
            yield Graph
