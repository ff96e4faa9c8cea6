"""Join the group that `launch` or torchrun has described in the environment."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from specfx.errors import ArgumentError, RankError, summarise


def local_device(device: str | None) -> torch.device:
    """Each rank of a host takes the accelerator with its number."""
    try:
        parsed = torch.device(device or "cpu")
        if parsed.type == "cpu":
            return parsed
        if parsed.index is not None:
            raise ArgumentError(f"each rank picks its own device: give {parsed.type!r} alone")
        parsed = torch.device(parsed.type, int(os.environ.get("LOCAL_RANK", 0)))
        torch.get_device_module(parsed).set_device(parsed)
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise ArgumentError(f"device {device!r} cannot be used ({summarise(error)})") from error
    return parsed


def join(device: str | None, timeout: float, address: str = "env://") -> None:
    """With the device's own backend: gloo, NCCL or HCCL."""
    backend = dist.get_default_backend_for_device(local_device(device))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        dist.init_process_group(
            backend, address, timedelta(seconds=timeout), world_size=size, rank=rank
        )
    except (RuntimeError, ValueError) as error:
        raise RankError(f"rank {rank} could not meet the others ({summarise(error)})") from error
