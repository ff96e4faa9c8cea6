"""What sharding does to one module, and the two ways to slice a linear layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from specfx.parallel.sharding.layers import RowParallelLinear


@dataclass(frozen=True)
class Cut:
    """The ranges along `dim` that a rank keeps, joined in this order."""

    dim: int
    ranges: tuple[range, ...]

    @property
    def length(self) -> int:
        return sum(map(len, self.ranges))

    def shape_of(self, whole: Sequence[int]) -> tuple[int, ...]:
        return (*whole[: self.dim], self.length, *whole[self.dim + 1 :])

    def pieces(self, kept: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of each range: in a rank's slice, and in the whole weight."""
        places = (whole.narrow(self.dim, span.start, len(span)) for span in self.ranges)
        return zip(kept.split([*map(len, self.ranges)], self.dim), places, strict=True)


def cut_from(whole: Tensor, cut: Cut, dtype: torch.dtype | None = None) -> Tensor:
    """A copy, which keeps nothing else of `whole` alive."""
    kept = whole.new_empty(cut.shape_of(whole.shape), dtype=dtype)
    for piece, place in cut.pieces(kept, whole):
        piece.copy_(place)
    return kept


@dataclass
class Edit:
    """What happens to one module. Weights without a cut are meant to stay whole."""

    module: nn.Module
    cuts: dict[str, Cut] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    role: type | None = None
    indices: dict[str, range] = field(default_factory=dict)  # new buffers, each rank's own


def is_transposed(layer: Any) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layer


def outputs_of(layer: Any) -> int:
    return int(layer.weight.shape[is_transposed(layer)])


def inputs_of(layer: Any) -> int:
    return int(layer.weight.shape[not is_transposed(layer)])


def columns(layer: Any, *ranges: range) -> Edit:
    cut = Cut(int(is_transposed(layer)), ranges)
    cuts = {"weight": cut} | ({} if layer.bias is None else {"bias": Cut(0, ranges)})
    return Edit(layer, cuts, {"nf" if is_transposed(layer) else "out_features": cut.length})


def rows(layer: Any, inputs: range) -> Edit:
    transposed = is_transposed(layer)
    attributes = {"is_transposed": transposed, "nx" if transposed else "in_features": len(inputs)}
    return Edit(
        layer, {"weight": Cut(int(not transposed), (inputs,))}, attributes, RowParallelLinear
    )


def holds_only(block: Any, names: tuple[str, ...], others: tuple[str, ...] = ()) -> bool:
    """Any further weight could belong to particular heads or features."""
    layers = [getattr(block, name, None) for name in names]
    return all(type(layer) is nn.Linear or is_transposed(layer) for layer in layers) and all(
        name.partition(".")[0] in (*names, *others) for name, _ in block.named_parameters()
    )
