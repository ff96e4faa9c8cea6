"""Kernels read by address, and a tensor may have lost its memory, as offloaded weights have."""

from collections.abc import Iterable, Sequence
from operator import le

from torch import Tensor, UntypedStorage

from specfx.ir.shapes import span_of


def extent_of(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return span_of(tensor) * tensor.itemsize if tensor.numel() else 0


def require_memory(tensors: Iterable[Tensor]) -> None:
    """Raise as eager mode does, unless each tensor lies within its storage."""
    for tensor in tensors:
        tensor.as_strided(tensor.shape, tensor.stride())  # a view checks its bounds
        if tensor.numel() and not tensor.data_ptr():
            raise RuntimeError(f"a tensor of {list(tensor.shape)} elements has no memory")


class Bounds:
    """`require_memory` for tensors of known sizes and strides, in a small part of the time."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._offsets = [*map(Tensor.storage_offset, tensors)]
        self._ends = [int(t.storage_offset()) * t.itemsize + extent_of(t) for t in tensors]

    def check(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> None:
        sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        is_as_known = [*map(Tensor.storage_offset, tensors)] == self._offsets
        if not (is_as_known and all(map(le, self._ends, sizes)) and all(addresses)):
            require_memory(tensors)
