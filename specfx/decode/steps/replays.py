"""Replay a model's whole step, Dynamo's guards and the model's Python included."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from specfx.backend.replay import Recordings
from specfx.backend.reporter import Reporter
from specfx.decode.steps.cache import BatchCache
from specfx.ir.devices import MAX_REPLAYED_TOKENS


class StepReplays:
    """Records steps as device graphs, and replays all but the first over each cache.

    That one shows which graph the guards now pick and where its weights and cache lie. If any of
    that has changed, the recordings are dropped.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._recordings = reporter, Recordings(reporter.decline_loudly)
        self._cache: Callable[[], BatchCache | None] = lambda: None
        self._addresses: Any = None

    def forget(self) -> None:
        self._cache, self._addresses = lambda: None, None

    def run(self, call: Callable[..., Any], inputs: Sequence[Tensor], cache: BatchCache) -> Any:
        key, device = tuple(map(len, inputs)), inputs[0].device
        is_first = self._cache() is not cache
        if not is_first and (replayed := self._recordings.replay(key, inputs, device)):
            result, report, context = replayed
            report.replays["replayed"] += 1
            report.note_call(context)
            return result

        with self._reporter.watching() as graph_calls:
            result = call(*inputs)
        if len(graph_calls) != 1 or not (report := graph_calls[0].report).replays:
            self._cache = lambda: None
        elif is_first:
            moving, given = set(map(id, inputs)), graph_calls[0].inputs
            fixed = (x for x in given if isinstance(x, Tensor) and id(x) not in moving)
            addresses = id(report), [(x.data_ptr(), x.shape, x.stride()) for x in fixed]
            if addresses != self._addresses:
                self._recordings.clear()
            self._cache, self._addresses = weakref.ref(cache), addresses
        elif max(key) <= MAX_REPLAYED_TOKENS:
            report.replays["captured"] += self._recordings.record(
                key, lambda *own: (call(*own), report, report.forward_context), inputs, device
            )
        return result
