"""Where each row's run of slots lies in the tensors of a cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from specfx.ir.ops import PAGE

# Sizes are rounded up so that requests of similar length reuse the kernels' plans.
_SLOT_MULTIPLE = 1024


@dataclass
class Runs:
    """Of the layers with one size of `ring`, or with none. No page holds tokens of two rows."""

    ring: int
    slots: int = 0
    by_row: dict[int, range] = field(default_factory=dict)

    @staticmethod
    def packed(ring: int, tokens: Mapping[int, int], headroom: float = 1.0) -> "Runs":
        """With room for so many tokens of each row, and with the `headroom` between the rows."""
        runs, end = Runs(ring), 0
        for row, count in sorted(tokens.items()):
            runs.by_row[row] = range(end, end + runs._size_for(count))
            end += runs._size_for(int(count * headroom))
        # Rows of less than a page leave no gaps, and each new one would move all the others.
        end = max(end, int(headroom * len(tokens)) * runs._size_for(1))
        runs.slots = (end // _SLOT_MULTIPLE + 1) * _SLOT_MULTIPLE
        return runs

    def start(self, row: int) -> int:
        return self.by_row.get(row, range(0)).start

    def holds(self, row: int, tokens: int) -> bool:
        return len(self.by_row.get(row, ())) >= self._size_for(tokens)

    def place_for(self, row: int, tokens: int) -> range | None:
        """Where the row lies, if it can grow there. Else in the middle of the widest gap."""
        size, own = self._size_for(tokens), self.by_row.get(row)
        taken = sorted(filter(None, self.by_row.values()), key=attrgetter("start"))
        ends, starts = [0, *(run.stop for run in taken)], [*(r.start for r in taken), self.slots]
        if own and own.start + size <= starts[taken.index(own) + 1]:
            return range(own.start, own.start + size)
        gap = max(map(range, ends, starts), key=len)
        if len(gap) < size:
            return None
        # The row before the gap may want to grow too.
        start = gap.start and gap.start + (len(gap) - size) // (2 * PAGE) * PAGE
        return range(start, start + size)

    def _size_for(self, tokens: int) -> int:
        return min(tokens + -tokens % PAGE, self.ring or tokens + PAGE)
