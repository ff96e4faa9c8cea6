"""How each quantiser stores a linear layer. To describe one reads only the file's header."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from specfx.decode.loading.quantised.coded import Coded, Tiles
from specfx.decode.loading.quantised.settings import Settings
from specfx.errors import ArgumentError

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight features, in the word that holds their codes


@dataclass(frozen=True)
class Layer:
    """The tensors of one layer, by the last words of their names. `shape` is its weight's."""

    name: str
    shape: tuple[int, int]
    shapes: Mapping[str, Sequence[int]]
    mapped: Callable[[str], Tensor]
    settings: Settings

    def reader(self, part: str, *shapes: Sequence[int]) -> Callable[[], Tensor]:
        """The part must have one of these shapes."""
        if part not in self.shapes:
            raise ArgumentError(f"the tensor {self.name}.{part} is missing")
        if list(self.shapes[part]) not in map(list, shapes):
            raise self.misfit(part)
        return partial(self.mapped, f"{self.name}.{part}")

    def misfit(self, part: str) -> ArgumentError:
        return ArgumentError(
            f"the tensor {self.name}.{part} is {list(self.shapes[part])}, "
            f"which does not fit a weight of {list(self.shape)}"
        )

    def bits_in(self, part: str, shape_for: Callable[[int], Sequence[int]]) -> int:
        """`shape_for` takes the number of codes in a word."""
        return 4 if list(self.shapes[part]) == list(shape_for(8)) else 8

    def tiles(self, part: str, *sizes: Sequence[int], is_transposed: bool = False) -> Tiles:
        """Scales for the whole, for each feature, or for tiles of a size that the config names."""
        read, (features, depth) = self.reader(part, self.shapes.get(part, ())), self.shape
        counts = (*self.shapes[part], 1, 1)[:2][:: -1 if is_transposed else 1]
        even = [(1, depth // counts[1])] if counts[1] and depth % counts[1] == 0 else []
        for height, width in sizes or (self.shape, (1, depth), *self.settings.tiles, *even):
            if counts == (_blocks(features, height), _blocks(depth, width)):
                return Tiles(
                    lambda: read().T if is_transposed else read().view(counts), height, width
                )
        raise self.misfit(part)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """A byte for each code along the last dimension. A word's first code has its lowest bits."""
    data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(-2)


def _along_inputs(read: Callable[[], Tensor], bits: int, rows: slice, columns: slice) -> Tensor:
    words = read()
    count = 8 * words.itemsize // bits
    own = words[rows, columns.start // count : _blocks(columns.stop, count)]
    return _unpacked(own, bits)[:, : columns.stop - columns.start]


def _centred(zeros: Tensor, bits: int) -> Tensor:
    return zeros.short() - (1 << bits - 1)


def _everywhere(layer: Layer, number: Callable[[], Tensor]) -> Tiles:
    return Tiles(lambda: number().view(1, 1), *layer.shape)


def _order(layer: Layer, part: str, width: int) -> Callable[[], Tensor | None]:
    """GPTQ may group inputs by their importance, and then stores the group of each."""
    if part not in layer.shapes:
        return lambda: None
    read = layer.reader(part, layer.shape[1:])

    @cache
    def order() -> Tensor | None:
        groups, order = read().sort(stable=True)
        if not torch.equal(groups.long(), (own := torch.arange(len(groups))) // width):
            raise ArgumentError(f"the tensor {layer.name}.{part} has groups of unequal sizes")
        return None if torch.equal(order, own) else order

    return order


def _scales(layer: Layer, part: str) -> Tiles:
    """In a byte, a scale is a power of two."""
    tiles = layer.tiles(part)

    def read() -> Tensor:
        scales = tiles.read()
        return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales

    return tiles._replace(read=read)


def _fp8(layer: Layer) -> Coded:
    read = layer.reader("weight", layer.shape)

    def codes(rows: slice, columns: slice) -> Tensor:
        own = read().view(torch.uint8)[rows, columns]
        if any((piece & 127).max() == 127 for piece in own.split(256)):
            raise ArgumentError(f"the tensor {layer.name}.weight has a NaN")
        return own

    part = "weight_scale_inv" if "weight_scale_inv" in layer.shapes else "weight_scale"
    return Coded("fp8", layer.shape, codes, [_scales(layer, part)])


def _int8(layer: Layer) -> Coded:
    read, scales = layer.reader("weight", layer.shape), _scales(layer, "weight_scale")
    zeros = _everywhere(layer, partial(torch.zeros, 1))
    if "weight_zero_point" in layer.shapes:
        zeros = layer.tiles("weight_zero_point", scales[1:])

    def codes(rows: slice, columns: slice) -> Tensor:
        return read().view(torch.uint8)[rows, columns] ^ 128

    order = _order(layer, "weight_g_idx", scales.width)
    return Coded("int8", layer.shape, codes, [scales, zeros], order)


def _packed_integers(layer: Layer) -> Coded:
    """compressed-tensors packs codes along the inputs, and zero points along the features."""
    (features, depth), scales = layer.shape, _scales(layer, "weight_scale")
    bits = layer.bits_in("weight_packed", lambda count: (features, _blocks(depth, count)))
    read = layer.reader("weight_packed", (features, _blocks(depth, 32 // bits)))
    zeros = _everywhere(layer, partial(torch.zeros, 1))
    if "weight_zero_point" in layer.shapes and scales.height > 1:
        zeros = layer.tiles("weight_zero_point", scales[1:])
    elif "weight_zero_point" in layer.shapes:
        shape = _blocks(features, 32 // bits), _blocks(depth, scales.width)
        words = layer.reader("weight_zero_point", shape)
        zeros = scales._replace(read=lambda: _centred(_unpacked(words().T, bits).T, bits))
    codes, order = partial(_along_inputs, read, bits), _order(layer, "weight_g_idx", scales.width)
    return Coded(f"int{bits}", layer.shape, codes, [scales, zeros], order)


def _gptq(layer: Layer) -> Coded:
    """Its tensors are transposed. Its first version stores each zero point less one."""
    (features, depth), scales = layer.shape, layer.tiles("scales", is_transposed=True)
    bits = layer.bits_in("qweight", lambda count: (_blocks(depth, count), features))
    read = layer.reader("qweight", (_blocks(depth, 32 // bits), features))
    words = layer.reader("qzeros", (_blocks(depth, scales.width), _blocks(features, 32 // bits)))

    def zeros() -> Tensor:
        stored = _unpacked(words(), bits).T + layer.settings.zero_offset
        return _centred(stored & (1 << bits) - 1, bits)

    codes = partial(_along_inputs, lambda: read().T, bits)
    fields = scales, scales._replace(read=zeros)
    return Coded(f"int{bits}", layer.shape, codes, fields, _order(layer, "g_idx", scales.width))


def _awq(layer: Layer) -> Coded:
    """Its tensors are transposed, and a word has the codes of eight features."""
    (features, depth), scales = layer.shape, layer.tiles("scales", is_transposed=True)
    read = layer.reader("qweight", (depth, _blocks(features, 8)))
    words = layer.reader("qzeros", (_blocks(depth, scales.width), _blocks(features, 8)))

    def by_feature(words: Tensor) -> Tensor:
        codes = _unpacked(words.T[..., None], 4)  # [words, inputs, 8]
        return torch.stack([codes[..., place] for place in _AWQ_PLACES], 1).flatten(0, 1)

    def codes(rows: slice, columns: slice) -> Tensor:
        own = by_feature(read()[columns, rows.start // 8 : _blocks(rows.stop, 8)])
        return own[rows.start % 8 :][: rows.stop - rows.start]

    zeros = scales._replace(read=lambda: _centred(by_feature(words()), 4))
    return Coded("int4", layer.shape, codes, [scales, zeros])


def fp4(layer: Layer) -> Coded:
    """NVFP4 has a scale for the whole: compressed-tensors divides by it, ModelOpt multiplies."""
    part = "weight_packed" if "weight_packed" in layer.shapes else "weight"
    read = layer.reader(part, (layer.shape[0], _blocks(layer.shape[1], 2)))
    codes = partial(_along_inputs, read, 4)
    if "weight_global_scale" in layer.shapes:
        divisor = layer.reader("weight_global_scale", (), (1,))
        whole = _everywhere(layer, lambda: 1 / divisor())
    elif part == "weight":
        whole = _everywhere(layer, layer.reader("weight_scale_2", (), (1,)))
    else:
        return Coded("mxfp4", layer.shape, codes, [layer.tiles("weight_scale", (1, 32))])
    return Coded("nvfp4", layer.shape, codes, [whole, layer.tiles("weight_scale", (1, 16))])


class Scheme(NamedTuple):
    read: Callable[[Layer], Coded]
    others: tuple[str, ...]  # the tensors that it reads beside the codes


_OF_INTEGERS = "weight_scale", "weight_zero_point", "weight_g_idx"
_FP4 = Scheme(fp4, ("weight_scale", "weight_global_scale", "weight_scale_2"))
_TRANSPOSED = {
    "gptq": Scheme(_gptq, ("scales", "qzeros", "g_idx")),
    "awq": Scheme(_awq, ("scales", "qzeros")),
}
# By the name and the type of the tensor of codes.
_SCHEMES = {
    ("weight", "F8_E4M3"): Scheme(_fp8, ("weight_scale", "weight_scale_inv")),
    ("weight", "I8"): Scheme(_int8, _OF_INTEGERS),
    ("weight", "U8"): _FP4,
    ("weight_packed", "U8"): _FP4,
    ("weight_packed", "I32"): Scheme(_packed_integers, (*_OF_INTEGERS, "weight_shape")),
}


def scheme_of(part: str, kind: str, settings: Settings) -> Scheme | None:
    if (part, kind) == ("qweight", "I32"):
        return _TRANSPOSED.get(settings.method)
    return _SCHEMES.get((part, kind))
