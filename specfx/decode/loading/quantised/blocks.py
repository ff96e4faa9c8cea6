"""GPT-OSS's files: all of a layer's experts in MXFP4, as one tensor of blocks and one of scales."""

import torch
from torch import Tensor

from specfx.decode.loading.quantised.coded import Coded
from specfx.decode.loading.quantised.layers import Layer, fp4
from specfx.decode.loading.quantised.settings import Settings
from specfx.decode.loading.quantised.weights import packed_parts
from specfx.decode.loading.stored_weights import Source, StoredWeights, kept_experts
from specfx.errors import ArgumentError
from specfx.ir.formats import FAMILIES, GROUP, WeightFormat
from specfx.parallel.sharding.edits import Cut


class BlockWeights(StoredWeights):
    """The files have [experts, features, inputs], and the model has each matrix transposed."""

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name)
        self._settings = settings
        self._stacks = {k.removesuffix("_blocks") for k in self.shapes if k.endswith("_blocks")}
        for key in self._stacks:
            parts = f"{key}_blocks", f"{key}_scales"
            blocks, scales = (self.shapes.pop(part, []) for part in parts)
            are_bytes = {*map(self.types.get, parts)} == {"U8"}
            if not are_bytes or len(scales) != 3 or blocks != [*scales, GROUP // 2]:
                raise ArgumentError(f"the tensors {parts[0]} and {parts[1]} are no pair in MXFP4")
            self.shapes[key] = [scales[0], scales[2] * GROUP, scales[1]]

    def is_float(self, key: str) -> bool:
        return key in self._stacks or super().is_float(key)

    def mapped(self, key: str) -> Tensor:
        if key not in self._stacks:
            return super().mapped(key)
        return torch.stack([self._expert(key, e).widened().T for e in range(self.shapes[key][0])])

    def formats_of(self, source: Source) -> tuple[WeightFormat, ...]:
        return FAMILIES["mxfp4"] if source.keys[0] in self._stacks else ()

    def packed(self, source: Source, format: WeightFormat, cut: Cut | None) -> Tensor:
        (count, inputs, features), key = self.shapes[source.keys[0]], source.keys[0]
        experts = kept_experts(count, cut)
        data = torch.empty(format.shape_for(len(experts), features, inputs), dtype=torch.uint8)
        for room, expert in zip(data, experts, strict=True):
            whole = [range(features)], [range(inputs)]
            room.copy_(packed_parts([self._expert(key, expert)], format, *whole))
        return data

    def _expert(self, key: str, expert: int) -> Coded:
        _, inputs, features = self.shapes[key]
        parts = {
            "weight_packed": super().mapped(f"{key}_blocks")[expert].flatten(1),
            "weight_scale": super().mapped(f"{key}_scales")[expert],
        }
        shapes = {part: tensor.shape for part, tensor in parts.items()}
        named = {f"{key}.{part}": tensor for part, tensor in parts.items()}
        return fp4(Layer(key, (features, inputs), shapes, named.__getitem__, self._settings))
