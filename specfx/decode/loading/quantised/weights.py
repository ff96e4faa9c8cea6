"""A checkpoint's quantised layers, each under the name of the one weight that it stands for."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specfx.decode.loading.quantised.coded import Coded
from specfx.decode.loading.quantised.layers import Layer, Scheme, scheme_of
from specfx.decode.loading.quantised.settings import Settings
from specfx.decode.loading.stored_weights import NeedsWholeLoad, Source, StoredWeights, kept_experts
from specfx.ir.formats import WeightFormat
from specfx.ir.packing import packed
from specfx.parallel.sharding.edits import Cut

# For rounding activations or the cache, which specfx does by its own rule or not at all.
_NOT_OF_WEIGHTS = re.compile(
    r"(input|output|activation|[qkv]|kv|prob)_((global_)?scale(_ub)?|zero_point)"
)


class QuantisedWeights(StoredWeights):
    def __init__(self, name: str, settings: Settings) -> None:
        self._layers: dict[str, tuple[Scheme, dict[str, list[int]]]] = {}
        self._coded: dict[str, Coded] = {}  # once `misfit` has been told their shapes
        self._settings = settings
        super().__init__(name)
        by_layer = defaultdict[str, dict[str, list[int]]](dict)
        for key, shape in list(self.shapes.items()):
            layer, _, part = key.rpartition(".")
            if _NOT_OF_WEIGHTS.fullmatch(part):
                del self.shapes[key]
            elif layer and part != "bias":
                by_layer[layer][part] = shape
        for layer, shapes in by_layer.items():
            for part in shapes:
                if scheme := scheme_of(part, self.types[f"{layer}.{part}"], self._settings):
                    self._gather(layer, part, scheme, shapes)
        if left := [key for key in self.shapes if key.endswith(".scales")]:  # AWQ's, of activations
            raise NeedsWholeLoad(f"specfx cannot apply its tensor {left[0]}")

    def _gather(self, layer: str, part: str, scheme: Scheme, shapes: dict[str, list[int]]) -> None:
        for each in shapes:
            del self.shapes[f"{layer}.{each}"]
        self.shapes[f"{layer}.weight"] = shapes[part]
        self._layers[f"{layer}.weight"] = scheme._replace(others=(part, *scheme.others)), shapes

    def is_float(self, key: str) -> bool:
        return key in self._layers or super().is_float(key)

    def misfit(self, source: Source, shape: Sequence[int]) -> str | None:
        own = source.shape_of_a_key(shape)
        for key in (key for key in source.keys if key in self._layers):
            (scheme, shapes), name = self._layers[key], key.removesuffix(".weight")
            if unknown := shapes.keys() - {*scheme.others}:
                raise NeedsWholeLoad(f"specfx cannot apply its tensor {name}.{min(unknown)}")
            if len(own) != 2:
                return f"the tensor {key} is quantised, and is no matrix"
            layer = Layer(name, (own[0], own[1]), shapes, super().mapped, self._settings)
            self._coded[key], self.shapes[key] = scheme.read(layer), own
        return super().misfit(source, shape)

    def mapped(self, key: str) -> Tensor:
        return self._coded[key].widened() if key in self._layers else super().mapped(key)

    def formats_of(self, source: Source) -> tuple[WeightFormat, ...]:
        first, *others = (self._coded[k].formats if k in self._coded else () for k in source.keys)
        return tuple(format for format in first if all(format in each for each in others))

    def narrow_type_of(self, source: Source) -> str | None:
        families = {self._coded[key].family for key in source.keys if key in self._coded}
        return " with ".join(sorted(families)) or None

    def order_of(self, source: Source) -> Tensor | None:
        orders = (self._coded[key].order() for key in source.keys)
        return next((order for order in orders if order is not None), None)

    def packed(self, source: Source, format: WeightFormat, cut: Cut | None) -> Tensor:
        matrices = [self._coded[key] for key in source.keys]
        features, inputs = ([range(size)] for size in matrices[0].shape)
        if not source.parts:
            kept = [
                cut.ranges if cut and cut.dim == d else s for d, s in enumerate((features, inputs))
            ]
            return packed_parts(matrices, format, *kept)
        count = source.parts
        experts = kept_experts(len(matrices) // count, cut)
        own = (matrices[e * count : (e + 1) * count] for e in experts)
        return torch.stack([packed_parts(each, format, features, inputs) for each in own])


def packed_parts(
    matrices: list[Coded], format: WeightFormat, features: Sequence[range], inputs: Sequence[range]
) -> Tensor:
    """Those parts of the matrices, one below the other."""

    def joined(pieces: list[Any], dim: int) -> list[Tensor]:
        return [torch.cat(own, dim) if own[1:] else own[0] for own in zip(*pieces, strict=True)]

    def strip(matrix: Coded, rows: range) -> list[Tensor]:
        return joined([matrix.parts(format, rows, columns) for columns in inputs], 1)

    parts = joined([strip(matrix, rows) for matrix in matrices for rows in features], 0)
    return packed(lambda *own: own, format.name, tuple(parts[0].shape), *parts)
