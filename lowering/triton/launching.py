"""What a kernel is launched on, and how."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

IS_INTERPRETED: bool = triton.knobs.runtime.interpret


@dataclass(frozen=True)
class Chip:
    processors: int
    shared_bytes: int  # for one program
    overlaps_launches: bool  # programmatic dependent launch, from sm_90 on

    def stages(self, wanted: int, stage_bytes: int, other_bytes: int = 0) -> int:
        """How deep a pipeline of loads its shared memory holds."""
        return max(1, min(wanted, (self.shared_bytes - other_bytes) // stage_bytes))


@cache
def chip_of(device: torch.device) -> Chip:
    if IS_INTERPRETED:  # few processors, since programs run one by one
        return Chip(processors=4, shared_bytes=1 << 17, overlaps_launches=False)
    facts = triton.runtime.driver.active.utils.get_device_properties(device.index)
    overlaps = not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)
    return Chip(facts["multiprocessor_count"], facts["max_shared_mem"], overlaps)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    """Every kernel takes OVERLAPS, and passes it to `elements.begin` before it touches memory."""
    if not all(grid):
        return
    device = next(each.device for each in arguments if isinstance(each, Tensor))
    if chip_of(device).overlaps_launches:
        kernel[grid](*_strided(arguments), **settings, OVERLAPS=True, launch_pdl=True)
    else:
        kernel[grid](*_strided(arguments), **settings, OVERLAPS=False)


def _strided(argument: Any) -> Any:
    """Kernels take each tensor as its address, then its strides."""
    if isinstance(argument, (tuple, list)):
        return tuple(map(_strided, argument))
    return (argument, *argument.stride()) if isinstance(argument, Tensor) else argument


def constants(*numbers: float | str) -> tuple[Any, ...]:
    """A tuple whose members a kernel can use as sizes."""
    return tuple(map(triton.language.constexpr, numbers))


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


# Triton's own two go through its constexpr wrappers, which cost microseconds a call.
def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << max(size - 1, 0).bit_length())
