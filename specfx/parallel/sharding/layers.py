"""The layers of a sharded model that communicate. A column-parallel layer needs only its slice."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.parallel.digests import digest_on_host


def is_stacked_experts(module: nn.Module) -> bool:
    """transformers gives this method to each module that holds all of a layer's experts."""
    return hasattr(module, "_apply_gate")


class RowParallelLinear(nn.Module):
    """Holds some input features of a projection. The bias is whole, and added after the sum."""

    weight: Tensor
    bias: Tensor | None
    group_name: str
    is_transposed: bool

    def forward(self, x: Tensor) -> Tensor:
        partial = F.linear(x, self.weight.t() if self.is_transposed else self.weight)
        total: Tensor = collectives.all_reduce(partial, self.group_name)
        return total if self.bias is None else total + self.bias


class SpreadExperts(nn.Module):
    """Holds some of a mixture's experts. `num_experts` still counts those of all ranks."""

    group_name: str
    activation: str
    gating: tuple[Any, ...]  # the last operands of `moe_experts`
    is_transposed: bool
    has_bias: bool
    first_expert: int
    num_experts: int

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        if not torch.compiler.is_dynamo_compiling() and _is_unchecked(self.group_name):
            inputs = {"hidden states": hidden_states, "experts": top_k_index}
            return _run_jointly(self, inputs | {"weights of experts": top_k_weights})
        name = "up_proj" if self.gating[0] == "none" else "gate_up_proj"
        stacks = [getattr(self, each) for each in (name, "down_proj")]
        biases = [
            getattr(self, f"{n}_bias") if self.has_bias else None for n in (name, "down_proj")
        ]
        partial = ops.moe_experts(
            hidden_states.to(stacks[0].dtype),
            top_k_weights,
            top_k_index,
            *(each.transpose(-2, -1) if self.is_transposed else each for each in stacks),
            self.activation,
            self.first_expert,
            self.num_experts,
            *biases,
            *self.gating,
        )
        total: Tensor = collectives.all_reduce(partial, self.group_name)
        return total.to(hidden_states.dtype)


def spreads_experts(model: Any) -> bool:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(isinstance(module, SpreadExperts) for module in modules)


class OwnFeatures(nn.Module):
    """A norm across all heads, of whose result this rank needs only its own heads."""

    own_features: Tensor

    def forward(self, x: Tensor) -> Tensor:
        normed: Tensor = super().forward(x)
        return normed.index_select(-1, self.own_features)


class VocabParallelEmbedding(nn.Module):
    """Holds some rows of an embedding, and gives zeros for the other tokens before the sum."""

    weight: Tensor
    group_name: str
    first_token: int
    num_embeddings: int

    def forward(self, ids: Tensor) -> Any:
        if not torch.compiler.is_dynamo_compiling() and _is_unchecked(self.group_name):
            return _run_jointly(self, {"token ids": ids})
        rows, local = self.weight.shape[0], ids - self.first_token
        is_mine = (local >= 0) & (local < rows)
        # An id beyond the vocabulary must fail on every rank, or be NaN, and not be zeros on all.
        is_anothers = (ids >= 0) & (ids < self.num_embeddings) & ~is_mine
        found = super().forward(torch.where(is_mine, local, torch.where(is_anothers, 0, rows)))
        total: Tensor = collectives.all_reduce(
            found.masked_fill(is_anothers[..., None], 0), self.group_name
        )
        return total


class ParallelLMHead(nn.Module):
    """Holds some rows of the output head. Every rank gets all logits."""

    group_name: str
    vocabulary: int

    def forward(self, x: Tensor) -> Any:
        if not torch.compiler.is_dynamo_compiling() and _is_unchecked(self.group_name):
            return _run_jointly(self, {"hidden states": x})
        part = super().forward(x)
        logits: Tensor = collectives.gather_features(part, self.vocabulary, self.group_name)
        return logits


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _is_unchecked(group: str) -> bool:
    """Whether the caller went round the model, whose own call would have compared the inputs."""
    ranks = Group(group)
    return not (ranks.is_fake or channel_of(ranks).is_vouched_for)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_jointly(layer: Any, inputs: dict[str, Tensor]) -> Any:
    with (channel := channel_of(Group(layer.group_name))).call(vouches=True):
        channel.note({name: digest_on_host(value) for name, value in inputs.items()})
        return type(layer).forward(layer, *inputs.values())


def become(module: nn.Module, role: type, **attributes: Any) -> None:
    """Give a module a role's methods. Its names, hooks and `isinstance` stay as they were."""
    base: type = type(module)
    module.__class__ = base if role in base.__mro__ else _combined(role, base)
    vars(module).update(attributes)


@cache
def _combined(role: type, base: type) -> type:
    parts = (*vars(base).get("_specfx_parts", [base]), role)

    def reduce(self: nn.Module, _: Any) -> Any:  # this class has no name to be found by
        return _blank, parts, vars(self)

    members: dict[str, Any] = {"__reduce_ex__": reduce, "_specfx_parts": parts}
    if hasattr(base, "save_pretrained"):  # transformers knows a model by its class's name and file
        members |= {"__module__": base.__module__, "__qualname__": base.__qualname__}
        return type(base.__name__, (role, base), members)
    return type(f"{role.__name__}{base.__name__}", (role, base), members)


def _blank(base: type, *roles: type) -> Any:
    for role in roles:
        base = _combined(role, base)
    return object.__new__(base)
