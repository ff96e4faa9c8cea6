"""Call a step's graph directly, where Dynamo's guards would take much of a small model's step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from specfx.backend.reporter import GraphCall, Reporter
from specfx.decode.steps.cache import Allocation, BatchCache
from specfx.ir.graph import is_foreign, mutates
from specfx.ir.report import Report
from specfx.lowering.pins import Pinboard, Pins, call_with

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
        call: GraphCall, tensors: Sequence[Tensor], results: Sequence[Tensor | None]
    ) -> "_Shortcut | None":
        """None if the graph's results go anywhere but to the step."""
        made, given = call.outer or call.inner, {id(each): at for at, each in enumerate(tensors)}
        if (places := made.places_of(results)) is None:
            return None
        return _Shortcut(
            call.report,
            made.function,
            [None if id(each) in given else each for each in made.inputs],
            [(at, given[id(each)]) for at, each in enumerate(made.inputs) if id(each) in given],
            places,
        )

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        arguments = self.arguments.copy()
        for place, source in self.gaps:
            arguments[place] = tensors[source]
        made = self.function(*arguments)
        return tuple(None if place is None else made[place] for place in self.results)


@dataclass
class _Known:
    """Of the steps over one allocation."""

    shortcuts: dict[tuple[int, ...], _Shortcut] = field(default_factory=dict)
    pins: dict[int, Pins | None] = field(default_factory=dict)  # by the id of a graph's report

    def add(self, sizes: tuple[int, ...], shortcut: _Shortcut) -> None:
        if len(self.shortcuts) >= _MAX_SHORTCUTS:
            self.shortcuts.clear()  # those in use are soon made again
        self.shortcuts[sizes] = shortcut
        shortcut.report.replays["captured"] += 1


class StepShortcuts:
    """Skips Dynamo in all but a call's first step of each size, and pins the weights meanwhile.

    No shortcut outlives its cache's allocation, whose sizes are among its arguments.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._known = reporter, WeakKeyDictionary[Allocation, _Known]()

    def forget(self) -> None:
        self._known.clear()

    def run(
        self, call: Callable[..., Any], inputs: Sequence[Tensor], cache: BatchCache, board: Pinboard
    ) -> Any:
        known, sizes = self._known.setdefault(cache.allocation, _Known()), tuple(map(len, inputs))
        tensors, pins = [*inputs, *chain.from_iterable(cache.memory)], None
        if shortcut := known.shortcuts.get(sizes):
            shortcut.report.replays["replayed"] += 1
            results = call_with(pins := known.pins[id(shortcut.report)], shortcut, tensors)
        else:
            with self._reporter.watching() as calls:
                results = call(*inputs)
            may_skip = len(calls) == 1 and calls[0].report.replays
            if may_skip and (shortcut := _Shortcut.of(calls[0], tensors, results)):
                if id(shortcut.report) not in known.pins:
                    known.pins[id(shortcut.report)] = _pins_for(calls[0], inputs, board)
                pins = known.pins[id(shortcut.report)]
                known.add(sizes, shortcut)
        if pins is None:  # so the step may have run any code
            board.renew()
        return results


def _pins_for(call: GraphCall, moving: Sequence[Tensor], board: Pinboard) -> Pins | None:
    """The weights and the cache, unless the graph itself might move one."""
    nodes = (node for variant in call.artifact.variants for node in variant.module.graph.nodes)
    if any(is_foreign(n) or (mutates(n) and n.target.namespace != "specfx") for n in nodes):
        return None
    return board.pin(call.tensors_besides(moving))
