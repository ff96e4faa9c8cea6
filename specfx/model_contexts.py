"""What one model knows about itself, from which each of its calls' contexts is made."""

import warnings
from functools import partial
from typing import Any

import torch

from specfx.context import Describe, is_innermost, scope
from specfx.ir.context import ForwardContext
from specfx.ir.errors import SpecfxWarning, summarise
from specfx.ir.groups import Group
from specfx.ir.transport import rows_per_rank
from specfx.options import Options
from specfx.rehearsal import rehearse


class ModelContexts:
    """Makes the contexts of one model, from its own options and what it was seen to compute."""

    def __init__(self, options: Options, spreads_experts: bool = False) -> None:
        self._role, self._declared = options.role, options.moe
        self._eager_comm = "all_reduce" if spreads_experts else None
        self._computes_experts = spreads_experts
        self._rehearsals, self._has_failed = 0, False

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
        if not (self._rehearsals or self._computes_experts or self._declared is not None):
            self._rehearse(context, call)
            # The copy got this very object, and may have kept it.
            object.__setattr__(context, "is_moe", self.is_moe)
        return context

    def before_eager_call(self, context: Describe, call: partial[Any]) -> None:
        """A rehearsal that failed may have met a cache that its call had already filled."""
        if self._rehearsals == 1 and self._has_failed:
            self._rehearse(context(), call)

    def _rehearse(self, context: ForwardContext, call: partial[Any]) -> None:
        def provisional() -> ForwardContext:
            return context

        try:
            with scope(provisional):
                run = torch.compiler.disable(rehearse)
                self._computes_experts |= run(call, partial(is_innermost, provisional))
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                warnings.warn(
                    f"specfx ({self._role}): this eager model counts as dense, since a trial "
                    f"run of a copy failed ({summarise(error)}); pass moe=True or moe=False",
                    SpecfxWarning,
                    stacklevel=2,
                )
        finally:
            self._rehearsals += 1
