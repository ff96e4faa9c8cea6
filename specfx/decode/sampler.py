"""`specfx.sample` and `specfx.filter_logits`: check the arguments, and run the op."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from specfx.errors import ArgumentError, check_choice
from specfx.ir import ops
from specfx.ir.devices import upload
from specfx.ir.sampling import BAD_ROW, MAX_VOCABULARY, RANGES
from specfx.lowering.direct import ON_KERNEL
from specfx.options import LOWERING_NAMES

MAX_STREAM = 2**31 - 1

_WIDE_ENOUGH = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
INTEGER_SETTINGS = ("top_k", "seed", "position")
_RANGES = RANGES | {"seed": "an integer of up to 64 bits", "position": "an integer of at least 0"}
_BOUNDS = {
    "temperature": (0, math.nextafter(math.inf, 0)),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "seed": (-(2**63), 2**64 - 1),
    "position": (0, 2**63 - 1),
}


def sample(
    logits: Tensor,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: Any = None,
    position: Any = 0,
    *,
    stream: int = 0,
    check: bool = False,
    lowering: str = "auto",
) -> Tensor:
    """One token id for each row of `logits`, [rows, vocabulary], without sorting.

    Temperature, top-k, top-p and min-p apply in that order. Each of them, `seed` and `position` is
    a number or one for each row. A row's token depends only on its own values and on `stream`.
    A row with NaN or no finite logit gives -1, or raises with `check`, which waits for the device.
    """
    wide = _checked(logits)
    if type(stream) is not int or not 0 <= stream <= MAX_STREAM:
        raise ArgumentError(f"stream must be an integer from 0 to {MAX_STREAM}, not {stream!r}")
    if seed is None:
        seed = torch.randint(2**63 - 1, wide.shape[:1], device=wide.device)
    settings = _per_row(
        wide,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        position=position,
    )
    tokens = _run(ops.sample, [wide, *settings], (stream,), lowering)
    if check and (bad := (tokens == BAD_ROW).nonzero().flatten().tolist()):
        raise ArgumentError(f"row {bad[0]} of the logits has a NaN, or no finite value")
    return tokens


def filter_logits(
    logits: Tensor,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    *,
    temperature: Any = 1.0,
    lowering: str = "auto",
) -> Tensor:
    """A copy of `logits` with -inf outside the set that `sample` draws from.

    Kept logits are not divided by `temperature`. A row with NaN or no finite logit is unchanged.
    """
    wide = _checked(logits)
    settings = _per_row(wide, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    if wide.dtype != logits.dtype and not torch.tensor(-math.inf).to(logits.dtype).float().isinf():
        raise ArgumentError(f"{logits.dtype} has no -inf to filter with; convert the logits first")
    return _run(ops.filter_logits, [wide, *settings], (False, False), lowering).to(logits.dtype)


def top_k_with_ties(logits: Tensor, top_k: list[int]) -> Tensor:
    """transformers' top-k, which keeps every logit that equals the k-th."""
    settings = _per_row(logits, temperature=1.0, top_k=top_k, top_p=1.0, min_p=0.0)
    return _run(ops.filter_logits, [logits, *settings], (True, False), "auto")


def _run(op: Any, tensors: list[Tensor], constants: tuple[Any, ...], lowering: str) -> Tensor:
    check_choice("lowering", lowering, LOWERING_NAMES)
    if lowering == "reference":
        result: Tensor = op(*tensors, *constants)
    else:
        result = ON_KERNEL[op](*tensors, *constants, lowering)
    return result


def _checked(logits: Any) -> Tensor:
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        kind = getattr(logits, "dtype", type(logits).__name__)
        raise ArgumentError(f"logits must be a floating-point tensor, not {kind}")
    if hasattr(logits, "placements"):
        raise ArgumentError("logits must be whole, and not a DTensor; pass logits.full_tensor()")
    if logits.ndim != 2 or not 1 <= logits.shape[1] <= MAX_VOCABULARY:
        raise ArgumentError(
            f"logits must be [rows, vocabulary], of 1 to {MAX_VOCABULARY} tokens, "
            f"not {list(logits.shape)}"
        )
    plain: Tensor = logits.detach() if logits.requires_grad else logits
    return plain.resolve_neg() if plain.dtype in _WIDE_ENOUGH else plain.float()


def checked_setting(name: str, value: Any) -> Any:
    """One number, as the ops take it."""
    least, most = _BOUNDS[name]
    kinds: Any = (int, Integral) if name in INTEGER_SETTINGS else (int, float, Real)
    if not isinstance(value, kinds) or isinstance(value, bool) or not least <= value <= most:
        whole = "an integer of " if name == "top_k" else ""
        raise ArgumentError(f"{name} must be {whole}{_RANGES[name]}, not {value!r}")
    if name == "seed":
        return int(value) - 2**64 if value >= 2**63 else int(value)
    return min(int(value), 2**63 - 1) if name in INTEGER_SETTINGS else float(value)


def _per_row(logits: Tensor, **settings: Any) -> list[Tensor]:
    return [_column(name, value, logits) for name, value in settings.items()]


def _column(name: str, value: Any, logits: Tensor) -> Tensor:
    rows, dtype = logits.shape[0], torch.int64 if name in INTEGER_SETTINGS else torch.float64
    if not isinstance(value, int | float | Tensor) and hasattr(value, "tolist"):  # as NumPy's have
        value = value.tolist()
    if isinstance(value, Tensor):
        is_fractional = name in INTEGER_SETTINGS and value.is_floating_point()
        if is_fractional or value.is_complex() or value.dtype == torch.bool:
            raise ArgumentError(f"{name} cannot be a tensor of {value.dtype}")
        column = value.detach().to(logits.device, dtype)
    elif isinstance(value, list | tuple | range):
        numbers = [checked_setting(name, each) for each in value]
        column = upload(numbers, logits.device, dtype)
    elif name not in INTEGER_SETTINGS:
        # As a sum, since Dynamo would compile `full` anew for each float.
        column = torch.zeros((), dtype=dtype, device=logits.device) + checked_setting(name, value)
    else:
        return torch.full((rows,), checked_setting(name, value), dtype=dtype, device=logits.device)
    if column.ndim > 1 or (column.ndim and column.shape[0] != rows):
        raise ArgumentError(
            f"{name} must be one value, or one for each of the {rows} rows, "
            f"not {list(column.shape)} values"
        )
    return column.expand(rows)
