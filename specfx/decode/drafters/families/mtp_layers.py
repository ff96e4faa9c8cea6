"""The layer of each MTP module, which is of the target's family but need not be like its last."""

from typing import Any

from specfx.decode.drafters.head_files.layers import FULL, SLIDING, check_attention, layer_config
from specfx.decode.drafters.head_files.settings import MAX_LAYERS, MAX_WINDOW, Settings, check_count
from specfx.errors import ArgumentError

# Unless the config says otherwise, module `i` attends as the target's layer `i` does.
_LIKE_THE_FIRST_LAYERS = ("exaone_moe", "exaone4", "exaone4_5_text")


def module_configs(layers: Settings, are_moe: list[bool]) -> list[Any]:
    """The configuration of a one-layer model for each module. `are_moe` is by their tensors."""
    family, count = layers.text("model_type", "qwen3"), len(are_moe)
    # The whole model's configuration has the family's defaults, which may be about MTP.
    whole = layer_config(layers, family, num_mtp_layers=count, num_nextn_predict_layers=count)
    kinds = _each("mtp_layer_types", _attention(whole, count), count)
    check_attention(kinds, "mtp_layer_types")
    stored = ["sparse" if is_moe else "dense" for is_moe in are_moe]
    mlps = _each("mtp_mlp_layer_types", layers.names("mtp_mlp_layer_types") or stored, count)
    of_the_last_layer = {
        key: value[-1:]
        for key, value in layers.values.items()
        if isinstance(value, list) and len(value) == whole.num_hidden_layers and "layer" in key
    }
    common = of_the_last_layer | {"num_hidden_layers": 1, "per_layer_config": None}
    return [
        layer_config(layers, family, **common | _window(layers, whole, kind, i) | _mlp(mlp))
        for i, (kind, mlp) in enumerate(zip(kinds, mlps, strict=True))
    ]


def nemotron_module_config(layers: Settings) -> Any:
    if layers.integer("num_nextn_predict_layers", 1, least=0) > 1:
        raise ArgumentError("specfx reads only one MTP module of a Nemotron-H")
    kinds = layer_config(layers, "nemotron_h").mtp_layers_block_type
    check_count(len(kinds), "layers", MAX_LAYERS)
    counting = ("hybrid_override_pattern", "num_hidden_layers", "layer_types")
    others = layers.only(*(key for key in layers.values if key not in counting))
    return layer_config(others, "nemotron_h", layers_block_type=kinds)


def _each(key: str, values: list[Any], count: int) -> list[Any]:
    if len(values) < count:
        raise ArgumentError(f"its config's {key} has {len(values)} entries, for {count} modules")
    return values[:count]


def _attention(whole: Any, count: int) -> list[str]:
    if named := Settings(vars(whole)).names("mtp_layer_types"):
        return named
    kinds = _target_attention(whole)
    if whole.model_type in _LIKE_THE_FIRST_LAYERS:
        return kinds
    if SLIDING in kinds and FULL in kinds:
        raise ArgumentError(
            "its target has both sliding and full attention, and its config has no "
            "mtp_layer_types to say which its modules have"
        )
    return [SLIDING if SLIDING in kinds else FULL] * count


def _target_attention(whole: Any) -> list[str]:
    if _has_field(whole, "layer_types"):
        return list(whole.layer_types or [FULL])
    return [SLIDING if _has_field(whole, "sliding_window") and whole.sliding_window else FULL]


def _has_field(config: Any, name: str) -> bool:
    """Whether the family's layers act on it. A configuration keeps any key that it is given."""
    return name in config.__dataclass_fields__


def _window(layers: Settings, whole: Any, kind: str, index: int) -> dict[str, Any]:
    if not _has_field(whole, "layer_types") and [kind] != _target_attention(whole):
        raise ArgumentError(
            f"its config's mtp_layer_types has {kind}, which the layers of this "
            f"{whole.model_type} model cannot have"
        )
    if kind == FULL:
        return {"layer_types": [kind]}
    key = layers.first_of("mtp_sliding_windows", "sliding_windows")
    if windows := layers.integers(key):
        size = Settings({key: _each(key, list(windows), index + 1)[index]}).integer(
            key, most=MAX_WINDOW
        )
    else:
        size = (Settings(vars(whole)) | layers).integer("sliding_window", most=MAX_WINDOW)
    return {"layer_types": [kind], "use_sliding_window": True, "sliding_window": size}


def _mlp(kind: str) -> dict[str, Any]:
    """Each family has its own keys for which layers are mixtures."""
    if kind not in ("sparse", "dense"):
        raise ArgumentError(f"its config's mtp_mlp_layer_types has {kind!r:.60}")
    dense = int(kind == "dense")
    return {
        "mlp_layer_types": [kind],
        "mlp_only_layers": [0] if dense else [],
        "first_k_dense_replace": dense,
        "moe_layer_start_index": dense,
        "decoder_sparse_step": 1,
    }
