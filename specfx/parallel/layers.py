"""The layers of a sharded model that communicate. A column-parallel layer needs only its slice."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specfx.ir import collectives


class Summed(nn.Module):
    """Holds some input features of a projection. The bias is whole, and added after the sum."""

    weight: Tensor
    bias: Tensor | None
    group_name: str
    is_transposed: bool

    def forward(self, x: Tensor) -> Tensor:
        partial = F.linear(x, self.weight.t() if self.is_transposed else self.weight)
        total: Tensor = collectives.all_reduce(partial, self.group_name)
        return total if self.bias is None else total + self.bias


class SummedResult(nn.Module):
    """Holds some hidden features of each of a mixture's experts."""

    group_name: str

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        total: Tensor = collectives.all_reduce(super().forward(*args, **kwargs), self.group_name)
        return total


class VocabularySlice(nn.Module):
    """Holds some rows of an embedding, and gives zeros for the other tokens before the sum."""

    weight: Tensor
    group_name: str
    first_token: int
    num_embeddings: int

    def forward(self, ids: Tensor) -> Tensor:
        rows, local = self.weight.shape[0], ids - self.first_token
        is_mine = (local >= 0) & (local < rows)
        # An id beyond the vocabulary must fail on every rank, and not be zeros on all.
        elsewhere = torch.where((ids >= 0) & (ids < self.num_embeddings), 0, rows)
        found = super().forward(torch.where(is_mine, local, elsewhere))
        total: Tensor = collectives.all_reduce(
            found.masked_fill(~is_mine[..., None], 0), self.group_name
        )
        return total


class GatheredHead(nn.Module):
    """Holds some rows of the output head. Every rank gets all logits."""

    group_name: str
    vocabulary: int

    def forward(self, x: Tensor) -> Tensor:
        part = super().forward(x)
        logits: Tensor = collectives.gather_features(part, self.vocabulary, self.group_name)
        return logits


def become(module: nn.Module, role: type, **attributes: Any) -> None:
    """Give a module a parallel `forward`. Its names, hooks and `isinstance` stay as they were."""
    base: type = type(module)
    module.__class__ = _combined(role, base)
    vars(module).update(attributes)


@cache
def _combined(role: type, base: type) -> type:
    return type(f"{role.__name__}{base.__name__}", (role, base), {})
