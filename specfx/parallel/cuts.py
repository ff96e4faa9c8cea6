"""Take a rank's slice out of a whole weight, and put it back."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from specfx.parallel.edits import Cut


def shape_after(shape: Sequence[int], cut: Cut) -> tuple[int, ...]:
    return (*shape[: cut.dim], cut.length, *shape[cut.dim + 1 :])


def cut_from(whole: Tensor, cut: Cut, dtype: torch.dtype | None = None) -> Tensor:
    """A copy, which keeps nothing else of `whole` alive."""
    kept = whole.new_empty(shape_after(whole.shape, cut), dtype=dtype)
    for piece, place in _places(kept, whole, cut):
        piece.copy_(place)
    return kept


def put_back(kept: Tensor, whole: Tensor, cut: Cut) -> None:
    for piece, place in _places(kept, whole, cut):
        place.copy_(piece)


def _places(kept: Tensor, whole: Tensor, cut: Cut) -> Iterator[tuple[Tensor, Tensor]]:
    for piece, span in zip(kept.split([*map(len, cut.ranges)], cut.dim), cut.ranges, strict=True):
        yield piece, whole.narrow(cut.dim, span.start, len(span))
