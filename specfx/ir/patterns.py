"""Patterns over ATen nodes, written as the arithmetic that they match.

`x * Call(aten.rsqrt.default, y + 1)` matches either order of each commutative operator,
`a | b` tries `a` first, and `a & b` needs both. A match yields the names that it bound.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.graph import aten, name_of, schema_of, value_of

Bindings = dict[str, Any]
# A rule returns a node that equals the given one, or None and leaves the graph as it was.
Rule = Callable[[Node], Node | None]

DIVISIONS = (aten.div.Tensor, aten.div.Scalar)


class Pattern:
    roots: frozenset[Any] | None = None  # the ops that it can match, if it names them all

    def match(self, subject: Any, bound: Bindings) -> Iterator[Bindings]:
        raise NotImplementedError

    def matches(self, subject: Any) -> Iterator[Bindings]:
        """A look-up turns most nodes away, before any alternative is tried."""
        is_root = self.roots is None or getattr(subject, "target", None) in self.roots
        return self.match(subject, {}) if is_root else iter(())

    def fits(self, subject: Any) -> bool:
        return next(self.matches(subject), None) is not None

    def named(self, name: str) -> Pattern:
        return self & Name(name)

    def __and__(self, other: Pattern) -> Pattern:
        return _Both(self, other)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)

    def __add__(self, other: Any) -> Pattern:
        return _commutative((aten.add.Tensor, aten.add.Scalar), self, other)

    def __mul__(self, other: Any) -> Pattern:
        return _commutative((aten.mul.Tensor, aten.mul.Scalar), self, other)

    __radd__ = __add__
    __rmul__ = __mul__


class Name(Pattern):
    """Anything that `accepts`, and the same thing wherever the name appears."""

    def __init__(self, name: str, accepts: Callable[[Any], bool] = lambda _: True) -> None:
        self._name, self._accepts = name, accepts

    def match(self, subject: Any, bound: Bindings) -> Iterator[Bindings]:
        if self._accepts(subject) and bound.get(self._name, subject) == subject:
            yield {**bound, self._name: subject}


def tensor(name: str) -> Pattern:
    return Name(name, lambda subject: isinstance(value_of(subject), torch.Tensor))


def number(name: str) -> Pattern:
    return Name(name, lambda subject: isinstance(subject, int | float))


class Call(Pattern):
    """A call of one of `targets`. Arguments beyond the given ones must have their defaults.

    A target of another library, which may not be imported yet, is given by its name.
    """

    def __init__(self, targets: Any, *arguments: Any) -> None:
        self._targets = targets if isinstance(targets, tuple) else (targets,)
        self._names = [target for target in self._targets if isinstance(target, str)]
        self._arguments = arguments
        self.roots = None if self._names else frozenset(self._targets)

    def _is_called_by(self, node: Node) -> bool:
        if node.op != "call_function":
            return False
        return node.target in self._targets or bool(self._names and name_of(node) in self._names)

    def match(self, subject: Any, bound: Bindings) -> Iterator[Bindings]:
        if isinstance(subject, Node) and self._is_called_by(subject):
            formals = schema_of(subject).arguments
            defaults = [formal.default_value for formal in formals]
            keywords = [subject.kwargs.get(formal.name, formal.default_value) for formal in formals]
            actual = [*subject.args, *keywords[len(subject.args) :]]
            yield from _match([*self._arguments, *defaults[len(self._arguments) :]], actual, bound)


class Item(Pattern):
    """One of an op's several results."""

    roots = frozenset({operator.getitem})

    def __init__(self, source: Pattern, index: int) -> None:
        self._source, self._index = source, index

    def match(self, subject: Any, bound: Bindings) -> Iterator[Bindings]:
        if isinstance(subject, Node) and subject.target is operator.getitem:
            yield from _match([self._source, self._index], subject.args, bound)


class Cast(Pattern):
    """A change of dtype and of nothing else."""

    roots = frozenset({aten._to_copy.default})

    def __init__(self, source: Pattern) -> None:
        self._source = source

    def match(self, subject: Any, bound: Bindings) -> Iterator[Bindings]:
        if isinstance(subject, Node) and subject.target is aten._to_copy.default:
            (source,) = subject.args
            if value_of(source).device == value_of(subject).device:
                yield from self._source.match(source, bound)


def maybe_cast(source: Pattern) -> Pattern:
    return Cast(source) | source


def view(source: Pattern, name: str) -> Pattern:
    """Of any shape. A trace spells a view in two ways."""
    views = aten.view.default, aten._unsafe_view.default
    return Call(views, source, Name(f"{name}_shape")).named(name)


def last_of_two(name: str) -> Pattern:
    """A matrix's second dimension, counted from either end."""
    return Name(f"{name}_dim", lambda dim: dim in (1, -1))


def scaled(x: Pattern, factor: float) -> Pattern:
    """As a product or as a quotient, in ATen or once it is recognised."""
    product = x * factor | Call(ops.scale, x, factor, False)
    return product | Call(DIVISIONS, x, 1 / factor) | Call(ops.scale, x, 1 / factor, True)


def rule(pattern: Pattern) -> Callable[[Callable[[Node, Bindings], Node | None]], Rule]:
    """Make a rule of a function that judges one match, and builds its replacement."""

    def decorate(build: Callable[[Node, Bindings], Node | None]) -> Rule:
        return lambda node: next(
            filter(None, (build(node, f) for f in pattern.matches(node))), None
        )

    return decorate


class _Either(Pattern):
    def __init__(self, first: Pattern, second: Pattern) -> None:
        self._first, self._second = first, second
        self.roots = first.roots and second.roots and first.roots | second.roots

    def match(self, subject: Any, bound: Bindings) -> Iterator[Bindings]:
        yield from self._first.match(subject, bound)
        yield from self._second.match(subject, bound)


class _Both(Pattern):
    def __init__(self, *patterns: Pattern) -> None:
        self._patterns = patterns
        self.roots = next((pattern.roots for pattern in patterns if pattern.roots), None)

    def match(self, subject: Any, bound: Bindings) -> Iterator[Bindings]:
        return _match_each(self._patterns, [subject] * len(self._patterns), bound)


def _commutative(targets: Any, left: Any, right: Any) -> Pattern:
    return Call(targets, left, right) | Call(targets, right, left)


def _match(expected: Any, subject: Any, bound: Bindings) -> Iterator[Bindings]:
    if isinstance(expected, Pattern):
        yield from expected.match(subject, bound)
    elif isinstance(expected, list):
        if isinstance(subject, list | tuple) and len(subject) == len(expected):
            yield from _match_each(expected, subject, bound)
    elif isinstance(expected, float):
        # Models write constants such as sqrt(2 / pi) to different numbers of digits.
        if isinstance(subject, int | float) and math.isclose(subject, expected, rel_tol=1e-10):
            yield bound
    elif not isinstance(subject, Node) and subject == expected:
        yield bound


def _match_each(
    expected: Sequence[Any], subjects: Sequence[Any], bound: Bindings
) -> Iterator[Bindings]:
    if not expected:
        yield bound
        return
    for extended in _match(expected[0], subjects[0], bound):
        yield from _match_each(expected[1:], subjects[1:], extended)
