"""Give each call of a model its own forward context. Nothing of it outlives the call."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from specfx.backend import dynamo
from specfx.ir.context import ForwardContext

_FREEZES = (
    "specfx.forward_context() was called in traced code, where one call's value would be frozen "
    "into the graph; call it from a custom op, or under torch.compiler.disable"
)

Describe = Callable[[], ForwardContext | None]

_current: ContextVar[Describe | None] = ContextVar("specfx_forward_context", default=None)


def forward_context() -> ForwardContext | None:
    """The context of the innermost model that specfx is running in this thread, if any."""
    dynamo.refuse_if_traced(_FREEZES)
    describe = _current.get()
    return describe() if describe else None


@contextmanager
def scope(describe: Describe) -> Iterator[None]:
    token = _current.set(describe)
    try:
        yield
    finally:
        _current.reset(token)


def token_dims(tensor: Tensor) -> range:
    """Ids, positions and masks hold one number per token; activations hold a row of features."""
    return range(tensor.ndim - 1 if tensor.is_floating_point() else tensor.ndim)


def tokens_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """The tokens of a call, judged by its ids or embeddings, or else by its first tensor."""
    named = [kwargs.get(name) for name in ("input_ids", "inputs_embeds")]
    given = (t for t in dynamo.tensors_in((named, args, kwargs)) if not isinstance(t, nn.Parameter))
    first = next((tensor for tensor in given if tensor.ndim), None)
    return 0 if first is None else math.prod(first.shape[dim] for dim in token_dims(first))
