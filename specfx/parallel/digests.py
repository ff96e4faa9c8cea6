"""A few words that differ, almost surely, wherever two tensors differ in a single bit."""

import zlib
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor, nn

_AT_ONCE = 1 << 22  # elements, which bounds the memory for copies
_SAMPLE = 1 << 13
_FOLD = 251


def digest_of(tensor: Tensor) -> str:
    """This waits for the tensor's device."""
    return digest_of_parts([tensor], tensor.shape, tensor.dtype)


def digest_of_parts(parts: Iterable[Tensor], shape: Sequence[int], dtype: torch.dtype) -> str:
    """That of the tensor which the parts make, once they are cast and joined end to end."""
    checksum = 0
    for part in parts:
        checksum = _checksum(part, dtype, checksum)
    return f"{_type_of(shape, dtype)} with checksum {checksum:08x}"


def digest_on_host(tensor: Tensor) -> str:
    """Of a tensor on a device, only what the host knows."""
    return digest_of(tensor) if tensor.is_cpu else _type_of(tensor.shape, tensor.dtype)


def sampled_digest_of(tensor: Tensor) -> str:
    """Cheap enough for every call: a large tensor is read at evenly spaced places."""
    if tensor.numel() <= _SAMPLE:
        return digest_of(tensor)
    if not _is_plain(tensor) or not tensor.is_contiguous():
        return digest_of_parts([], tensor.shape, tensor.dtype)
    sample = tensor.detach().view(-1)[:: tensor.numel() // _SAMPLE | 1]
    return digest_of_parts([sample], tensor.shape, tensor.dtype)


def checksum_of_all(tensors: Iterable[Tensor], most_bytes: int | None = None) -> int:
    """Of whole models, as fast as their memory can be read. Or of each tensor's first bytes."""
    plain = (part.detach() for tensor in tensors for part in _plain_parts(tensor))
    flat = (_bytes_of(part)[:most_bytes] for part in plain if part.numel())
    folded = (each for part in flat for each in _folded(part))
    # Each copy to the host waits for its device.
    sums = [torch.cat([*run]).cpu() for _, run in groupby(folded, attrgetter("device"))]
    return zlib.crc32(torch.cat(sums).numpy().data) if sums else 0


def _bytes_of(tensor: Tensor) -> Tensor:
    """In the order of memory, so that a transposed weight is not copied."""
    dense = tensor if tensor.is_contiguous() else tensor.permute(tensor.dim_order()).contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def _folded(data: Tensor) -> list[Tensor]:
    """Words that lie a prime number apart are added up, so that a move shows as a change does."""
    skipped = -int(data.storage_offset()) % 8
    block = 2 * _FOLD * 8
    if (whole := max(0, len(data) - skipped) // block * block) == 0:
        return [data]
    sums = data[skipped : skipped + whole].view(torch.int64).view(2, -1, _FOLD).sum(1)
    return [data[:skipped], sums.view(-1).view(torch.uint8), data[skipped + whole :]]


def _type_of(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{' x '.join(map(str, shape)) or 'one'} {str(dtype).removeprefix('torch.')}"


def _is_plain(tensor: Tensor) -> bool:
    """Whether it has values of its own. An offloaded weight's storage is empty."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not tensor.is_meta and tensor.untyped_storage().nbytes() > 0


def _plain_parts(tensor: Tensor) -> list[Tensor]:
    """The tensor itself, or those inside it, as in a quantised weight."""
    if _is_plain(tensor):
        return [tensor]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    inner = (getattr(tensor, name) for name in names)
    return [part for each in inner if isinstance(each, Tensor) for part in _plain_parts(each)]


def _checksum(tensor: Tensor, dtype: torch.dtype, checksum: int) -> int:
    if not _is_plain(tensor):
        for part in _plain_parts(tensor):
            checksum = _checksum(part, part.dtype, checksum)
        return checksum
    for piece in tensor.detach().reshape(-1).split(_AT_ONCE):
        own = torch.empty(len(piece), dtype=dtype, device="cpu").copy_(piece)
        checksum = zlib.crc32(own.view(torch.uint8).numpy().data, checksum)
    return checksum
