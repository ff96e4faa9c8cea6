"""Long pieces of prompts go to PyTorch's flash attention.

Its mask does not hide a NaN, so our own kernel then computes anew each tile that has one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specfx.ir.devices import MAX_REPLAYED_TOKENS
from specfx.ir.graph import aten, static_int
from specfx.ir.ops.attention import runs_of

MIN_TOKENS = 128  # of one sequence; fewer do not repay a call of their own
_MAX_FEATURES = 256


def is_available(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and not torch.version.hip


def takes(query: Tensor, key_cache: Tensor, value_cache: Tensor, **rest: Any) -> bool:
    """Of `cached_attention`'s operands. A window is the one variation that it has."""
    depth = static_int(query.shape[-1]) or 0
    return (
        query.dtype in (torch.bfloat16, torch.float16)
        and depth in range(8, _MAX_FEATURES + 1, 8)
        and all(static_int(each.shape[-1]) == depth for each in (key_cache, value_cache))
        and all(rest[name] is None for name in ("sinks", "slopes", "chosen"))
        and not any(rest[name] for name in ("softcap", "is_chunked", "ring"))
    )


def prompts_in(starts: Tensor, positions: Tensor) -> list[int]:
    """For each long piece: its first token, its number of tokens, its first slot, and its end.

    All layers share this one wait for the device. A step that may be replayed has none.
    """
    is_captured = starts.is_cuda and torch.cuda.is_current_stream_capturing()
    if len(starts) <= MAX_REPLAYED_TOKENS or is_captured:
        return []
    found = list[int]()
    for tokens, start, own in runs_of(*torch.stack([starts, positions]).cpu()):
        is_a_piece = min(start, own[0]) >= 0 and own == [*range(own[0], own[-1] + 1)]
        if is_a_piece and len(own) >= MIN_TOKENS:
            found += tokens.start, len(own), start, start + own[-1] + 1
    return found


def attend(
    query: Tensor, caches: Sequence[Tensor], prompts: Sequence[int], scale: float, window: int
) -> Tensor | None:
    """With NaN for the tokens that are in none of the `prompts`. None if it can read no cache."""
    pieces = [prompts[at : at + 4] for at in range(0, len(prompts), 4)]
    pieces = [piece for piece in pieces if piece[-1] <= caches[0].shape[1]]
    if not (pieces and all(each.is_contiguous() for each in caches)):
        return None

    def of_piece(first: int, count: int, start: int, end: int) -> Tensor:
        keys, values = (each[:, start:end].transpose(0, 1) for each in caches)
        return _flash(query[first : first + count].contiguous(), keys, values, scale, window)

    if pieces[0][1] == len(query):
        return of_piece(*pieces[0])
    out = query.new_full(query.shape, torch.nan)
    for first, count, *slots in pieces:
        out[first : first + count] = of_piece(first, count, *slots)
    return out


def _flash(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
    """The last query sees the last key, so a piece may follow on from earlier ones.

    `scaled_dot_product_attention` has no window, and `varlen_attn` had no grouped queries.
    """
    operands = query[None], keys[None], values[None], None, None, len(query), len(keys)
    left = window - 1 if 0 < window < len(keys) else -1
    out: Tensor = aten._flash_attention_forward(
        *operands, 0.0, False, False, scale=scale, window_size_left=left, window_size_right=0
    )[0]
    return out[0]
