"""How many of each sequence's drafts the target would have chosen too."""

import triton
import triton.language as tl
from torch import Tensor

from specfx.lowering.triton.elements import Strided, at, begin
from specfx.lowering.triton.launching import launch

_TILE = 64


@triton.jit
def _accept(
    chosen: Strided,
    drafts: Strided,
    counts: Strided,
    out: Strided,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    row, lanes = tl.program_id(0), tl.arange(0, TILE)
    count, first = tl.load(at(counts, (row,))), row.to(tl.int64)
    for offset in range(0, row, TILE):
        first += tl.sum(tl.load(at(counts, (offset + lanes,)), offset + lanes < row, 0))
    kept = count
    for done in range(0, count, TILE):
        places = done + lanes
        theirs = tl.load(at(chosen, (first + places,)), places < count, 0)
        ours = tl.load(at(drafts, (row, places)), places < count, 0)
        kept = tl.minimum(kept, tl.min(tl.where(ours == theirs, count, places)))
    tl.store(at(out, (row, 0)), kept)
    tl.store(at(out, (row, 1)), tl.load(at(chosen, (first + kept,))))


def accept_drafts(chosen: Tensor, drafts: Tensor, counts: Tensor) -> Tensor:
    out = chosen.new_empty((len(counts), 2))
    launch(_accept, (len(counts),), chosen, drafts, counts, out, TILE=_TILE, num_warps=1)
    return out
