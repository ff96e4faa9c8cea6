"""Pickle lowered graphs, without the fake tensors and stack traces that only compiling needs."""

import io
import pickle
from dataclasses import dataclass
from functools import reduce
from types import MethodType
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from specfx.backend import dynamo


@dataclass(frozen=True)
class _Place:
    """Stands for a node among another's arguments. pickle would follow nodes too deep."""

    index: int


def dumps(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Graph):
            places = {node: _Place(index) for index, node in enumerate(value.nodes)}
            return _graph, ([_fields(node, places) for node in places],)
        if isinstance(value, GraphModule):
            names = (node.target for node in value.graph.find_nodes(op="get_attr"))
            return GraphModule, ({name: getattr(value, name) for name in names}, value.graph)
        if isinstance(value, MethodType) and isinstance(value.__self__, GraphModule):
            return dynamo.forward_of, (value.__self__,)
        if dynamo.is_an_op(value):
            return _op, (str(value),)
        if dynamo.is_a_higher_order_op(value):
            return _op, (f"higher_order.{value.__name__}",)
        return NotImplemented


def _fields(node: Node, places: dict[Node, Any]) -> tuple[Any, ...]:
    marks = {key: mark for key, mark in node.meta.items() if key.startswith("specfx_")}
    arguments = map_arg((node.args, node.kwargs), places.__getitem__)
    return node.op, node.target, node.name, arguments, marks


def _graph(rows: list[tuple[Any, ...]]) -> Graph:
    graph, nodes = Graph(), list[Node]()
    for op, target, name, arguments, marks in rows:
        args, kwargs = map_aggregate(
            arguments, lambda each: nodes[each.index] if isinstance(each, _Place) else each
        )
        nodes.append(graph.create_node(op, target, args, kwargs, name))
        nodes[-1].meta = marks
    return graph


def _op(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)
