"""Write a function of tensors into a graph, in place of a node.

It is traced on proxies and not on fake tensors. So it needs no torch_npu and adds no guard, and a
`reshape` or `contiguous` decides at each call whether it must copy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer, TracerBase
from torch.utils._pytree import tree_leaves

from specfx.ir.editing import replace_results
from specfx.ir.graph import static_int, value_of


class Operand(Proxy):
    """A tensor from before the lowering, which knows its dtype and its fixed sizes."""

    @property
    def ndim(self) -> int:
        return int(value_of(self.node).ndim)

    @property
    def dtype(self) -> Any:
        return value_of(self.node).dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = map(static_int, value_of(self.node).shape)
        return tuple(self.size(dim) if size is None else size for dim, size in enumerate(sizes))


def tracer_of(arguments: Any) -> TracerBase | None:
    return next((x.tracer for x in tree_leaves(arguments) if isinstance(x, Proxy)), None)


def when_run(function: Callable[..., Any], *arguments: Any) -> Any:
    """A call that stays one node, since it looks at each step's sizes or at its process."""
    if tracer := tracer_of(arguments):
        return tracer.create_proxy("call_function", function, arguments, {})
    return function(*arguments)


class Writer:
    def __init__(self, graph: Graph) -> None:
        self._tracer = GraphAppendingTracer(graph)
        self._shared: dict[Any, Proxy] = {}

    def operands(self, arguments: Any) -> Any:
        def wrapped(node: Node) -> Any:
            is_tensor = isinstance(value_of(node), torch.Tensor)
            return (Operand if is_tensor else Proxy)(node, self._tracer)

        return map_arg(arguments, wrapped)

    def shared(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """As `when_run`, but once in a step for all who ask, who must ask in the graph's order."""
        key = function, _nodes(arguments)
        if key not in self._shared:
            self._shared[key] = self._tracer.create_proxy("call_function", function, arguments, {})
        return self._shared[key]

    @contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """What is written meanwhile is credited to the node's source line."""
        previous = node.prev
        with node.graph.inserting_before(node):
            yield
        while (previous := previous.next) is not node:
            previous.meta["stack_trace"] = node.meta.get("stack_trace")

    def replace(self, node: Node, result: Any) -> None:
        replace_results(node, _nodes(result), lambda new, old: setattr(new, "meta", dict(old.meta)))


def _nodes(nested: Any) -> Any:
    return map_aggregate(nested, lambda x: x.node if isinstance(x, Proxy) else x)
