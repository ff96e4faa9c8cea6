"""Call a step's graph directly, where Dynamo's guards would take as long as a small model does."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from specfx.backend import Entry
from specfx.compiled import CompiledCall
from specfx.decode.cache import KVCache
from specfx.ir.report import Report

_MAX_SHORTCUTS = 256


@dataclass(frozen=True)
class _Shortcut:
    """A call that Dynamo made, with gaps for the step's own tensors."""

    report: Report
    function: Callable[..., Any]
    arguments: list[Any]
    gaps: list[tuple[int, int]]  # a place among the arguments, and one among the step's tensors
    results: list[int | None]  # the place of each of the step's results among the graph's

    @staticmethod
    def of(
        report: Report, entry: Entry, tensors: Sequence[Tensor], results: Sequence[Tensor | None]
    ) -> "_Shortcut | None":
        """None if the graph's results go anywhere but to the step, as to a user's hook."""
        given = {id(tensor): place for place, tensor in enumerate(tensors)}
        made = {id(result): place for place, result in enumerate(entry.results)}
        if made.keys() != {id(result) for result in results if result is not None}:
            return None
        return _Shortcut(
            report,
            entry.function,
            [None if id(each) in given else each for each in entry.arguments],
            [(at, given[id(each)]) for at, each in enumerate(entry.arguments) if id(each) in given],
            [made.get(id(result)) for result in results],
        )

    @property
    def footing(self) -> list[Any]:
        return [self.function, *(id(each) for each in self.arguments if isinstance(each, Tensor))]

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        arguments = self.arguments.copy()
        for place, source in self.gaps:
            arguments[place] = tensors[source]
        made = self.function(*arguments)
        return tuple(None if place is None else made[place] for place in self.results)


class StepShortcuts:
    """The first step over each cache, and the first of each size, go through Dynamo.

    The former shows which graph and weights the guards now pick. If those have changed, the
    shortcuts are dropped.
    """

    def __init__(self, compiled: CompiledCall) -> None:
        self._compiled, self._shortcuts = compiled, dict[Hashable, _Shortcut]()
        self._cache: Callable[[], KVCache | None] = lambda: None
        self._first: _Shortcut | None = None

    def run(self, call: Callable[..., Any], inputs: Sequence[Tensor], cache: KVCache) -> Any:
        key = (*map(len, inputs), cache.keys[0].shape)
        tensors, is_first = [*inputs, *cache.keys, *cache.values], self._cache() is not cache
        if not is_first and (shortcut := self._shortcuts.get(key)):
            shortcut.report.replays["replayed"] += 1
            return shortcut(tensors)

        with self._compiled.entering() as entries, self._compiled.reporter.watching() as calls:
            results = call(*inputs)
        is_one_graph = len(entries) == len(calls) == 1
        shortcut = _Shortcut.of(calls[0][0], entries[0], tensors, results) if is_one_graph else None
        if is_first:
            if not (shortcut and self._first and shortcut.footing == self._first.footing):
                self._shortcuts.clear()
            self._cache, self._first = weakref.ref(cache), shortcut
        if shortcut and key not in self._shortcuts:
            if len(self._shortcuts) >= _MAX_SHORTCUTS:
                self._shortcuts.clear()  # those in use are soon made again
            self._shortcuts[key] = shortcut
            shortcut.report.replays["captured"] += 1
        return results
