"""The formats of packed weights: what each holds, how to make it, and how to widen it.

A weight of [features, depth] is packed as bytes of [features / 16, depth / block, record], so it is
sliced along the same two dimensions. A record has the scales of 16 features, and then their codes,
32 inputs at a time. Codes of five or six bits are stored as a plane of their low four bits and a
plane of the others. In a plane, a feature's four neighbouring inputs share a 32-bit word, and the
16 features' words lie side by side, which is the order in which integer dot products take them.
Floats of eight bits are multiplied as floats, so there the 16 features' bytes lie side by side.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL = 16  # features in a record
GROUP = 32  # inputs whose codes are packed together
_STEPS = GROUP // 4  # words of one-byte codes in a group

Factors = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Scaling:
    """How the numbers in a record give a scale, and perhaps a minimum, for each run of inputs."""

    name: str
    block: int  # inputs in a record
    # The dtype of each field, and the inputs that one of its numbers serves. 0 is the whole block.
    runs: Sequence[tuple[torch.dtype, int]]
    factors: Callable[..., Factors]  # of the fields, in float32

    @cached_property
    def fields(self) -> list[tuple[torch.dtype, int]]:
        """How many numbers of each kind a feature has in a record."""
        return [(dtype, self.block // run if run else 1) for dtype, run in self.runs]


_HALF, _SINGLE, _SIXES = (torch.float16, 0), (torch.float32, 0), (torch.uint8, 32)
_SCALE = Scaling("scale", 32, [_HALF], lambda scale: (scale, None))
_AFFINE = Scaling("affine", 32, [_HALF, _HALF], lambda scale, least: (scale, least))
_POWER = Scaling("power", 32, [(torch.uint8, 0)], lambda power: (torch.exp2(power - 128), None))
_NESTED = Scaling("nested", 256, [_HALF, (torch.int8, 16)], lambda a, scales: (a * scales, None))
_NESTED_AFFINE = Scaling(
    "nested_affine",
    256,
    [_HALF, _HALF, _SIXES, _SIXES],
    lambda a, b, scales, depths: (a * scales, -(b * depths)),
)
_WIDE = Scaling("wide", 32, [_SINGLE], lambda scale: (scale, None))
_ZEROED = Scaling("zeroed", 32, [_SINGLE, (torch.int8, 0)], lambda s, zero: (s, -(s * zero)))
_NESTED_FLOAT = Scaling(
    "nested_float", 32, [_SINGLE, (torch.float8_e4m3fn, 16)], lambda a, s: (a * s / 2, None)
)

# Twice the values of a float of 4 bits, by their codes.
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `scale * value + minimum`. An integer's value is its code less `zero`."""

    name: str
    bits: int
    scaling: Scaling
    zero: int = 0
    codes: Literal["integer", "e2m1", "e4m3"] = "integer"

    @cached_property
    def _widths(self) -> list[int]:
        """Of the planes, in bits. A plane has as many words for a group."""
        return [self.bits] if self.bits in (4, 8) else [4, self.bits - 4]

    @cached_property
    def _sizes(self) -> list[int]:
        """The bytes of each field in a record, and then of its codes."""
        fields = (dtype.itemsize * count for dtype, count in self.scaling.fields)
        return [PANEL * size for size in (*fields, self.scaling.block * self.bits // 8)]

    def shape_for(self, *shape: int) -> tuple[int, ...]:
        """Of the bytes that hold a weight, or a stack of weights."""
        *stack, features, depth = shape
        return *stack, -(-features // PANEL), depth // self.scaling.block, sum(self._sizes)

    def pack(self, codes: Tensor, *fields: Tensor, out: Tensor | None = None) -> Tensor:
        """Of `codes`, a byte for each weight, and fields of [features, records, count]."""
        if out is None:
            out = codes.new_empty(self.shape_for(*codes.shape))
        body = codes if self.codes == "e4m3" else self._planes(codes.view(torch.int32))
        parts = *fields, body.view(*fields[0].shape[:2], -1)
        for values, room in zip(parts, out.split(self._sizes, -1), strict=True):
            if short := -len(values) % PANEL:
                values = F.pad(values.view(_RAW[values.itemsize]), (0, 0, 0, 0, 0, short))
            _by_feature(room, values.dtype).copy_(values.unflatten(0, (-1, PANEL)))
        return out

    def _planes(self, words: Tensor) -> Tensor:
        if self.bits == 8:
            return words
        planes, words = [], words.view(len(words), -1, _STEPS)
        for low, width in zip((0, 4), self._widths, strict=False):
            own = (words >> low) & _mask(width) if self.bits > 4 else words
            first, *others = own.unflatten(-1, (-1, width)).unbind(-2)
            for place, part in enumerate(others, 1):
                first = first.add(part, alpha=1 << (place * width))
            planes.append(first)
        return torch.cat(planes, -1) if planes[1:] else planes[0]

    def unpack(self, packed: Tensor) -> tuple[Tensor, ...]:
        """What `pack` was given, with the zeros that fill the last panel."""

        def read(part: Tensor, dtype: torch.dtype) -> Tensor:
            return _by_feature(part, dtype).contiguous().flatten(-4, -3)

        *headers, body = packed.split(self._sizes, -1)
        fields = map(read, headers, (dtype for dtype, _ in self.scaling.runs))
        codes = read(body, torch.uint8 if self.codes == "e4m3" else torch.int32)
        if self.bits < 8:
            planes = codes.unflatten(-1, (-1, self.bits)).split(self._widths, -1)
            low, *high = map(_spread, planes)
            codes = (low | high[0] << 4 if high else low).flatten(-2)
        return codes.view(torch.uint8).flatten(-2), *fields

    def values(self, codes: Tensor, *fields: Tensor) -> Tensor:
        """The weight in float32, of what `pack` takes."""
        scale, least = self.scaling.factors(*(each.float() for each in fields))
        if self.codes == "integer":
            weight = codes.float().sub_(self.zero)
        elif self.codes == "e2m1":
            weight = scale.new_tensor(E2M1)[codes.int()]
        else:
            weight = codes.view(torch.float8_e4m3fn).float()
        runs: Tensor = weight.unflatten(-1, (*scale.shape[-2:], -1)).mul_(scale[..., None])
        return (runs if least is None else runs.add_(least[..., None])).flatten(-3)

    def widen(self, packed: Tensor) -> Tensor:
        """The weight in float32, with the zeros that fill its last panel."""
        return self.values(*self.unpack(packed))


_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _mask(width: int) -> int:
    return 0x01010101 * ((1 << width) - 1)


def _spread(plane: Tensor) -> Tensor:
    width = plane.shape[-1]
    return torch.cat([(plane >> shift) & _mask(width) for shift in range(0, 8, width)], -1)


def _by_feature(part: Tensor, dtype: torch.dtype) -> Tensor:
    """A view of [panels, PANEL, records, count], of the bytes that a field has in each record."""
    return torch.unflatten(part.view(dtype), -1, (-1, PANEL)).movedim(-1, -3)


def _with_blocks(format: WeightFormat) -> tuple[WeightFormat, ...]:
    return tuple(
        replace(format, name=f"{format.name}_g{size}", scaling=replace(format.scaling, block=size))
        for size in (128, 64, 32)
    )


# Safetensors choose how many inputs share a scale. Any block that divides those will hold them, and
# the first takes the least room.
FAMILIES = {
    each.name: _with_blocks(each)
    for each in (
        WeightFormat("int4", 4, _ZEROED, zero=8),
        WeightFormat("int8", 8, _ZEROED, zero=128),
        WeightFormat("fp8", 8, _WIDE, codes="e4m3"),
        WeightFormat("nvfp4", 4, _NESTED_FLOAT, codes="e2m1"),
    )
} | {
    # Each of these holds exactly the values of the GGUF type of its name.
    each.name: (each,)
    for each in (
        WeightFormat("q4_0", 4, _SCALE, zero=8),
        WeightFormat("q5_0", 5, _SCALE, zero=16),
        WeightFormat("q8_0", 8, _SCALE, zero=128),
        WeightFormat("q4_1", 4, _AFFINE),
        WeightFormat("q5_1", 5, _AFFINE),
        WeightFormat("q4_k", 4, _NESTED_AFFINE),
        WeightFormat("q5_k", 5, _NESTED_AFFINE),
        WeightFormat("q6_k", 6, _NESTED, zero=32),
        WeightFormat("mxfp4", 4, _POWER, codes="e2m1"),
    )
}
FORMATS = {each.name: each for family in FAMILIES.values() for each in family}
