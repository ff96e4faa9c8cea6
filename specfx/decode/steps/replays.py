"""Replay a model's whole step, Dynamo's guards and the model's Python included."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from specfx.backend.replay import Recordings
from specfx.backend.reporter import Reporter
from specfx.decode.steps.cache import Allocation, BatchCache
from specfx.ir.devices import MAX_REPLAYED_TOKENS


class StepReplays:
    """Records steps as device graphs, and replays all but a call's first over each allocation.

    That one shows which graph the guards now pick and where its weights and cache lie. If any of
    that has changed, the recordings are dropped.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._recordings = reporter, Recordings(reporter.decline_loudly)
        self._checked: Allocation | None = None
        self._addresses: Any = None

    def forget(self) -> None:
        self._checked = self._addresses = None

    def check_again(self) -> None:
        self._checked = None

    def run(self, call: Callable[..., Any], inputs: Sequence[Tensor], cache: BatchCache) -> Any:
        key, device = tuple(map(len, inputs)), inputs[0].device
        is_first = self._checked is not cache.allocation
        if not is_first and (replayed := self._recordings.replay(key, inputs, device)):
            result, report, context = replayed
            report.replays["replayed"] += 1
            report.note_call(context)
            return result

        with self._reporter.watching() as graph_calls:
            result = call(*inputs)
        if len(graph_calls) != 1 or not (report := graph_calls[0].report).replays:
            self._checked = None
        elif is_first:
            moving, given = set(map(id, inputs)), graph_calls[0].inputs
            fixed = (x for x in given if isinstance(x, Tensor) and id(x) not in moving)
            addresses = id(report), [(x.data_ptr(), x.shape, x.stride()) for x in fixed]
            if addresses != self._addresses:
                self._recordings.clear()
            self._checked, self._addresses = cache.allocation, addresses
        elif max(key) <= MAX_REPLAYED_TOKENS:
            report.replays["captured"] += self._recordings.record(
                key, lambda *own: (call(*own), report, report.forward_context), inputs, device
            )
        return result
