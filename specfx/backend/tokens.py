"""Count a call's tokens from the sizes of a graph's inputs."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch.fx import Graph

from specfx.backend.scopes import tokens_in
from specfx.ir.graph import inputs_of
from specfx.ir.layouts import TokenSplit
from specfx.passes.sequence_parallel.sizes import symbol_sources, tokens_of_first_layer

_MAX_KNOWN = 4096


@dataclass(frozen=True)
class TokenCount:
    """Those of the largest region, or else the rows of the first layer or of the first input."""

    counts: Sequence[sympy.Expr]
    sources: dict[sympy.Expr, tuple[int, int | None]]  # as `symbol_sources` gives them
    weights: Set[int]
    _known: dict[tuple[int, ...], int] = field(default_factory=dict)  # since sympy is slow

    @staticmethod
    def of(graph: Graph, splits: Sequence[TokenSplit], weights: Set[int]) -> "TokenCount":
        counts = [split.count for split in splits]
        if not counts and (rows := tokens_of_first_layer(graph)) is not None:
            counts = [rows]
        symbols = set().union(*(count.free_symbols for count in counts))
        sources = symbol_sources(inputs_of(graph))
        if not splits and not sources.keys() >= symbols:
            return TokenCount([], {}, weights)
        return TokenCount(counts, {symbol: sources[symbol] for symbol in symbols}, weights)

    def __call__(self, inputs: Sequence[Any]) -> int:
        if not self.counts:
            return tokens_in([x for at, x in enumerate(inputs) if at not in self.weights], {})
        places = self.sources.values()
        sizes = tuple(inputs[at] if dim is None else inputs[at].shape[dim] for at, dim in places)
        if (tokens := self._known.get(sizes)) is None:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            values = dict(zip(self.sources, map(sympy.Integer, sizes), strict=True))
            tokens = self._known[sizes] = max(int(each.xreplace(values)) for each in self.counts)
        return tokens
