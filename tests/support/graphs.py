"""A stand-in for a device's graphs: it records the ops of a capture, and runs them again.

As on a device, a replay runs no Python of the caller's, reads each tensor where it lay, and writes
each result where it went. A capture runs its ops to learn their sizes, and can undo their writes.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from specfx.backend.replay import Recordings, obstacles
from specfx.ir.devices import GRAPH_NAMES

aten = torch.ops.aten


class Recorder(TorchDispatchMode):
    """Other libraries' ops are Python around kernels, so it looks inside those."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or Dynamo would leave a captured step to eager mode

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
        if self.graph is not None:
            written = (
                x for formal, x in zip(op._schema.arguments, args, strict=False) if formal.is_write
            )
            self.graph.before += ((x, x.clone()) for x in tree_leaves([*written]) if x is not None)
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
        self.calls, self.before = [], []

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


class CpuGraph(Graph):
    """For specfx's own recordings, which need nothing of a capture's results."""

    def capture_begin(self, *_, **__):
        Graph.recorder = Recorder().__enter__()
        super().capture_begin()

    def capture_end(self):
        Graph.recorder.__exit__(None, None, None)
        Graph.recorder = None
        for tensor, contents in reversed(self.before):
            tensor.copy_(contents)


def _record_on_values(recordings, key, call, moving, device, record=Recordings.record):
    """A device would not read a capture's inputs, which are so left empty."""

    def on_values(*own):
        graph, Graph.recorder.graph = Graph.recorder.graph, None
        for empty, given in zip(own, moving, strict=True):
            empty.copy_(given)
        Graph.recorder.graph = graph
        return call(*own)

    return record(recordings, key, on_values, moving, device)


@contextmanager
def graphs_on_the_cpu():
    """A CPU counts as a device with graphs. Use the reference lowering, whose ops it can see."""
    runtime = {
        "CPUGraph": CpuGraph,
        "graph_pool_handle": object,
        "empty_cache": lambda: None,
        "device": lambda _: nullcontext(),
        "stream": lambda _: nullcontext(),
        "is_current_stream_capturing": lambda: Graph.recorder is not None,
    }
    with (
        mock.patch.dict(GRAPH_NAMES, cpu="CPU graphs"),
        mock.patch.multiple(torch.cpu, create=True, **runtime),
        mock.patch.object(obstacles, "_WAITING_REFERENCES", []),
        mock.patch.object(Recordings, "record", _record_on_values),
        mock.patch.object(Graph, "replays", 0),
    ):
        yield Graph
