"""Run a model's code at a small part of its cost, where only what depends on what matters."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from specfx.decode.packed.layers import LazyWeight

_FEATURES = 64
_WIDE = 4 * _FEATURES


class NarrowLinears(TorchFunctionMode):
    """A wide linear layer reads only its weight's first columns, and sums its input to that width.

    Each result still depends on all features of its own row, and on no other row.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and _is_wide(*args[:2]):
            x, weight, *bias = args
            x = F.pad(x, (0, -x.shape[-1] % _FEATURES))
            args = x.unflatten(-1, (-1, _FEATURES)).sum(-2), _sliver(weight), *bias
        return func(*args, **(kwargs or {}))


def _sliver(weight: Tensor) -> Tensor:
    """Any numbers will do, so a packed weight's bytes stand for it."""
    if not isinstance(weight, LazyWeight):
        return weight[:, :_FEATURES]
    rows = weight.packed.data.reshape(-1)[: len(weight) * _FEATURES].view(-1, _FEATURES)
    return (rows.to(weight.dtype) - 128) / 2048


def _is_wide(x: Tensor, weight: Tensor) -> bool:
    """And plain: another library's quantised weight, or a sparse one, may not be sliced."""
    kinds = {Tensor, nn.Parameter, LazyWeight}
    is_plain = {type(x), type(weight)} <= kinds and weight.layout == x.layout
    return is_plain and weight.shape[1:] == x.shape[-1:] and x.shape[-1] >= _WIDE
