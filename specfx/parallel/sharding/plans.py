"""Which part of each weight a rank holds. Making a plan changes nothing."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import nn

from specfx.errors import ArgumentError
from specfx.ir.comm.expert_exchange import experts_of
from specfx.ir.comm.transport import rows_per_rank
from specfx.ir.ops import ACTIVATIONS, GATINGS
from specfx.parallel.sharding.attention_plans import attention_plan
from specfx.parallel.sharding.edits import (
    Cut,
    Edit,
    columns,
    holds_only,
    inputs_of,
    outputs_of,
    rows,
)
from specfx.parallel.sharding.isolation import find_leak
from specfx.parallel.sharding.layers import (
    ParallelLMHead,
    SpreadExperts,
    VocabParallelEmbedding,
    is_stacked_experts,
)
from specfx.parallel.sharding.mixer_plans import mixer_plan
from specfx.parallel.sharding.separable import is_separable
from specfx.parallel.sharding.shares import Place, check_heads, heads_divide

MLPS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("fc1", "fc2"),
    ("c_fc", "c_proj"),
    ("dense_h_to_4h", "dense_4h_to_h"),
)


class CannotShard(ArgumentError):
    """No plan fits the model, which has not been changed and still works whole."""


def _mlp(mlp: Any, place: Place, names: tuple[str, ...]) -> Iterator[Edit]:
    *ups, down = (getattr(mlp, name) for name in names)
    width = inputs_of(down)
    for up in ups:
        yield columns(up, *(place.share(width, 1, at) for at in range(0, outputs_of(up), width)))
    yield rows(down, place.share(width))


def _experts(block: Any, place: Place) -> Iterator[Edit]:
    """Stacked experts, in transformers' usual form."""
    names = ["gate_up_proj" if getattr(block, "has_gate", True) else "up_proj", "down_proj"]
    biases = [f"{name}_bias" for name in names] if getattr(block, "has_bias", None) else []
    weights = {name: weight.ndim for name, weight in block.named_parameters()}
    if (
        weights == dict.fromkeys(names, 3) | dict.fromkeys(biases, 2)
        and hasattr(block, "is_transposed")
        and not getattr(block, "has_post_expert_norm", False)
        and (hidden_layer := _hidden_layer_of(block))
    ):
        count, (activation, *gating) = len(block.down_proj), hidden_layer
        share = experts_of(place.rank, place.size, count)
        attributes = {"activation": activation, "gating": (*gating,), "has_bias": bool(biases)}
        attributes |= {"first_expert": share.start, "num_experts": count}
        yield Edit(block, dict.fromkeys(weights, Cut(0, (share,))), attributes, SpreadExperts)


def _hidden_layer_of(block: Any) -> tuple[Any, ...] | None:
    """The activation, the gating and its numbers for which `moe_experts` does as the block does."""
    x = 40 * torch.arange(802, dtype=torch.float64, device="cpu").sin() ** 3
    gatings: list[tuple[Any, ...]]
    if not getattr(block, "has_gate", True):
        actual, gatings = block.act_fn(x.clone()), [("none",)]
    else:
        numbers = [getattr(block, name, 0) for name in ("limit", "alpha")]
        clamped = [("clamped", *map(float, numbers))] if all(numbers) else []
        actual, gatings = block._apply_gate(x.clone()), [("halves",), *clamped]
    for (gating, *numbers), (name, function) in product(gatings, ACTIVATIONS.items()):
        if torch.allclose(actual, GATINGS[gating](x, function, *numbers)):
            return name, gating, *numbers
    return None


def _vocabulary(model: Any, place: Place) -> Iterator[Edit]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or not (head is None or type(head) is nn.Linear):
        return
    for layer in filter(None, (embedding, head)):
        total = outputs_of(layer)
        length = rows_per_rank(total, place.size)
        if length * (place.size - 1) >= total:  # some rank would hold no token
            continue
        mine = range(total)[place.rank * length : (place.rank + 1) * length]
        if layer is head:
            edit = columns(head, mine)
            yield Edit(head, edit.cuts, edit.attributes | {"vocabulary": total}, ParallelLMHead)
        else:
            attributes = {"first_token": mine.start, "padding_idx": None}
            yield Edit(layer, {"weight": Cut(0, (mine,))}, attributes, VocabParallelEmbedding)


def require_heads(model: Any, size: int) -> None:
    config = model.config.get_text_config()
    if not any(map(mixer_plan, model.modules())) or hasattr(config, "num_attention_heads"):
        check_heads(config, size, type(model).__name__)


def plan_for(model: Any, rank: int, size: int) -> list[Edit]:
    """What has no rule stays whole, if it can be shown to read nothing that is sliced.

    So does attention whose heads do not divide, unless `require_heads` has refused the model.
    """
    name, config = type(model).__name__, model.config.get_text_config()
    edits = _edits(model, Place(rank, size, config))
    # By the last rank's part on every rank, so that all come to one verdict. A head is made of
    # one family's own layers, and takes more than tokens.
    if hasattr(model, "generate") and (
        leak := find_leak(model, _edits(model, Place(size - 1, size, config)))
    ):
        raise CannotShard(f"{name} cannot be sharded: {leak}")
    return edits


def _edits(model: Any, place: Place) -> list[Edit]:
    attention: list[Edit] = []  # and the recurrent layers that stand in its place
    others = list(_vocabulary(model, place))
    for path, block in model.named_modules():
        if plan := attention_plan(block, path, place.config):
            own = place.in_layer(getattr(block, "layer_idx", None))
            if heads_divide(own.config, own.size):
                attention += plan(block, own)
            elif not heads_divide(place.config, place.size):
                attention += map(Edit, block.children())
        if mixer := mixer_plan(block):
            attention += mixer(block, place)
        if is_stacked_experts(block):
            others += _experts(block, place)
        for names in MLPS:
            if holds_only(block, names) and is_separable(block, names):
                others += _mlp(block, place, names)
    if not attention:
        raise CannotShard(
            f"{type(model).__name__} cannot be sharded: {_why_not_by_heads(model, place.config)}"
        )
    return attention + others


def _why_not_by_heads(model: Any, config: Any) -> str:
    blocks = (block for block in model.modules() if getattr(block, "config", None) is config)
    attention = next((block for block in blocks if "Attention" in type(block).__name__), None)
    spanning = [name for name, _ in attention.named_parameters(recurse=False)] if attention else []
    if spanning:
        return f"its attention has `{spanning[0]}`, which specfx cannot split by heads"
    return (
        "specfx cannot split its attention by heads. That needs plain linear projections, which "
        "the model's `base_model_tp_plan` splits, and no other weights that span several heads"
    )
