"""Sizes and bytes as formulas in T, the token count."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch.fx import Graph, Node

from specfx.ir.comm import collectives
from specfx.ir.comm.expert_exchange import TABLES, combine_tokens, dispatch_tokens
from specfx.ir.graph import inputs_of, operands_of, tensors_among, value_of
from specfx.ir.layouts import expression_of
from specfx.passes.sequence_parallel.sizes import symbol_sources, tokens_of_first_layer

T = sympy.Symbol("T", positive=True, integer=True)


class Formulas:
    """A size that is not the token count is named for the input that has it."""

    def __init__(self, graph: Graph, input_names: Sequence[str]) -> None:
        inputs = inputs_of(graph)
        tensors, names = tensors_among(inputs), dict(zip(inputs, input_names, strict=True))
        self._tokens = tokens_of_first_layer(graph)
        self._sizes = {
            symbol: sympy.Symbol(f"{names[tensors[index]]}.size({dim})", integer=True)
            for symbol, (index, dim) in symbol_sources(tensors).items()
            if symbol.is_Symbol
        }
        self._texts: dict[Any, str] = {}

    def text(self, number: Any) -> str:
        expression = number.node.expr if hasattr(number, "node") else sympy.sympify(number)
        if expression not in self._texts:
            is_dynamic = self._tokens is not None and not self._tokens.is_number
            named = expression.subs(self._tokens, T) if is_dynamic else expression
            named = named.replace(_is_floor_division, _as_rounding)
            self._texts[expression] = str(named.xreplace(self._sizes))
        return self._texts[expression]


def _is_floor_division(expression: Any) -> bool:
    return type(expression).__name__ == "FloorDiv"


def _as_rounding(division: Any) -> Any:
    top, bottom = division.args
    constant, rest = top.as_coeff_Add()
    return sympy.ceiling(rest / bottom) if constant == bottom - 1 else sympy.floor(top / bottom)


def _bytes(nodes: Any) -> Any:
    values = value_of(tensors_among(nodes))
    return sum(math.prod(map(expression_of, x.shape)) * x.dtype.itemsize for x in values)


def _padded_features(node: Node, ranks: int) -> Any:
    width = expression_of(value_of(node).shape[-1])
    return _bytes(node) / width * sympy.ceiling(width / ranks)


# What a rank sends to each other rank, if collectives go round a ring.
_TO_EACH: dict[Any, Callable[[Node, int], Any]] = {
    dispatch_tokens: lambda node, _: _bytes(operands_of(node, TABLES)),
    collectives.gather_features: _padded_features,
    combine_tokens: lambda node, _: _bytes(node),
    "all_reduce": lambda node, ranks: 2 * _bytes(node) / ranks,
    "reduce_scatter": lambda node, _: _bytes(node),
    "all_gather": lambda node, _: _bytes(node.args[0]),
}


def bytes_sent(node: Node) -> sympy.Expr:
    """For an all-to-all whose sizes depend on the routing, this is the most."""
    ranks = group.size if (group := collectives.group_of(node)) else 1
    rule = _TO_EACH.get(node.target) or _TO_EACH.get(collectives.kind_of(node))
    return (ranks - 1) * (rule(node, ranks) if rule else _bytes(node.args[0]) / ranks)
