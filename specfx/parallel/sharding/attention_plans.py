"""How each kind of attention is split by heads."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from specfx.parallel.replication import plan_key
from specfx.parallel.sharding.edits import (
    Cut,
    Edit,
    columns,
    holds_only,
    inputs_of,
    outputs_of,
    rows,
)
from specfx.parallel.sharding.layers import OwnFeatures
from specfx.parallel.sharding.shares import Place


def _head_counts(attention: nn.Module, place: Place) -> Edit:
    heads, shared = place.own_heads
    counts = {
        "num_heads": heads,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "num_key_value_groups": heads // shared,
    }
    return Edit(attention, attributes={k: v for k, v in counts.items() if hasattr(attention, k)})


def _separate_attention(attention: Any, place: Place, out: str = "o_proj") -> Iterator[Edit]:
    """Its keys may serve as its values, or both may be an earlier layer's, as in Gemma 4."""
    (heads, shared), last = place.heads, getattr(attention, out)
    own = [layer for name in ("k_proj", "v_proj") if (layer := getattr(attention, name, None))]
    width = getattr(attention, "head_dim", 0)
    queries = outputs_of(attention.q_proj) / heads  # each may come with a gate for its result
    if queries not in (width, 2 * width) or any(outputs_of(k) != shared * width for k in own[:1]):
        return  # it has heads of its own
    yield columns(attention.q_proj, place.query_share(int(queries)))
    if getattr(attention, "sinks", None) is not None:
        yield Edit(attention, {"sinks": Cut(0, (place.query_share(1),))})
    for layer in own:
        yield columns(layer, place.key_share(outputs_of(layer) // shared))
    yield rows(last, place.query_share(inputs_of(last) // heads))
    yield _head_counts(attention, place)


def _merged_attention(attention: Any, place: Place, qkv: Any, out: Any) -> Iterator[Edit]:
    (heads, shared), width = place.heads, attention.head_dim
    keys, values = (place.key_share(width, start * width) for start in (heads, heads + shared))
    yield columns(qkv, place.query_share(width), keys, values)
    yield rows(out, place.query_share(width))
    yield _head_counts(attention, place)


class _FewerHeads:
    """The model's own configuration, seen by an attention layer that counts its heads there."""

    def __init__(self, config: Any, heads: int) -> None:
        self.whole, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        if name == "whole":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.whole, name)


def _phi3_attention(attention: Any, place: Place) -> Iterator[Edit]:
    yield from _merged_attention(attention, place, attention.qkv_proj, attention.o_proj)
    yield Edit(attention, attributes={"config": _FewerHeads(attention.config, place.own_heads[0])})


def _gpt2_attention(attention: Any, place: Place) -> Iterator[Edit]:
    yield from _merged_attention(attention, place, attention.c_attn, attention.c_proj)
    yield Edit(attention, attributes={"split_size": place.own_heads[0] * attention.head_dim})


def _neox_attention(attention: Any, place: Place) -> Iterator[Edit]:
    yield columns(attention.query_key_value, place.query_share(3 * attention.head_size))
    yield rows(attention.dense, place.query_share(attention.head_size))


def _normed_across_heads(attention: Any, place: Place) -> Iterator[Edit]:
    """OLMoE's. Whole queries and keys on every rank cost less than two more sums in each layer."""
    width = attention.head_dim
    yield from map(Edit, (attention.q_proj, attention.k_proj))
    yield Edit(
        attention.q_norm, role=OwnFeatures, indices={"own_features": place.query_share(width)}
    )
    yield Edit(attention.k_norm, role=OwnFeatures, indices={"own_features": place.key_share(width)})
    yield columns(attention.v_proj, place.key_share(width))
    yield rows(attention.o_proj, place.query_share(width))
    yield _head_counts(attention, place)


def _latent_attention(attention: Any, place: Place) -> Iterator[Edit]:
    """DeepSeek's. All heads read the same latents, and the same choice of an indexer."""
    heads, queries = place.heads[0], attention.q_b_proj or attention.q_proj
    yield from map(Edit, filter(None, (attention.q_a_proj, attention.kv_a_proj_with_mqa)))
    indexer = getattr(attention, "indexer", None)
    yield from map(Edit, indexer.children() if indexer else ())
    for layer in (queries, attention.kv_b_proj):
        yield columns(layer, place.query_share(outputs_of(layer) // heads))
    yield rows(attention.o_proj, place.query_share(inputs_of(attention.o_proj) // heads))
    yield _head_counts(attention, place)


AttentionPlan = Callable[[Any, Place], Iterator[Edit]]

# By the projections that a block holds. The last of each is the one whose result is summed.
ATTENTION: dict[tuple[str, ...], AttentionPlan] = {
    ("q_proj", "k_proj", "v_proj", "o_proj"): _separate_attention,
    ("q_proj", "k_proj", "o_proj"): _separate_attention,
    ("q_proj", "o_proj"): _separate_attention,
    ("q_proj", "k_proj", "v_proj", "dense"): partial(_separate_attention, out="dense"),
    ("q_proj", "k_proj", "v_proj", "out_proj"): partial(_separate_attention, out="out_proj"),
    ("qkv_proj", "o_proj"): _phi3_attention,
    ("c_attn", "c_proj"): _gpt2_attention,
    ("query_key_value", "dense"): _neox_attention,
}
_LATENT = ("kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
_LATENT_PARTS = ("q_a_proj", "q_b_proj", "q_a_layernorm", "kv_a_layernorm")
_BESIDE_LATENT = (*_LATENT_PARTS, "q_proj", "indexer")
_NORMS = ("q_norm", "k_norm", "q_layernorm", "k_layernorm")

# transformers' own plan says where a model's code counts its heads from the tensors. These have
# no such plan, or none in the oldest transformers, and are tested instead.
_KNOWN_WITHOUT_PLAN = ("deepseek_v3", "gpt2", "gpt_oss", "granitemoe", "phi3")


def _is_vouched_for(config: Any, name: str) -> bool:
    plan = getattr(config, "base_model_tp_plan", None) or {}
    styles = [style for key, style in plan.items() if f".{plan_key(name)}".endswith(f".{key}")]
    is_planned = any(style.removeprefix("unit_") == "rowwise" for style in styles)
    return is_planned or config.model_type in _KNOWN_WITHOUT_PLAN


def attention_plan(block: Any, path: str, config: Any) -> AttentionPlan | None:
    if getattr(block, "config", config) is not config:  # a vision tower's, say
        return None
    if holds_only(block, _LATENT, _BESIDE_LATENT) and _is_vouched_for(config, f"{path}.o_proj"):
        is_deepseeks = all(hasattr(block, name) for name in _LATENT_PARTS)
        return _latent_attention if is_deepseeks else None
    for names, plan in ATTENTION.items():
        if holds_only(block, names, (*_NORMS, "sinks") if "q_proj" in names else _NORMS):
            norms = (w for name, w in block.named_parameters() if name.startswith(_NORMS))
            if any(weight.shape != (block.head_dim,) for weight in norms):
                return _normed_across_heads if config.model_type == "olmoe" else None
            return plan if _is_vouched_for(config, f"{path}.{names[-1]}") else None
    return None
