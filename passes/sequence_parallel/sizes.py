"""Turn symbolic sizes into graph nodes, without touching the values that have them."""

import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten, inputs_of, static_int, value_of
from specfx.ir.layouts import expression_of
from specfx.ir.shapes import first_result

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}
_ROW_FOR_EACH_TOKEN = (
    *(aten.embedding.default, aten.native_layer_norm.default),
    *(op for op, each in ops.DEFINITIONS.items() if each.rows and each.counts_tokens),
)


def _factors(expression: sympy.Expr) -> tuple[Any, tuple[sympy.Expr, ...]]:
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return operator.mul, (expression.base,) * int(expression.exp)
    return _OPERATORS.get(type(expression).__name__), expression.args


def can_build(size: Any) -> bool:
    """Whether a size follows from the sizes of the graph's inputs, and not from data."""

    def is_plain(expression: sympy.Expr) -> bool:
        if expression.is_Symbol:
            return bool(expression.name.startswith("s"))  # those from data start with "u"
        op, parts = _factors(expression)
        return bool(expression.is_Integer or (op and all(map(is_plain, parts))))

    return is_plain(expression_of(size))


def tokens_of_first_layer(graph: Graph) -> sympy.Expr | None:
    first: Node | None = next((n for n in graph.nodes if n.target in _ROW_FOR_EACH_TOKEN), None)
    rows = math.prod(first_result(first).shape[:-1]) if first else None
    return expression_of(rows) if rows is not None and can_build(rows) else None


def symbol_sources(inputs: list[Node]) -> dict[sympy.Expr, tuple[int, int | None]]:
    """For each symbol, the input that has it: its index, and a dimension unless it is a number."""
    sources: dict[sympy.Expr, tuple[int, int | None]] = {}
    for index, value in enumerate(value_of(inputs)):
        if isinstance(value, torch.SymInt):
            sources[expression_of(value)] = index, None
        for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            sources.setdefault(expression_of(size), (index, dim))
    return sources


class Sizes:
    """Each size is computed once, at the top of the graph."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = inputs_of(graph)
        self._sources = symbol_sources(self._inputs)
        self._node = cache(self._build)

    def __call__(self, size: Any) -> Node | int:
        return self._node(expression_of(size)) if (known := static_int(size)) is None else known

    def _build(self, expression: sympy.Expr) -> Node | int:
        if expression.is_Integer:
            return int(expression)
        if expression in self._sources:
            index, dim = self._sources[expression]
            source = self._inputs[index]
            return source if dim is None else self._insert(aten.sym_size.int, source, dim)
        op, parts = _factors(expression)
        return reduce(lambda a, b: self._insert(op, a, b), map(self._node, parts))

    def _insert(self, op: Any, *operands: Node | int) -> Node:
        last = max(each for each in (self._inputs[-1], *operands) if isinstance(each, Node))
        return insert(last.next, op, *operands, like=last)
