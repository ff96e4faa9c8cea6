"""Which part of each weight a rank holds. Making a plan changes nothing."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from specfx.ir.errors import ArgumentError
from specfx.ir.transport import rows_per_rank
from specfx.parallel.layers import GatheredHead, Summed, SummedResult, VocabularySlice
from specfx.parallel.separable import is_separable
from specfx.parallel.shares import Place, check_heads

_ALIGNMENT = 8


class CannotShard(ArgumentError):
    """The model has not been changed, and still works whole."""


@dataclass(frozen=True)
class Cut:
    """The ranges along `dim` that a rank keeps, joined in this order."""

    dim: int
    ranges: tuple[range, ...]

    @property
    def length(self) -> int:
        return sum(map(len, self.ranges))


@dataclass
class Edit:
    """What happens to one module."""

    module: nn.Module
    cuts: dict[str, Cut] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    role: type | None = None


def _is_transposed(layer: Any) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layer


def _outputs(layer: Any) -> int:
    return int(layer.weight.shape[_is_transposed(layer)])


def _inputs(layer: Any) -> int:
    return int(layer.weight.shape[not _is_transposed(layer)])


def _columns(layer: Any, *ranges: range) -> Edit:
    cut = Cut(int(_is_transposed(layer)), ranges)
    cuts = {"weight": cut} | ({} if layer.bias is None else {"bias": Cut(0, ranges)})
    return Edit(layer, cuts, {"nf" if _is_transposed(layer) else "out_features": cut.length})


def _rows(layer: Any, inputs: range) -> Edit:
    transposed = _is_transposed(layer)
    attributes = {"is_transposed": transposed, "nx" if transposed else "in_features": len(inputs)}
    return Edit(layer, {"weight": Cut(int(not transposed), (inputs,))}, attributes, Summed)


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
    (heads, shared), last = place.heads, getattr(attention, out)
    widths = {_outputs(attention.q_proj) / heads, _outputs(attention.k_proj) / shared}
    if widths != {width := getattr(attention, "head_dim", 0)}:  # it has heads of its own
        return
    yield _columns(attention.q_proj, place.query_share(width))
    for layer in (attention.k_proj, attention.v_proj):
        yield _columns(layer, place.key_share(_outputs(layer) // shared))
    yield _rows(last, place.query_share(_inputs(last) // heads))
    yield _head_counts(attention, place)


def _merged_attention(attention: Any, place: Place, qkv: Any, out: Any) -> Iterator[Edit]:
    (heads, shared), width = place.heads, attention.head_dim
    keys, values = (place.key_share(width, start * width) for start in (heads, heads + shared))
    yield _columns(qkv, place.query_share(width), keys, values)
    yield _rows(out, place.query_share(width))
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
    yield _columns(attention.query_key_value, place.query_share(3 * attention.head_size))
    yield _rows(attention.dense, place.query_share(attention.head_size))


def _mlp(mlp: Any, place: Place, names: tuple[str, ...]) -> Iterator[Edit]:
    *ups, down = (getattr(mlp, name) for name in names)
    width = _inputs(down)
    for up in ups:
        yield _columns(up, *(place.share(width, 1, at) for at in range(0, _outputs(up), width)))
    yield _rows(down, place.share(width))


def _experts(block: Any, place: Place) -> Iterator[Edit]:
    """Stacked experts, in transformers' usual form. Grouped matmuls need aligned widths."""
    stacked = {name for name, weight in block.named_parameters() if weight.ndim == 3}
    if (
        stacked == dict(block.named_parameters()).keys() == {"gate_up_proj", "down_proj"}
        and not getattr(block, "is_transposed", True)
        and getattr(block._apply_gate, "__name__", None) == "_default_apply_gate"
    ):
        width = block.down_proj.shape[2]
        if width % _ALIGNMENT == 0 and width // _ALIGNMENT >= place.size:
            gate, up = (place.share(width // _ALIGNMENT, _ALIGNMENT, at) for at in (0, width))
            cuts = {"gate_up_proj": Cut(1, (gate, up)), "down_proj": Cut(2, (gate,))}
            yield Edit(block, cuts, role=SummedResult)


Rule = Callable[[Any, Place], Iterator[Edit]]

# By the projections that a block holds. The last of each is the one whose result is summed.
ATTENTION: dict[tuple[str, ...], Rule] = {
    ("q_proj", "k_proj", "v_proj", "o_proj"): _separate_attention,
    ("q_proj", "k_proj", "v_proj", "dense"): partial(_separate_attention, out="dense"),
    ("qkv_proj", "o_proj"): _phi3_attention,
    ("c_attn", "c_proj"): _gpt2_attention,
    ("query_key_value", "dense"): _neox_attention,
}
MLPS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("fc1", "fc2"),
    ("c_fc", "c_proj"),
    ("dense_h_to_4h", "dense_4h_to_h"),
)

# transformers' own plan says where a model's code counts its heads from the tensors. These have
# no such plan, and are tested instead.
_KNOWN_WITHOUT_PLAN = ("gpt2", "phi3")


def _holds_only(block: Any, names: tuple[str, ...], head_norms: tuple[str, ...] = ()) -> bool:
    """Any further weight could belong to particular heads or features."""
    layers = [getattr(block, name, None) for name in names]
    return all(type(layer) is nn.Linear or _is_transposed(layer) for layer in layers) and all(
        owner in names or (owner in head_norms and weight.shape == (block.head_dim,))
        for name, weight in block.named_parameters()
        for owner in name.split(".")[:1]
    )


def _is_vouched_for(config: Any, name: str) -> bool:
    plan = getattr(config, "base_model_tp_plan", None) or {}
    generic = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
    styles = [style for key, style in plan.items() if f".{generic}".endswith(f".{key}")]
    is_planned = any(style.removeprefix("unit_") == "rowwise" for style in styles)
    return is_planned or config.model_type in _KNOWN_WITHOUT_PLAN


def _vocabulary(model: Any, place: Place) -> Iterator[Edit]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or not (head is None or type(head) is nn.Linear):
        return
    for layer in filter(None, (embedding, head)):
        total = _outputs(layer)
        rows = rows_per_rank(total, place.size)
        if rows * (place.size - 1) >= total:  # some rank would hold no token
            continue
        mine = range(total)[place.rank * rows : (place.rank + 1) * rows]
        if layer is head:
            edit = _columns(head, mine)
            yield Edit(head, edit.cuts, edit.attributes | {"vocabulary": total}, GatheredHead)
        else:
            attributes = {"first_token": mine.start, "padding_idx": None}
            yield Edit(layer, {"weight": Cut(0, (mine,))}, attributes, VocabularySlice)


def _attention_rule(block: nn.Module, path: str, config: Any) -> Rule | None:
    if getattr(block, "config", config) is not config:  # a vision tower's, say
        return None
    for names, rule in ATTENTION.items():
        if _holds_only(block, names, head_norms=("q_norm", "k_norm")):
            return rule if _is_vouched_for(config, f"{path}.{names[-1]}") else None
    return None


def plan_for(model: Any, rank: int, size: int) -> list[Edit]:
    """What has no rule stays whole, which is right on any rank."""
    name, place = type(model).__name__, Place(rank, size, model.config.get_text_config())
    check_heads(place.config, size, name)
    attention: list[Edit] = []
    others = list(_vocabulary(model, place))
    for path, block in model.named_modules():
        if rule := _attention_rule(block, path, place.config):
            attention += rule(block, place)
        if hasattr(block, "_apply_gate"):
            others += _experts(block, place)
        for names in (names for names in MLPS if _holds_only(block, names)):
            parts = [
                _outputs(getattr(block, up)) // _inputs(getattr(block, names[-1]))
                for up in names[:-1]
            ]
            if is_separable(block, names, parts):
                others += _mlp(block, place, names)
    if not attention:
        raise CannotShard(
            f"{name} cannot be sharded: specfx cannot split its attention by heads. That needs "
            "plain linear projections, and no other weights that span several heads"
        )
    return attention + others
