"""Replay a model's whole step, Dynamo's guards and the model's Python included."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from specfx.backend.replay import Recordings
from specfx.backend.reporter import GraphCall, Reporter
from specfx.decode.steps.cache import Allocation, BatchCache
from specfx.ir.comm.groups import Group
from specfx.ir.context import ForwardContext
from specfx.ir.devices import MAX_REPLAYED_TOKENS, graphs_on
from specfx.ir.report import Declined, Report
from specfx.parallel.communicator import communicator_for


def count_replay(report: Report, context: ForwardContext) -> None:
    report.replays["replayed"] += 1
    report.note_call(context)


class StepReplays:
    """Records steps as device graphs, and replays all but a call's first over each allocation.

    That one shows which graph the guards now pick and where its weights and cache lie. If any of
    that has changed, the recordings are dropped. A collective is captured by all ranks or by none,
    so the ranks of a `group` decide together.
    """

    def __init__(self, reporter: Reporter, group: Group | None = None) -> None:
        self._reporter, self._recordings = reporter, Recordings(reporter.decline_loudly)
        self._group, self._ranks = group, communicator_for(group)
        self._checked: Allocation | None = None
        self._addresses: Any = None
        self._epoch = object()

    def forget(self) -> None:
        self._checked = self._addresses = None

    def check_again(self) -> None:
        self._checked = None

    def epoch(self, cache: BatchCache) -> object | None:
        """A recording with steps over this cache holds while this stays the same, and not None."""
        return self._epoch if self._checked is cache.allocation else None

    def run(self, call: Callable[..., Any], inputs: Sequence[Tensor], cache: BatchCache) -> Any:
        key, device = tuple(map(len, inputs)), inputs[0].device
        if torch.get_device_module(device).is_current_stream_capturing():  # as a part of a round
            return call(*inputs)
        is_first = self._checked is not cache.allocation
        if not self._ranks.any(is_first or not self._recordings.has(key, device)):
            result, *counted = self._recordings.replay(key, inputs, device)
            count_replay(*counted)
            return result

        with self._reporter.watching() as graph_calls:
            result = call(*inputs)
        is_replayable = len(graph_calls) == 1 and graph_calls[0].report.replays
        if not is_replayable:
            self._checked = None
        elif is_first:
            self._check(graph_calls[0], inputs, cache)
        is_due = is_replayable and not (is_first or self._recordings.has_failed)
        if max(key) <= MAX_REPLAYED_TOKENS and not self._ranks.any(not is_due):
            self._record(call, inputs, graph_calls[0].report)
        return result

    def _check(self, call: GraphCall, inputs: Sequence[Tensor], cache: BatchCache) -> None:
        fixed = call.tensors_besides(inputs)
        addresses = id(call.report), [(x.data_ptr(), x.shape, x.stride()) for x in fixed]
        if addresses != self._addresses:
            self._recordings.clear()
            self._epoch = object()
        self._checked, self._addresses = cache.allocation, addresses

    def _record(self, call: Callable[..., Any], inputs: Sequence[Tensor], report: Report) -> None:
        key, device = tuple(map(len, inputs)), inputs[0].device
        if self._group:
            self._group.keep_graphs_in(self._recordings)
        is_made = self._recordings.record(
            key, lambda *own: (call(*own), report, report.forward_context), inputs, device
        )
        if self._ranks.any(not is_made):
            self._recordings.stop(Declined(graphs_on(device), "capturing failed on another rank"))
        else:
            report.replays["captured"] += 1
