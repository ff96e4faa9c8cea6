"""The sizes that each Triton kernel can hold in one program. None depends on the token count."""

from typing import Any

import torch
from torch import Tensor

from specfx.ir.graph import static_int
from specfx.lowering.packed import limit_groups

MAX_ROW, MAX_HEAD, MAX_GROUP, MAX_EXPERTS, MAX_TOP_K = 32768, 512, 128, 1024, 32
MAX_KEY, MAX_STATE_DEPTH = MAX_HEAD + 64, 256  # a latent has a rotary part too


def _at_most(size: Any, most: int, what: str) -> str | None:
    if (known := static_int(size)) is None:
        return f"the kernel needs a fixed number of {what}"
    return None if 1 <= known <= most else f"the kernel takes 1 to {most} {what}"


def row(x: Tensor, **_: Any) -> str | None:
    return _at_most(x.shape[-1], MAX_ROW, "features")


def packed(packed: Tensor, **_: Any) -> str | None:
    return None if packed.is_contiguous() else "its records must be contiguous"


def rows(codes: Tensor, scales: Tensor, **_: Any) -> str | None:
    if codes.dtype != torch.int8 or codes.ndim != 2:
        return "the kernel takes one matrix, with a byte for each code"
    return limit_groups(codes.shape[-1], scales.shape[-1])


def attention(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> str | None:
    return (
        _at_most(key.shape[2], MAX_KEY, "features in a key")
        or _at_most(value.shape[2], MAX_HEAD, "features in a head")
        or _at_most(query.shape[1] // key.shape[1], MAX_GROUP, "query heads for each key head")
    )


def indexer(query: Tensor, **_: Any) -> str | None:
    heads = _at_most(query.shape[1], MAX_GROUP, "heads")
    return heads or _at_most(query.shape[2], MAX_STATE_DEPTH, "features in a key")


def recurrence(key: Tensor, **_: Any) -> str | None:
    return _at_most(key.shape[2], MAX_STATE_DEPTH, "features in a key")


def route(logits: Tensor, top_k: int, **_: Any) -> str | None:
    return _choices(logits.shape[-1], top_k)


def experts(ids: Tensor, num_experts: int, **_: Any) -> str | None:
    return _choices(num_experts, ids.shape[1])


def _choices(experts: Any, top_k: Any) -> str | None:
    return _at_most(experts, MAX_EXPERTS, "experts") or _at_most(top_k, MAX_TOP_K, "choices")
