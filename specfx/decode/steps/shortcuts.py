"""Call a step's graph directly, where Dynamo's guards would take as long as a small model does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from specfx.backend.compiled import CompiledCall
from specfx.backend.compiler import Entry
from specfx.decode.steps.cache import KVCache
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
        """None if the graph's results go anywhere but to the step."""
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

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        arguments = self.arguments.copy()
        for place, source in self.gaps:
            arguments[place] = tensors[source]
        made = self.function(*arguments)
        return tuple(None if place is None else made[place] for place in self.results)


class StepShortcuts:
    """Skips Dynamo in all but the first step of each size over each cache.

    No shortcut outlives its cache: by the next batch, the guards may pick another graph or other
    arguments for any one size.
    """

    def __init__(self, compiled: CompiledCall) -> None:
        self._compiled = compiled
        self._by_cache = WeakKeyDictionary[KVCache, dict[tuple[int, ...], _Shortcut]]()

    def forget(self) -> None:
        self._by_cache.clear()

    def run(self, call: Callable[..., Any], inputs: Sequence[Tensor], cache: KVCache) -> Any:
        shortcuts, sizes = self._by_cache.setdefault(cache, {}), tuple(map(len, inputs))
        tensors = [*inputs, *cache.keys, *cache.values]
        if shortcut := shortcuts.get(sizes):
            shortcut.report.replays["replayed"] += 1
            return shortcut(tensors)

        with self._compiled.entering() as entries, self._compiled.reporter.watching() as calls:
            results = call(*inputs)
        may_skip = len(entries) == len(calls) == 1 and calls[0][0].replays
        if may_skip and (shortcut := _Shortcut.of(calls[0][0], entries[0], tensors, results)):
            if len(shortcuts) >= _MAX_SHORTCUTS:
                shortcuts.clear()  # those in use are soon made again
            shortcuts[sizes] = shortcut
            shortcut.report.replays["captured"] += 1
        return results
