"""Which slots of the cache the queries of a step see, worked out on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Run:
    """Neighbouring queries whose slots overlap, and which so belong to one sequence."""

    queries: range
    seen: range  # the slots that any of them sees
    shared: range  # and those that all do


class Sight:
    """Query `q` sees the slots from `first[q]` to just before `end[q]`.

    A Speculator keeps `starts` and `reaches` on the host, so reading them waits for nothing.
    """

    def __init__(self, starts: Tensor, reaches: Tensor, window: int) -> None:
        self.first, self.end = starts.cpu(), (starts + reaches + 1).cpu()
        if window:
            self.first = torch.maximum(self.first, self.end - window)
        firsts, ends = self.first.tolist(), self.end.tolist()
        breaks = [
            query
            for query in range(len(ends))
            if not query or firsts[query] >= ends[query - 1] or ends[query] <= firsts[query - 1]
        ]
        self.runs = [
            _run(range(begin, stop), firsts[begin:stop], ends[begin:stop])
            for begin, stop in zip(breaks, [*breaks[1:], len(ends)], strict=False)
        ]

    def hides(self, queries: Tensor, slots: Tensor, device: torch.device) -> Tensor:
        """A mask, made on the device from indices on the host. The two broadcast together."""
        first, end, slots = (
            x.to(device, non_blocking=True) for x in (self.first[queries], self.end[queries], slots)
        )
        return (slots < first) | (slots >= end)


def _run(queries: range, firsts: list[int], ends: list[int]) -> Run:
    shared = range(max(firsts), max(*firsts, min(ends)))
    return Run(queries, range(min(firsts), max(ends)), shared)


def union(spans: list[range]) -> Tensor:
    """The slots that lie in any of `spans`, in order."""
    pieces, done = [torch.arange(0, device="cpu")], 0
    for span in sorted(spans, key=lambda span: span.start):
        if (begin := max(span.start, done)) < span.stop:
            pieces.append(torch.arange(begin, span.stop, device="cpu"))
            done = span.stop
    return torch.cat(pieces)
