"""Run code with less rounding or more, to measure how far rounding moves its results.

Some models amplify it far beyond the usual bounds, as Pythia does with its huge attention scores.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from specfx.ir import ops
from specfx.ir.formats import GROUP
from specfx.ir.report import Report
from specfx.lowering import lowering_for

_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)
_PRODUCTS = (F.linear, ops.linear, ops.gated_mlp, ops.moe_experts)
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


class InIntegers(TorchFunctionMode):
    """Rounds the inputs of each product with a packed weight to int8, as the CPU's kernels do.

    With `copies`, every projection's weights are packed first, as an int8 drafter's are.
    """

    def __init__(self, copies: bool = False) -> None:
        super().__init__()
        self._copies, self._widened = copies, WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _PRODUCTS and args and args[0].shape[-1] % GROUP == 0:
            x, *rest = args
            if any(map(self._is_packed, rest)):
                args = _through_int8(x), *rest
            elif self._copies and func in (ops.linear, ops.gated_mlp):
                args = [_through_int8(a) if at in (0, 1, 3) else a for at, a in enumerate(args)]
        result = func(*args, **(kwargs or {}))
        if func in ops.WIDENINGS:
            self._widened[result] = True
        return result

    def _is_packed(self, value: Any) -> bool:
        """In eager code, such a weight is of a class of its own."""
        is_plain = type(value) in (Tensor, nn.Parameter)
        return isinstance(value, Tensor) and (not is_plain or value in self._widened)


def _through_int8(x: Tensor) -> Tensor:
    groups: Tensor = x.float().unflatten(-1, (x.shape[-1] // GROUP, GROUP))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / scales).nan_to_num_().round_() * scales).flatten(-2).to(x.dtype)


def rounding_of(report: Report) -> InIntegers | None:
    """How a graph's kernels round beyond its dtype, if they do."""
    copies = report.reads_int8_copies
    reads_packed = any(ops.DEFINITIONS[op].name in report.kernels for op in ops.WIDENINGS)
    in_integers = lowering_for(report.lowering, torch.device("cpu")).rounds_activations
    return InIntegers(copies) if in_integers and (copies or reads_packed) else None
