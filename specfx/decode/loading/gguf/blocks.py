"""From the blocks of GGUF's tensor types to packed weights.

A reader takes the bytes of [features, blocks, block], and gives what `WeightFormat.pack` takes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from specfx.ir.formats import FORMATS
from specfx.ir.packing import Parts, packed


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _unpacked(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold as many codes in their lowest bits, the next above, and so on."""
    runs, mask = data.unflatten(-1, (-1, 1, run)), (1 << bits) - 1
    return torch.cat([(runs >> shift) & mask for shift in range(0, 8, bits)], -2).flatten(-3)


def _plain(blocks: Tensor, halves: int, bits: int) -> Parts:
    """One or two halves; with 5 bits, a bit for each code; and then the codes' other bits."""
    fields = [_half(blocks[..., 2 * at : 2 * at + 2]) for at in range(halves)]
    if bits == 8:
        return blocks[..., 2:] ^ 128, *fields
    codes = _unpacked(blocks[..., -16:], 4, 16)
    if bits == 5:
        codes |= _unpacked(blocks[..., -20:-16], 1, 1) << 4
    return codes, *fields


def _nested_affine(blocks: Tensor, bits: int) -> Parts:
    codes = _unpacked(blocks[..., -128:], 4, 32)
    if bits == 5:
        codes |= _unpacked(blocks[..., 16:48], 1, 32) << 4
    # Of eight numbers of six bits, the last four have their top bits in the bytes of the first.
    first_scales, first_depths, last = blocks[..., 4:16].split(4, -1)
    scales, depths = (
        torch.cat([first & 63, low | first >> 6 << 4], -1)
        for first, low in ((first_scales, last & 15), (first_depths, last >> 4))
    )
    return codes, _half(blocks[..., :2]), _half(blocks[..., 2:4]), scales, depths


def _nested(blocks: Tensor) -> Parts:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], -1)
    codes = _unpacked(low, 4, 64) | _unpacked(high, 2, 32) << 4
    return codes, _half(scale), scales.view(torch.int8)


READERS: dict[str, Callable[[Tensor], Parts]] = {
    "q4_0": partial(_plain, halves=1, bits=4),
    "q5_0": partial(_plain, halves=1, bits=5),
    "q8_0": partial(_plain, halves=1, bits=8),
    "q4_1": partial(_plain, halves=2, bits=4),
    "q5_1": partial(_plain, halves=2, bits=5),
    "q4_k": partial(_nested_affine, bits=4),
    "q5_k": partial(_nested_affine, bits=5),
    "q6_k": _nested,
    "mxfp4": lambda blocks: (_unpacked(blocks[..., 1:], 4, 16), blocks[..., :1]),
}


def from_blocks(blocks: Tensor, format: str) -> Tensor:
    """Of the bytes of [..., features, blocks, block], in the GGUF type of the format's name."""
    shape = *blocks.shape[:-2], blocks.shape[-2] * FORMATS[format].scaling.block
    return packed(READERS[format], format, shape, blocks)
