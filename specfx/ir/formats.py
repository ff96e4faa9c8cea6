"""The formats of packed weights: what each holds, how to make it, and how to widen it.

A weight of [features, depth] is packed as bytes of [features / 16, depth / block, record], so it is
sliced along the same two dimensions. A record has the scales of 16 features, and then their codes,
32 inputs at a time. Codes are stored as a plane of their low four bits and a plane of the others.
In a plane, a feature's four neighbouring inputs share a 32-bit word, and the 16 features' words lie
side by side, which is the order in which integer dot products take them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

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
    fields: Sequence[tuple[torch.dtype, int]]  # how many of each kind a feature has
    factors: Callable[..., Factors]  # of the fields, in float32


_HALF, _EIGHT = (torch.float16, 1), (torch.uint8, 8)
_SCALE = Scaling("scale", 32, [_HALF], lambda scale: (scale, None))
_AFFINE = Scaling("affine", 32, [_HALF, _HALF], lambda scale, least: (scale, least))
_POWER = Scaling("power", 32, [(torch.uint8, 1)], lambda power: (torch.exp2(power - 128), None))
_NESTED = Scaling("nested", 256, [_HALF, (torch.int8, 16)], lambda a, scales: (a * scales, None))
_NESTED_AFFINE = Scaling(
    "nested_affine",
    256,
    [_HALF, _HALF, _EIGHT, _EIGHT],
    lambda a, b, scales, depths: (a * scales, -(b * depths)),
)

# Twice the values of a float of 4 bits, by their codes.
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `scale * (code - zero) + minimum`. With `is_e2m1`, a code stands for a float."""

    name: str
    bits: int
    scaling: Scaling
    zero: int = 0
    is_e2m1: bool = False

    @cached_property
    def _widths(self) -> list[int]:
        """Of the planes, in bits. A plane has as many words for a group."""
        return [4, self.bits - 4] if self.bits > 4 else [4]

    @cached_property
    def _sizes(self) -> list[int]:
        """The bytes of each field in a record, and then of its codes."""
        fields = (dtype.itemsize * count for dtype, count in self.scaling.fields)
        return [PANEL * size for size in (*fields, self.scaling.block * self.bits // 8)]

    def shape_for(self, *shape: int) -> tuple[int, ...]:
        """Of the bytes that hold a weight, or a stack of weights."""
        *stack, features, depth = shape
        return *stack, -(-features // PANEL), depth // self.scaling.block, sum(self._sizes)

    def pack(self, codes: Tensor, *fields: Tensor) -> Tensor:
        """Of `codes`, a byte for each weight, and fields of [features, records, count]."""
        words = codes.view(torch.int32).view(len(codes), -1, _STEPS)
        planes = []
        for low, width in zip((0, 4), self._widths, strict=False):
            parts = ((words >> low) & _mask(width)).unflatten(-1, (-1, width)).unbind(-2)
            planes.append(parts[0].clone())
            for place, part in enumerate(parts[1:], 1):
                planes[-1] |= part << (place * width)
        joined = torch.cat(planes, -1).view(*fields[0].shape[:2], -1)
        return torch.cat([*map(_interleaved, (*fields, joined))], -1)

    def widen(self, packed: Tensor) -> Tensor:
        """The weight in float32, with the zeros that fill its last panel."""
        *headers, body = packed.split(self._sizes, -1)
        kinds = zip(headers, self.scaling.fields, strict=True)
        scale, least = self.scaling.factors(*(_by_feature(x, kind[0]).float() for x, kind in kinds))
        planes = _by_feature(body, torch.int32).unflatten(-1, (-1, self.bits))
        words, *high = map(_spread, planes.split(self._widths, -1))
        codes = (words | high[0] << 4 if high else words).contiguous().view(torch.uint8)
        values = scale.new_tensor(E2M1)[codes.int()] if self.is_e2m1 else codes.float() - self.zero
        weight: Tensor = values.flatten(-2).unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]
        return (weight if least is None else weight + least[..., None]).flatten(-3)


def _mask(width: int) -> int:
    return 0x01010101 * ((1 << width) - 1)


def _spread(plane: Tensor) -> Tensor:
    width = plane.shape[-1]
    return torch.cat([(plane >> shift) & _mask(width) for shift in range(0, 8, width)], -1)


def _interleaved(values: Tensor) -> Tensor:
    """From [features, records, count] to the bytes of [panels, records, count, PANEL]."""
    whole = F.pad(values, (0, 0, 0, 0, 0, -len(values) % PANEL)) if len(values) % PANEL else values
    return (
        torch.unflatten(whole, 0, (-1, PANEL))
        .movedim(1, -1)
        .flatten(-2)
        .contiguous()
        .view(torch.uint8)
    )


def _by_feature(part: Tensor, dtype: torch.dtype) -> Tensor:
    values = part.clone(memory_format=torch.contiguous_format).view(dtype)
    return torch.unflatten(values, -1, (-1, PANEL)).movedim(-1, -3).flatten(-4, -3)


# Each holds exactly the values of the GGUF type of its name.
FORMATS = {
    each.name: each
    for each in (
        WeightFormat("q4_0", 4, _SCALE, zero=8),
        WeightFormat("q5_0", 5, _SCALE, zero=16),
        WeightFormat("q8_0", 8, _SCALE, zero=128),
        WeightFormat("q4_1", 4, _AFFINE),
        WeightFormat("q5_1", 5, _AFFINE),
        WeightFormat("q4_k", 4, _NESTED_AFFINE),
        WeightFormat("q5_k", 5, _NESTED_AFFINE),
        WeightFormat("q6_k", 6, _NESTED, zero=32),
        WeightFormat("mxfp4", 4, _POWER, is_e2m1=True),
    )
}
