"""A packed weight in a graph.

`widen` gives it as a plain matrix, so every op that takes a weight takes a packed one, and no pass
needs a rule for a format. A lowering that can read the format never makes that matrix.
"""

from typing import Any

import torch
from torch import Tensor

from specfx.ir.formats import FORMATS
from specfx.ir.ops.definition import DTYPES, OpDef, define, misfit, misfit_if


def _widen(packed: Tensor, format: str, features: int, dtype: torch.dtype) -> Tensor:
    """The weight of [..., features, depth] that `packed` holds in one of `FORMATS`."""
    return FORMATS[format].widen(packed)[..., :features, :].to(dtype).contiguous()


def _fake_widen(packed: Tensor, format: str, features: int, dtype: torch.dtype) -> Tensor:
    depth = packed.shape[-2] * FORMATS[format].scaling.block
    return packed.new_empty((*packed.shape[:-3], features, depth), dtype=dtype)


def _check_widen(**operands: Any) -> str | None:
    if operands["dtype"] not in DTYPES:
        return f"there is no kernel for {operands['dtype']}"
    expected = FORMATS[operands["format"]].shape_for(*_fake_widen(**operands).shape)
    return misfit_if(misfit(operands["packed"], *expected))


widen = define(OpDef(_widen, _fake_widen, _check_widen, {"packed": [torch.uint8]}))
