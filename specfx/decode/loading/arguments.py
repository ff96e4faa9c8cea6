"""What a user can ask of loading: a device, a dtype and a format for the weights."""

from dataclasses import dataclass
from typing import Any

import torch

from specfx.errors import ArgumentError, check_choice, suggest, summarise
from specfx.ir.packing import ROUNDERS

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
DTYPES = tuple(_SHORT_DTYPES.values())


@dataclass(frozen=True)
class Loading:
    """How to load a model. The meta device needs only its config, which may be a bare file."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    trust_remote_code: bool = False
    weights: str = "stored"  # or the format to which they are rounded

    @property
    def is_weightless(self) -> bool:
        return self.device == torch.device("meta")


def parse_loading(device: Any, dtype: Any, trust_remote_code: bool, weights: str) -> Loading:
    check_choice("weights", weights, ("stored", *ROUNDERS))
    return Loading(_parse_device(device), parse_dtype(dtype), trust_remote_code, weights)


def parse_dtype(dtype: Any) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    if dtype is None or name == "auto":
        return None
    if name not in DTYPES:
        raise ArgumentError(f"dtype cannot be {dtype!r}; {suggest(name, ('auto', *DTYPES))}")
    parsed: torch.dtype = getattr(torch, name)
    return parsed


def _parse_device(device: Any) -> torch.device | None:
    if device is None:
        return None
    try:
        trial = torch.zeros(1, device=device)
        trial.tolist()
    except Exception as error:  # each backend has its own way of being absent
        raise ArgumentError(f"device {device!r} cannot be used ({summarise(error)})") from error
    return trial.device
