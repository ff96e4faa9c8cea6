"""A quantised matrix in a file, of which any part can be read as codes and their factors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specfx.ir.formats import FAMILIES, WeightFormat
from specfx.ir.packing import Parts


class Tiles(NamedTuple):
    """One of a format's fields. Each number serves `height` features and `width` inputs."""

    read: Callable[[], Tensor]
    height: int
    width: int


@dataclass(frozen=True)
class Coded:
    family: str
    shape: tuple[int, int]
    codes: Callable[[slice, slice], Tensor]  # a byte for each of these features and inputs
    fields: Sequence[Tiles]
    # The order of the inputs in which those that share a scale are neighbours, if it is another.
    order: Callable[[], Tensor | None] = lambda: None

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        return tuple(filter(self._is_held_by, FAMILIES[self.family]))

    def _is_held_by(self, format: WeightFormat) -> bool:
        block, runs = format.scaling.block, zip(self.fields, format.scaling.runs, strict=True)
        return self.shape[1] % block == 0 and all(
            tiles.width >= self.shape[1] or tiles.width % (run or block) == 0
            for tiles, (_, run) in runs
        )

    def parts(self, format: WeightFormat, features: range, inputs: range) -> Parts:
        """What `format.pack` takes."""
        fields, block = [], format.scaling.block
        for tiles, (dtype, count) in zip(self.fields, format.scaling.fields, strict=True):
            numbers = _spread(tiles, features, inputs[:: block // count])
            fields.append(numbers.to(dtype).view(len(features), -1, count))
        return self._codes(features, inputs), *fields

    def widened(self) -> Tensor:
        """In float32, whatever its sizes."""
        features, inputs = map(range, self.shape)
        fields = (_spread(tiles, features, inputs)[..., None] for tiles in self.fields)
        weight = FAMILIES[self.family][0].values(self._codes(features, inputs), *fields)
        return weight if (order := self.order()) is None else weight[:, order.argsort()]

    def _codes(self, features: range, inputs: range) -> Tensor:
        rows, columns = (slice(span.start, span.stop) for span in (features, inputs))
        if (order := self.order()) is None:
            return self.codes(rows, columns)
        return self.codes(rows, slice(0, self.shape[1])).index_select(1, order[columns])


def _spread(tiles: Tiles, features: range, inputs: range) -> Tensor:
    rows, columns = (torch.arange(s.start, s.stop, s.step) for s in (features, inputs))
    return tiles.read().index_select(0, rows // tiles.height).float()[:, columns // tiles.width]
