"""Run a model's code at a small part of its cost, where only what depends on what matters."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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
            args = x.unflatten(-1, (-1, _FEATURES)).sum(-2), weight[:, :_FEATURES], *bias
        return func(*args, **(kwargs or {}))


def _is_wide(x: Tensor, weight: Tensor) -> bool:
    """And plain: a quantised or sparse weight may not be sliced."""
    is_plain = {type(x), type(weight)} <= {Tensor, nn.Parameter} and weight.layout == x.layout
    return is_plain and weight.shape[1:] == x.shape[-1:] and x.shape[-1] >= _WIDE
