"""A GGUF file's tensors, under the names and in the order that a transformers model has them."""

from collections.abc import Callable, Mapping
from typing import Any

import gguf
import torch
from torch import Tensor

from specfx.decode.loading.gguf.configs import architecture_of
from specfx.decode.loading.gguf.files import GgufFiles, StoredTensor
from specfx.decode.loading.stored_weights import FLOATS, Source, StoredWeights, identity_of
from specfx.errors import ArgumentError, Unavailable
from specfx.ir.formats import FAMILIES, WeightFormat
from specfx.lowering.cpu.gguf import TYPES, addresses_of, repacked
from specfx.parallel.sharding.edits import Cut, cut_from


class GgufWeights(StoredWeights):
    """`wanted` has each weight's shape, and the tensors that hold it."""

    def __init__(
        self,
        files: GgufFiles,
        config: Any,
        wanted: Mapping[str, tuple[torch.Size, list[StoredTensor]]],
    ) -> None:
        self.identity = ", ".join(identity_of(str(path)) for path in files.paths)
        self._conversion, self._config = architecture_of(files).conversion, config
        self._parts = {name: parts for name, (_, parts) in wanted.items()}
        self.shapes = {name: [*shape] for name, (shape, _) in wanted.items()}
        for name, parts in self._parts.items():
            # The converter drops some sizes of 1.
            if _squeezed(_joined_shape(parts)) != _squeezed(self.shapes[name]):
                first = parts[0]
                raise ArgumentError(
                    f"the tensor {first.name} is {list(first.shape)}, which its metadata rules out"
                )

    def mapped(self, key: str) -> Tensor:
        weight = self._joined(key, widened)
        if (order := self._input_order(key)) is not None:
            weight = weight[..., order]
        return self._conversion.undone(self._parts[key][0].stem, weight).reshape(self.shapes[key])

    def is_float(self, key: str) -> bool:
        return True

    def formats_of(self, source: Source) -> tuple[WeightFormat, ...]:
        kind, *others = {part.kind.name.lower() for part in self._parts[source.keys[0]]}
        is_matrix = (
            len(self._parts[source.keys[0]][0].shape) == len(self.shapes[source.keys[0]]) > 1
        )
        return FAMILIES[kind] if kind in TYPES and is_matrix and not others else ()

    def narrow_type_of(self, source: Source) -> str | None:
        kinds = {part.kind.name for part in self._parts[source.keys[0]]} - FLOATS.keys()
        return " with ".join(sorted(kinds)) or None

    def order_of(self, source: Source) -> Tensor | None:
        order = self._input_order(source.keys[0])
        if order is None or _blocks_in(order, self.formats_of(source)[0]) is not None:
            return None
        return order.argsort()

    def packed(self, source: Source, format: WeightFormat, cut: Cut | None) -> Tensor:
        """Only the features' addresses are joined, reordered and cut, so each byte moves once."""
        key, inputs = source.keys[0], range(self.shapes[source.keys[0]][-1])
        maps = {part: torch.from_numpy(part.mapped()) for part in self._parts[key]}
        addresses = self._joined(key, lambda part: addresses_of(maps[part]))
        if cut and cut.dim == addresses.ndim:
            (inputs,) = cut.ranges
        elif cut:
            addresses = cut_from(addresses, cut)
        first, end = (at // format.scaling.block for at in (inputs.start, inputs.stop))
        order = self._input_order(key)
        try:
            if order is not None and (blocks := _blocks_in(order, format)) is not None:
                return repacked(addresses, format.name, len(order))[:, blocks[first:end]]
            addresses = addresses + first * self._parts[key][0].blocks_shape[-1]
            return repacked(addresses, format.name, len(inputs))
        except Unavailable as error:
            raise ArgumentError(f"specfx repacks GGUF's blocks in C++, and {error}") from None

    def _joined(self, key: str, read: Callable[[StoredTensor], Tensor]) -> Tensor:
        first, *others = self._parts[key]
        if others:
            return torch.cat([*map(read, self._parts[key])], 1)
        if order := self._conversion.rows.get(first.stem):
            return read(first)[order(self._config, first.shape[0])]
        return read(first)

    def _input_order(self, key: str) -> Tensor | None:
        order = self._conversion.inputs.get(self._parts[key][0].stem)
        return order(self._config, self.shapes[key][-1]) if order else None


def _blocks_in(order: Tensor, format: WeightFormat) -> Tensor | None:
    """The same order as one of whole blocks, if it splits none."""
    blocks = order.view(-1, format.scaling.block)
    return blocks[:, 0] // format.scaling.block if (blocks.diff() == 1).all() else None


def widened(tensor: StoredTensor) -> Tensor:
    data = tensor.mapped().reshape(*tensor.shape[:-1], -1)
    if tensor.kind.name in FLOATS:
        return torch.from_numpy(data).view(FLOATS[tensor.kind.name])
    try:
        return torch.from_numpy(gguf.dequantize(data, tensor.kind))
    except NotImplementedError:
        cause = f"the tensor {tensor.name} is {tensor.kind.name}, which specfx cannot read"
        raise ArgumentError(cause) from None


def _squeezed(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _joined_shape(parts: list[StoredTensor]) -> list[int]:
    shape = list(parts[0].shape)
    if odd := next((part for part in parts if part.shape != parts[0].shape), None):
        raise ArgumentError(f"the tensor {odd.name} is {list(odd.shape)}, unlike {parts[0].name}")
    return [shape[0], sum(part.shape[1] for part in parts), *shape[2:]] if parts[1:] else shape
