"""Run code with less rounding or more, to measure how far rounding moves its results.

Some models amplify it far beyond the usual bounds, as Pythia does with its huge attention scores.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from specfx.ir import ops

_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)
_JITTER = 32 * torch.finfo(torch.float32).eps  # a long sum rounds many times


def jittered(operands: list[Any], seed: int) -> Iterator[Any]:
    """Each as far off as a sum in float32 may be. Kernels sum in that, whatever their dtype."""
    generator = torch.Generator().manual_seed(seed)
    for value in operands:
        if isinstance(value, Tensor) and value.dtype in _FLOATS:
            draws = torch.randn(value.shape, generator=generator)
            yield value * draws.mul_(_JITTER).add_(1).to(value.device)
        else:
            yield value


class Widened(TorchFunctionMode):
    """Computes in a wider dtype than `dtype`. It widens one op's operands at a time."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._wide = torch.float32 if dtype in _HALVES else torch.float64

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # such as a weight's shape
            return func(*args)
        wide = torch.float32 if "grouped_mm" in name else self._wide  # it has no float64

        def widened(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype in _FLOATS:
                return value.to(wide)
            return wide if isinstance(value, torch.dtype) and value in _FLOATS else value

        keywords = {key: map_aggregate(value, widened) for key, value in (kwargs or {}).items()}
        return func(*(map_aggregate(value, widened) for value in args), **keywords)


class Int8Weights(TorchFunctionMode):
    """Rounds each projection's weights to 8 bits, with a scale for each row."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (ops.linear, ops.gated_mlp):
            args = [
                _rounded(value) if place in (1, 3) else value for place, value in enumerate(args)
            ]
        return func(*args, **(kwargs or {}))


def _rounded(weight: Tensor) -> Tensor:
    if not weight.numel():
        return weight
    scales = weight.abs().amax(1, keepdim=True).float() / 127
    return ((weight / scales).nan_to_num_().round_() * scales).to(weight.dtype)
