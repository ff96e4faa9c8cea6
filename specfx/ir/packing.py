"""Make a packed weight a few panels at a time, of any codes or by rounding a plain weight."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from specfx.ir.formats import FORMATS, GROUP, PANEL

_ELEMENTS_AT_ONCE = 1 << 20  # so that the intermediates stay in the processor's cache

Parts = tuple[Tensor, ...]  # the codes, and then the fields


class Packed(NamedTuple):
    """The operands of `widen`."""

    data: Tensor
    format: str
    features: int
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        depth = self.data.shape[-2] * FORMATS[self.format].scaling.block
        return *self.data.shape[:-3], self.features, depth


class Rows(NamedTuple):
    """The operands of `widen_rows`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        *rest, width = self.codes.shape
        return *rest, 2 * width if self.codes.dtype == torch.uint8 else width


def packed(
    read: Callable[..., Parts], format: str, shape: tuple[int, ...], *sources: Tensor
) -> Tensor:
    """`read` takes the same few features of each source, and gives their parts."""
    data = torch.empty(FORMATS[format].shape_for(*shape), dtype=torch.uint8, device="cpu")
    panels = max(1, _ELEMENTS_AT_ONCE // (PANEL * shape[-1]))
    for whole, *matrices in zip(data, *sources, strict=True) if shape[2:] else [(data, *sources)]:
        pieces = (matrix.split(panels * PANEL) for matrix in matrices)
        for room, *rows in zip(whole.split(panels), *pieces, strict=True):
            codes, *fields = read(*rows)
            FORMATS[format].pack(codes.flatten(1).contiguous(), *fields, out=room)
    return data


def _inverse(scale: Tensor) -> Tensor:
    return scale.reciprocal().masked_fill_(scale == 0, 0)


def _round_q8_0(weight: Tensor) -> Parts:
    groups = weight.float().unflatten(-1, (-1, GROUP))
    scale = groups.abs().amax(-1, keepdim=True) / 127
    steps = groups * _inverse(scale)
    # Ties go away from zero. The sum of a half would itself be rounded.
    codes = steps.trunc().add_(steps.frac_().mul_(2).trunc_())
    return codes.add_(128).to(torch.uint8), scale.half()


def _round_q4_0(weight: Tensor) -> Parts:
    groups = weight.float().unflatten(-1, (-1, GROUP))
    scale = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    return (groups * _inverse(scale)).add_(8.5).clamp_(max=15).to(torch.uint8), scale.half()


# They round as llama.cpp's quantiser does.
ROUNDERS: dict[str, Callable[[Tensor], Parts]] = {"q8_0": _round_q8_0, "q4_0": _round_q4_0}


def rounded(weight: Tensor, format: str, dtype: torch.dtype) -> Packed:
    data = packed(ROUNDERS[format], format, tuple(weight.shape), weight)
    return Packed(data, format, weight.shape[-2], dtype)
