"""How long a sequence may get, by a model's config.

A fixed scaling of RoPE stretches the context. A scaling that follows the longest position in a step
ends it where it would set in, since from there on one request would change its neighbours' tokens.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

Rope = Mapping[str, Any]

_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_ORIGINAL = "original_max_position_embeddings"


def context_of(config: Any) -> tuple[int, str]:
    """The most tokens in a sequence, and words for that limit."""
    config = config.get_text_config()
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    limit, cause = min(end for layer in layers for end in _ends(layer))
    limit = min(limit, sys.maxsize)
    return limit, f"{limit} tokens" + (cause and f" (then {cause} changes with the length)")


def _ends(config: Any) -> Iterator[tuple[int, str]]:
    """Each length at which some layer stops being right, and the scaling that is the cause."""
    stated = (getattr(config, name, None) for name in _NAMES)
    positions = next((each for each in stated if each and each > 0), sys.maxsize)
    ropes = _ropes(config)
    # A window sees only nearby positions, so its layers are left unscaled beside scaled ones.
    far_sighted = [kind for kind in ropes if "sliding" not in kind] or list(ropes)
    reaches = [_reach(ropes[kind], positions, bool(kind)) for kind in far_sighted]
    yield min(reaches) if reaches and _has_rope(config) else positions, ""
    for rope in ropes.values():
        if rope.get("rope_type") == "dynamic" and not rope.get("alpha"):
            yield positions, "dynamic RoPE"
        elif rope.get("rope_type") == "longrope":
            yield rope.get(_ORIGINAL) or positions, "longrope"
        elif _is_scaled(rope) and rope.get("long_mscale") != rope.get("short_mscale"):  # PhiMoE's
            yield rope.get(_ORIGINAL) or positions, "the scale of RoPE"


def _ropes(config: Any) -> dict[str, Rope]:
    """The settings for each type of layer in use, or under "" for all layers."""
    rope = getattr(config, "rope_parameters", None) or {}
    if not any(isinstance(each, Mapping) for each in rope.values()):
        return {"": rope} if rope else {}
    nested = {kind: each for kind, each in rope.items() if isinstance(each, Mapping)}
    in_use = getattr(config, "layer_types", None) or ()
    return {kind: each for kind, each in nested.items() if kind in in_use} or nested


def _has_rope(config: Any) -> bool:
    """A model with a table of positions keeps a scaling from its file, but never reads it."""
    return any("rope" in name for name in config.__dataclass_fields__)


def _is_scaled(rope: Rope) -> bool:
    return bool(rope.get("rope_type", "default") != "default")


def _reach(rope: Rope, positions: int, is_for_a_layer_type: bool) -> int:
    """Some configs state the positions before scaling, and others those after it."""
    kind, original = rope.get("rope_type"), rope.get(_ORIGINAL)
    is_before = {
        "yarn": True,
        "linear": original or not is_for_a_layer_type,  # Gemma 3 states those after
        "llama3": (original or positions) >= positions,
    }.get(str(kind), False)
    scaled = (original or positions) * (rope.get("factor") or 1) if is_before else 0
    return max(positions, int(min(scaled, sys.maxsize)))
