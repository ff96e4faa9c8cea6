"""The sizes that each Triton kernel can hold in one program. None depends on the token count."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from specfx.ir import ops
from specfx.ir.graph import static_int
from specfx.lowering import operands

MAX_ROW, MAX_HEAD, MAX_GROUP, MAX_EXPERTS, MAX_TOP_K = 32768, 256, 128, 1024, 32


def _at_most(size: Any, most: int, what: str) -> str | None:
    if (known := static_int(size)) is None:
        return f"the kernel needs a fixed number of {what}"
    return None if 1 <= known <= most else f"the kernel takes 1 to {most} {what}"


def _limit_row(x: Tensor, *_: Any) -> str | None:
    return _at_most(x.shape[-1], MAX_ROW, "features")


def _limit_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> str | None:
    return (
        _at_most(key.shape[2], MAX_HEAD, "features in a head")
        or _at_most(value.shape[2], MAX_HEAD, "features in a head")
        or _at_most(query.shape[1] // key.shape[1], MAX_GROUP, "query heads for each key head")
    )


def _limit_route(logits: Tensor, _bias: Any, _scoring: str, top_k: int, *_: Any) -> str | None:
    experts = _at_most(logits.shape[-1], MAX_EXPERTS, "experts")
    return experts or _at_most(top_k, MAX_TOP_K, "choices")


def _limit_experts(_x: Tensor, _weights: Tensor, ids: Tensor, *rest: Any) -> str | None:
    return _at_most(rest[-1], MAX_EXPERTS, "experts") or _at_most(
        ids.shape[1], MAX_TOP_K, "choices"
    )


LIMITS: dict[Any, Callable[..., str | None]] = {
    ops.rms_norm: _limit_row,
    ops.add_rms_norm: _limit_row,
    ops.rope: _limit_row,
    ops.cached_attention: _limit_attention,
    ops.block_attention: _limit_attention,
    ops.moe_route: _limit_route,
    ops.moe_experts: _limit_experts,
}


def refusal(op: Any, arguments: Sequence[Any], device: str) -> str | None:
    """Why the kernel does not take these arguments, or None if it does."""
    reason = operands.refusal(op, arguments, device)
    return LIMITS[op](*arguments) if not reason and op in LIMITS else reason
