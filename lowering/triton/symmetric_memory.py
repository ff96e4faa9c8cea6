"""Whether a group's ranks can write to each other's memory. They find out together, once."""

import socket
import zlib
from typing import Any
from weakref import WeakKeyDictionary

import torch

from specfx.errors import summarise
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import transport_for

_verdicts: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()


def obstacle(group: Group, device: torch.device) -> str | None:
    """A group's first call is a collective."""
    if group.handle not in _verdicts:
        _verdicts[group.handle] = _find_obstacle(group, device)
    return _verdicts[group.handle]


def _find_obstacle(group: Group, device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "the ranks are not on NVIDIA GPUs"

    def from_every_rank(number: int) -> list[int]:
        own = torch.tensor([number], device=device)
        return transport_for(own, group).all_gather(own, group.size, group).tolist()

    if not all(from_every_rank(_reaches(device, from_every_rank(_identity(device.index))))):
        return "NVLink does not join all the ranks' GPUs"
    failure = None
    try:
        # Importing it also defines the ops.
        from torch.distributed._symmetric_memory import get_symm_mem_workspace

        name: Any = group.name
        get_symm_mem_workspace(name, min_size=1 << 20)
    except (ImportError, RuntimeError) as error:
        failure = summarise(error)
    if any(from_every_rank(failure is not None)):
        return f"setting it up failed ({failure or 'on another rank'})"
    return None


def _identity(index: int) -> int:
    uuid = torch.cuda.get_device_properties(index).uuid
    return zlib.crc32(f"{socket.gethostname()} {uuid}".encode())


def _reaches(device: torch.device, identities: list[int]) -> bool:
    """PCIe will not do: the kernels signal with atomics, and would wait for ever."""
    visible = {_identity(index): index for index in range(torch.cuda.device_count())}
    peers = {visible.get(identity) for identity in identities} - {device.index}
    if not peers or None in peers:
        return not peers
    try:
        detect = torch._C._distributed_c10d._detect_dma_connectivity  # type: ignore[attr-defined]
        links = detect(torch._C._autograd.DeviceType.CUDA, "nvlink").matrix
    except RuntimeError:
        return False
    return all(links[device.index][peer] for peer in peers)
