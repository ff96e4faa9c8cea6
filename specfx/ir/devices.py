"""Accelerators, and how the host's numbers reach them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The devices whose launches can be recorded and replayed, and what such a recording is called.
GRAPH_NAMES = {"cuda": "CUDA graphs", "npu": "NPU graphs"}
# A longer step keeps the device busy while its kernels are launched.
MAX_REPLAYED_TOKENS = 256
PAGED_DEVICES = ("npu",)


def graphs_on(device: torch.device) -> str:
    return GRAPH_NAMES.get(device.type, GRAPH_NAMES["cuda"])


def reads_pages(device: torch.device) -> bool:
    """Whether its attention reads whole pages, and takes each sequence's length from the host."""
    return device.type in PAGED_DEVICES


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the device's queue."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
