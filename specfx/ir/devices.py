"""Bring the host's numbers to a device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the device's queue."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
