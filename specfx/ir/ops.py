"""The specfx operators. Every result is new and contiguous."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specfx.ir import references, sampling

Op = Callable[..., Any]

CACHES = ("key_cache", "value_cache")
PAGE = 128  # the slots in a page of a cache, for a kernel that reads it by pages

# Library.define costs a quarter of torch.library.custom_op's time per call.
_library = torch.library.Library("specfx", "DEF")


def define(reference: Op, fake: Op, mutates: tuple[str, ...] = (), suffix: str = "") -> Op:
    name = reference.__name__.removeprefix("_") + suffix
    schema = torch.library.infer_schema(reference, mutates_args=mutates, op_name=name)
    _library.define(schema)
    _library.impl(name, reference, "CompositeExplicitAutograd")
    torch.library.register_fake(f"specfx::{name}", fake, lib=_library)
    op: Op = getattr(torch.ops.specfx, name).default
    return op


def _same_shape(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _projected(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _attended(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


def _routed(logits: Tensor, _bias: Any, _scoring: str, top_k: int, *rest: Any) -> Any:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=rest[-1]), logits.new_empty(shape, dtype=torch.int64)


def _mixed(x: Tensor, _weights: Tensor, _ids: Tensor, _up: Tensor, down: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], down.shape[1]))


linear = define(references.linear, _projected)
gated_mlp = define(references.gated_mlp, _projected)
rms_norm = define(references.rms_norm, _same_shape)
add_rms_norm = define(references.add_rms_norm, lambda x, *_: (_same_shape(x), _same_shape(x)))
rope = define(references.rope, _same_shape)
cached_attention = define(references.cached_attention, _attended, mutates=CACHES)
block_attention = define(references.block_attention, _attended, mutates=CACHES)
moe_route = define(references.moe_route, _routed)
moe_experts = define(references.moe_experts, _mixed)
filter_logits = define(sampling.filter_logits, _same_shape)
sample = define(sampling.sample, lambda x, *_: x.new_empty(x.shape[:1], dtype=torch.int64))
accept_drafts = define(
    sampling.accept_drafts, lambda chosen, drafts, _: chosen.new_empty((drafts.shape[0], 2))
)

# Marks the twin of an op that runs its kernel without a lowering.
ON_KERNEL_SUFFIX = "_on_kernel"

NAMES: dict[Any, str] = {
    op: op.__name__.removesuffix(".default")
    for op in (
        *(linear, gated_mlp, rms_norm, add_rms_norm, rope, cached_attention, block_attention),
        *(moe_route, moe_experts, filter_logits, sample),
    )
}
