"""Follow the scores that a model's own code computes from its cached keys.

transformers has no extension point for a sparse indexer, nor for the attention of models with
ALiBi. But their keys come from the cache, and specfx's gives them stand-ins. Those compute nothing:
they note what is done to them, and refuse whatever is not a known step of either.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specfx.decode.steps.overrides import in_this_thread
from specfx.errors import SpecfxError

BY_HAND = "it computes attention by hand, in a way that specfx cannot follow"


class StandIn:
    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.__name__) not in _STEPS:
            raise SpecfxError(f"{BY_HAND} (it calls {name})")
        return _STEPS[name](*args, **(kwargs or {}))


class Cached(StandIn):
    """All of a sequence's keys or values. It holds those of the step, in the same shape."""

    def __init__(self, own: Tensor) -> None:
        self.own, self.shape, self.dtype = own, own.shape, own.dtype

    def transpose(self, first: int, second: int) -> "Cached":
        return Cached(self.own.transpose(first, second))

    def reshape(self, *shape: Any) -> "Cached":
        return Cached(self.own.reshape(*shape))

    def unsqueeze(self, dim: int) -> "Cached":
        return Cached(self.own.unsqueeze(dim))

    def float(self) -> "Cached":
        return self  # scores are summed in float32 anyway


class _Scores(StandIn):
    """`scale * query @ keys + bias`, perhaps masked, and then put through `function`."""

    def __init__(self, query: Tensor, keys: Tensor, leading: Any) -> None:
        self.query, self.keys, self.leading = query, keys, leading
        self.scale: Any = 1.0
        self.bias: Any = None
        self.mask: Any = None
        self.function = ""

    def _but(self, **changes: Any) -> "_Scores":
        new = _Scores(self.query, self.keys, self.leading)
        for name in ("scale", "bias", "mask", "function"):
            setattr(new, name, changes.get(name, getattr(self, name)))
        return new

    def __mul__(self, factor: Any) -> "_Scores":
        _require(isinstance(factor, int | float) and factor > 0)
        _require(self.bias is None and not self.function)
        return self._but(scale=self.scale * factor)

    def __add__(self, term: Any) -> "_Scores":
        if not isinstance(term, Tensor):
            return self.masked_fill(term, -torch.inf)
        _require(self.bias is None and not self.function)
        return self._but(bias=term)

    def masked_fill(self, mask: Any, value: Any) -> "_Scores":
        _require(self.mask is None and not self.function and value < -1e4)
        return self._but(mask=mask)

    def view(self, *shape: Any) -> "_Scores":
        """Only with or without the batch of one."""
        _require(shape[-1] == -1 and (len(shape) == 3 or shape[0] == 1))
        _require(shape[-3] == self.leading[-1] and shape[-2] == self.query.shape[-2])
        new = self._but()
        new.leading = shape[:-2]
        return new

    def to(self, dtype: torch.dtype) -> "_Scores":
        return self

    def float(self) -> "_Scores":
        return self

    def through(self, function: str) -> "_Scores":
        _require(not self.function)
        return self._but(function=function)


class _Ranked(StandIn):
    """An indexer's final scores. What transformers picks by them is not used, so one will do."""

    def __init__(self, weights: Tensor) -> None:
        self._one = weights.new_zeros((1, weights.shape[0], 1))
        self.shape, self.device = self._one.shape, weights.device

    def squeeze(self, dim: int) -> "_Ranked":
        return self

    def masked_fill(self, mask: Tensor, value: Any) -> Tensor:
        return self._one.masked_fill(mask, value)


def _require(condition: Any) -> None:
    if not condition:
        raise SpecfxError(BY_HAND)


def _matmul(left: Any, right: Any) -> Any:
    if isinstance(left, Tensor) and isinstance(right, Cached):
        return _Scores(left, right.own.transpose(-1, -2), left.shape[:-2])
    if isinstance(left, Tensor):
        return _rank(left, right)
    _require(isinstance(left, _Scores) and isinstance(right, Cached) and left.function == "softmax")
    query, key, value = (x if x.ndim == 4 else x[None] for x in (left.query, left.keys, right.own))
    settings = {"scaling": left.scale, "alibi": left.bias}
    out = in_this_thread.step.attend(None, query, key, value, left.mask, settings).transpose(1, 2)
    return out if len(left.leading) == 2 else out[0]


def _rank(weights: Tensor, scores: _Scores) -> _Ranked:
    """The query is [1, tokens, heads, features], and a positive scale changes no order."""
    _require(scores.function == "relu" and scores.bias is None and scores.mask is None)
    _require(scores.query.ndim == 4 and scores.keys.shape[:2] == (1, 1) and weights.shape[2] == 1)
    key, own = scores.keys[0].transpose(0, 1), weights[0, :, 0]
    in_this_thread.step.ranking = scores.query[0].to(key.dtype), key, own
    return _Ranked(own)


def _baddbmm(bias: Tensor, batch1: Any, batch2: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    return _matmul(batch1, batch2) * alpha + bias * beta


def _softmax(scores: _Scores, dim: int, **_: Any) -> _Scores:
    _require(dim == -1)
    return scores.through("softmax")


def _dropout(scores: _Scores, p: Any, training: bool, inplace: bool = False) -> _Scores:
    _require(not training)
    return scores


def _add(left: Any, right: Any) -> _Scores:
    """Dynamo calls this for a sum with a tensor, with the tensor first."""
    scores: _Scores = right if isinstance(left, Tensor) else left
    return scores.__add__(left if scores is right else right)


# By name, since torch has each as a function and as a method.
_STEPS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "bmm": _matmul,
    "baddbmm": _baddbmm,
    "add": _add,
    "softmax": _softmax,
    "dropout": _dropout,
    "relu": lambda scores, **_: scores.through("relu"),
}
