"""What Dynamo knew of a graph, and its ATen form no longer shows."""

import hashlib
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from specfx.backend import dynamo
from specfx.backend.dynamo.current import is_outermost_frame
from specfx.backend.origins import origins_of
from specfx.ir.origin import Origin

_ONLY_SHAPES = ("view", "reshape", "expand", "flatten", "contiguous", "zeros", "ones")


@dataclass(frozen=True)
class Capture:
    graph: Graph
    origins: Sequence[Origin] = ()
    starts_call: bool = True
    ends_call: bool = True

    @staticmethod
    def of(captured: GraphModule, inputs: Sequence[Any], needs_names: bool = False) -> "Capture":
        """Call this while the graph is being compiled."""
        if not (needs_names or dist.is_initialized()):  # as a graph with collectives does
            return Capture(captured.graph)
        ends_call = dynamo.graph_break(captured) is None
        origins = origins_of(captured, inputs)
        return Capture(captured.graph, origins, is_outermost_frame(), ends_call)

    def spelling(self, stack_traces: Set[str]) -> str:
        """A digest of the calls made from these places: their literals, and what feeds what."""
        labels: dict[Node, str] = {}
        calls: list[str] = []
        for node in self.graph.nodes:
            name = getattr(node.target, "__name__", str(node.target))
            sources = [labels[source] for source in node.all_input_nodes if source in labels]
            if not node.op.startswith("call") or not dynamo.computes_tensors(node):
                continue
            if any(word in name for word in _ONLY_SHAPES):
                if sources:
                    labels[node] = sources[0]
            elif node.meta.get("stack_trace") in stack_traces:
                labels[node] = _digest([name, _literals(node), sources])
                calls.append(labels[node])
        return _digest(calls)


def _literals(node: Node) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate((node.args, node.kwargs), leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, int | float)]


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
