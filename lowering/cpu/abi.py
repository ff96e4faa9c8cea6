"""Kernel calls as the bytes that csrc/call.h describes."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

MAX_DIMS, MAX_OPERANDS, MAX_SCALARS = 5, 8, 6
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
SCORINGS = ("softmax", "sigmoid", "chosen_softmax")
POINTWISE = ("cast", "add", "mul", "sigmoid")

_HEADER = struct.Struct(f"=q{MAX_SCALARS}d")
_OPERAND = struct.Struct(f"={3 + 2 * MAX_DIMS}q")
_ABSENT = _OPERAND.pack(-1, 0, 0, *[1] * 2 * MAX_DIMS)


class Kernel(IntEnum):
    LINEAR = 0
    GATED_MLP = 1
    RMS_NORM = 2
    ADD_RMS_NORM = 3
    ROPE = 4
    WRITE_CACHE = 5
    ATTEND = 6
    ROUTE = 7
    EXPERTS_UP = 8
    EXPERTS_DOWN = 9
    MIX_EXPERTS = 10
    POINTWISE = 11
    FILTER_LOGITS = 12
    SAMPLE = 13
    LINEAR_INT8 = 14
    GATED_MLP_INT8 = 15


class Status(IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    BAD_SLOT = 2
    BAD_SETTING = 3  # and up, one for each of a sampler's settings


@dataclass(frozen=True)
class Call:
    """Operands are meta tensors. The first gives the dtype, and is empty if there is no work."""

    kernel: Kernel
    first: Tensor
    others: Sequence[Tensor | None]
    scalars: Sequence[float] = ()

    @property
    def operands(self) -> list[Tensor | None]:
        return [self.first, *self.others]


def encode(call: Call, locate: Callable[[Tensor], tuple[int, int]]) -> bytes:
    """`locate` gives a tensor's storage as the index of a base address and bytes from there."""
    scalars = [*call.scalars, *[0.0] * (MAX_SCALARS - len(call.scalars))]
    parts = [_HEADER.pack(call.kernel, *scalars)]
    for operand in call.operands:
        if operand is None:
            parts.append(_ABSENT)
            continue
        base, offset = locate(operand)
        offset += int(operand.storage_offset()) * operand.element_size()
        padding = [1] * (MAX_DIMS - operand.ndim)
        # Any stride is valid for a size of 1. The kernels expect the one that looks contiguous.
        strides = [s if n > 1 else 1 for n, s in zip(operand.shape, operand.stride(), strict=True)]
        layout = *padding, *operand.shape, *padding, *strides
        dtype = _DTYPES.index(operand.dtype) if operand.is_floating_point() else -1
        parts.append(_OPERAND.pack(base, offset, dtype, *layout))
    return b"".join(parts) + _ABSENT * (MAX_OPERANDS - len(call.operands))
