"""The safe pieces for hand-written sequence parallelism. They work eagerly and compiled."""

from typing import Any

from torch import SymInt, Tensor

from specfx.errors import ArgumentError
from specfx.ir.comm import collectives
from specfx.parallel.meshes import group_name


def split_tokens(x: Tensor, group: Any = None) -> Tensor:
    """This rank's ceil(T / W) tokens of a replicated `x`, as a copy that ends in zeros if short.

    Every dimension but the last counts as tokens, and they are flattened. A one-dimensional `x`
    holds one number for each token. No rank communicates.
    """
    if x.ndim == 0:
        raise ArgumentError("split_tokens needs a dimension of tokens, and this tensor has none")
    shard: Tensor = collectives.split_tokens(x, max(x.ndim - 1, 1), group_name(group))
    return shard


def gather_tokens(x: Tensor, num_tokens: int, group: Any = None) -> Tensor:
    """All ranks' shards as `num_tokens` rows, without their padding."""
    if x.ndim == 0:
        raise ArgumentError("gather_tokens needs a dimension of tokens, and this tensor has none")
    if not isinstance(num_tokens, (int, SymInt)):
        raise ArgumentError(f"num_tokens must be an integer, not {num_tokens!r}")
    whole: Tensor = collectives.gather_tokens(x, [num_tokens], group_name(group))
    return whole
