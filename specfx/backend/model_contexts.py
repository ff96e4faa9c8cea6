"""What one model knows about itself, from which each of its calls' contexts is made."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import rows_per_rank
from specfx.ir.context import ForwardContext
from specfx.options import Options
from specfx.parallel.sharding.layers import is_stacked_experts, spreads_experts


class ModelContexts:
    """Makes the contexts of one model, from its own options and what it was seen to compute."""

    def __init__(self, options: Options, model: Any = None) -> None:
        self._role, self._declared, self._model = options.role, options.moe, model
        self._computes_experts = spreads_experts(model)
        self._eager_comm = "all_reduce" if self._computes_experts else None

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
        """No graph shows what this code computes, so the model's modules count too."""
        context = self.of_graph(tokens, group, moe_comm=self._eager_comm)
        is_settled = context.is_moe or self._declared is not None
        return context if is_settled else replace(context, is_moe=self._holds_experts)

    @cached_property
    def _holds_experts(self) -> bool:
        model = getattr(self._model, "__self__", self._model)  # a method stands for its module
        return isinstance(model, nn.Module) and any(map(_is_mixture, model.modules()))


def _is_mixture(module: nn.Module) -> bool:
    """It has experts, listed or stacked, and beside them a router with a row for each."""
    if is_stacked_experts(module):
        return True
    children = dict(module.named_children())
    experts = [child for name, child in children.items() if "experts" in name]
    weights = (w for each in (module, *experts) for w in each.parameters(recurse=False))
    stacks = [len(weight) for weight in weights if weight.ndim == 3]
    counts = {count for count in stacks if stacks.count(count) > 1}
    counts |= {len(each) for each in experts if isinstance(each, nn.ModuleList | nn.ModuleDict)}
    routers = (w for each in (module, *children.values()) for w in each.parameters(recurse=False))
    return any(router.ndim == 2 and len(router) in counts - {1} for router in routers)
