"""transformers' configuration of a head's layers."""

from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from specfx.decode.drafters.head_files import unsupported
from specfx.decode.drafters.head_files.settings import MAX_LAYERS, MAX_WINDOW, Settings, check_count
from specfx.decode.loading.config_limits import check_sizes
from specfx.errors import ArgumentError

FULL, SLIDING = "full_attention", "sliding_attention"

_ROPE_KEYS = ("rope_parameters", "rope_scaling")
_NOT_FOR_LAYERS = ("auto_map", "attn_implementation", "quantization_config", "is_causal")


def slides(settings: Settings) -> bool:
    return SLIDING in settings.names("layer_types")


def qwen3_layers(settings: Settings, first_sliding: int | None = None) -> Any:
    """Qwen3's layers, which are Llama's with a window for each and norms that can be left out.

    Unless the layer types name sliding layers, those from `first_sliding` on are.
    """
    count = check_count(settings.integer("num_hidden_layers"), "layers", MAX_LAYERS)
    kinds = settings.names("layer_types") or [FULL] * count
    check_attention(kinds, "layer_types")
    if first_sliding is not None and not slides(settings):
        kinds = [FULL if index < first_sliding else SLIDING for index in range(count)]
    # Qwen3's configuration would drop a window that only the layer types ask for.
    changes: dict[str, Any] = {"layer_types": kinds, "use_sliding_window": SLIDING in kinds}
    if SLIDING in kinds:
        changes["sliding_window"] = settings.integer("sliding_window", most=MAX_WINDOW)
    if settings.first_of("rope_theta", "rotary_emb_base") == "rotary_emb_base":
        changes["rope_theta"] = settings.positive("rotary_emb_base")
    changes |= {key: _for_text(settings.section(key)) for key in _ROPE_KEYS if key in settings}
    unsupported.refuse(settings, unsupported.LAYERS)
    config = layer_config(settings, "qwen3", **changes)
    rope = Settings(config.rope_parameters)
    unsupported.refuse(rope, unsupported.ROPE)
    if rope.integer("rope_dim", config.head_dim) != config.head_dim:
        unsupported.refuse(rope, {"rope_dim": unsupported.ROPE["partial_rotary_factor"]})
    return config


def _for_text(rope: Settings) -> dict[str, Any]:
    """Multimodal RoPE has three positions for a token. In text they are equal, as in plain RoPE."""
    own = {key: value for key, value in rope.values.items() if not key.startswith("mrope_")}
    return own | {key: "default" for key in ("type", "rope_type") if own.get(key) == "mrope"}


def check_attention(kinds: list[str], key: str) -> None:
    if odd := next((kind for kind in kinds if kind not in (FULL, SLIDING)), None):
        raise ArgumentError(f"its config's {key} has {odd!r:.60}, not {FULL} or {SLIDING}")


def layer_config(settings: Settings, family: str, **changes: Any) -> Any:
    if family not in CONFIG_MAPPING:
        raise ArgumentError(f"its layers are of the family {family!r}, which transformers lacks")
    # transformers checks none of these, and a bad one makes every draft NaN.
    for section in (settings, *map(settings.section, _ROPE_KEYS)):
        for key in section.values.keys() & {"rope_theta", "rms_norm_eps", "factor"}:
            section.positive(key)
    fields = {
        key: value
        for key, value in settings.values.items()
        if not key.startswith("_") and key not in ("model_type", *_NOT_FOR_LAYERS)
    }
    fields |= {"pad_token_id": None, "tie_word_embeddings": False, **changes}
    # A wrong width takes no memory, and comparing it with the stored tensors names one of them.
    check_sizes({key: value for key, value in fields.items() if not key.endswith("_size")})
    return AutoConfig.for_model(family, **fields)
