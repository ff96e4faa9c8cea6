"""How a value is spread over the ranks of one process group."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv

from specfx.ir.graph import size_as_traced


def expression_of(size: Any) -> sympy.Expr:
    if not isinstance(size, torch.SymInt):
        return sympy.Integer(size)
    # A model's own guard can pin a size to 1 and still leave it a symbol.
    is_one = size_as_traced(size) == 1 and statically_known_true(size == 1)
    return sympy.Integer(1) if is_one else size.node.expr


@dataclass(frozen=True)
class TokenSplit:
    """`count` tokens dealt out to `ranks` ranks. `example` is the count that was traced."""

    count: sympy.Expr
    ranks: int
    example: int | None = field(default=None, compare=False)

    @staticmethod
    def of(count: Any, ranks: int) -> TokenSplit:
        return TokenSplit(expression_of(count), ranks, size_as_traced(count))

    @property
    def rows(self) -> sympy.Expr:
        """On each rank."""
        return FloorDiv(self.count + self.ranks - 1, self.ranks)

    @property
    def padding(self) -> sympy.Expr:
        """On all ranks together."""
        return self.rows * self.ranks - self.count


class Kind(Enum):
    REPLICATED = "equal on every rank"
    TOKENS = "a shard of the tokens"
    PARTIAL = "a term of a sum over the ranks"
    VARYING = "different on each rank"
    UNKNOWN = "not known to be equal on every rank"


@dataclass(frozen=True)
class Layout:
    kind: Kind
    dim: int | None = None  # where the tokens lie, or along which a weight was sliced
    split: TokenSplit | None = None
    unknowns: frozenset[str] = frozenset()  # declaring these would make it replicated


REPLICATED = Layout(Kind.REPLICATED)
PARTIAL = Layout(Kind.PARTIAL)
VARYING = Layout(Kind.VARYING)
UNKNOWN = Layout(Kind.UNKNOWN)


def undeclared(name: str) -> Layout:
    return Layout(Kind.UNKNOWN, unknowns=frozenset({name}))


def join(layouts: list[Layout]) -> Layout:
    """The layout of any function of these values."""
    others = [layout for layout in layouts if layout.kind is not Kind.REPLICATED]
    if not others:
        return REPLICATED
    if any(layout.kind is not Kind.UNKNOWN for layout in others):
        return VARYING
    if not all(layout.unknowns for layout in others):
        return UNKNOWN
    return Layout(Kind.UNKNOWN, unknowns=frozenset().union(*(each.unknowns for each in others)))
