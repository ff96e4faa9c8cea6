"""Give each call of a model its own forward context. Nothing of it outlives the call."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from specfx import dynamo
from specfx.ir.context import ForwardContext
from specfx.ir.errors import SpecfxWarning, summarise
from specfx.ir.groups import Group
from specfx.ir.transport import rows_per_rank
from specfx.options import Options
from specfx.rehearsal import rehearse

_FREEZES = (
    "specfx.forward_context() was called in traced code, where one call's value would be frozen "
    "into the graph; call it from a custom op, or under torch.compiler.disable"
)

Describe = Callable[[], ForwardContext]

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


class ModelContexts:
    """Makes the contexts of one model, from its own options and what it was seen to compute."""

    def __init__(self, options: Options, spreads_experts: bool = False) -> None:
        self._role, self._declared = options.role, options.moe
        self._eager_comm = "all_reduce" if spreads_experts else None
        self._computes_experts = spreads_experts
        self._is_rehearsed = False

    @property
    def is_moe(self) -> bool:
        return self._computes_experts if self._declared is None else self._declared

    def classify_graph(self, computes_experts: bool) -> bool:
        """Whether one of the model's graphs counts as MoE. If any does, so does the model."""
        self._computes_experts |= computes_experts
        return computes_experts if self._declared is None else self._declared

    def of_graph(
        self, tokens: int, group: Group | None, sharded: bool = False, moe_comm: str | None = None
    ) -> ForwardContext:
        padded = rows_per_rank(tokens, group.size) * group.size if group and sharded else tokens
        name = group.name if group else None
        return ForwardContext(self._role, self.is_moe, tokens, padded, sharded, moe_comm, name)

    def of_eager_code(self, tokens: int, group: Group | None) -> ForwardContext:
        return self.of_graph(tokens, group, moe_comm=self._eager_comm)

    def of_eager_model(
        self, tokens: int, group: Group | None, call: partial[Any]
    ) -> ForwardContext:
        """With no graph to go by, a copy of `call` is run to see its ops, when first needed."""
        context = self.of_eager_code(tokens, group)
        if self._is_rehearsed or self._computes_experts or self._declared is not None:
            return context

        def provisional() -> ForwardContext:
            return context

        try:
            with scope(provisional):
                found = torch.compiler.disable(rehearse)(
                    call, lambda: _current.get() is provisional
                )
            self._computes_experts |= found
        except Exception as error:
            warnings.warn(
                f"specfx ({self._role}): this eager model counts as dense, since a trial run of a "
                f"copy failed ({summarise(error)}); say what it is with moe=True or moe=False",
                SpecfxWarning,
                stacklevel=2,
            )
        self._is_rehearsed = True
        object.__setattr__(context, "is_moe", self.is_moe)  # also for a copy that kept it
        return context
