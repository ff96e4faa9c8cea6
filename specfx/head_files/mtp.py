"""The layouts of MTP modules, two of which lie inside the target's own checkpoint."""

import re
from typing import Any

from specfx.decode.taps import FINAL
from specfx.drafters.heads.mtp import MtpHead
from specfx.head_files.blueprint import Blueprint
from specfx.head_files.evidence import Evidence, Reader
from specfx.head_files.settings import MAX_LAYERS, Settings
from specfx.ir.errors import ArgumentError

_DEEPSEEK_MODULE = re.compile(r"(.*layers\.)(\d+)\.(eh_proj|enorm|hnorm)\.weight")
_MTP_PARTS = (
    *("embedding_norm.", "hidden_norm.", "fc.", "norm."),
    *("model.layers.0.", "model.embed_tokens.", "lm_head."),
)


def _mtp(
    found: Evidence, layout: str, layers: Settings, scope: str, *modules: list[str]
) -> Blueprint:
    """Each of `modules` has the checkpoint's names for `_MTP_PARTS`."""
    is_moe = any(".experts." in key and re.match(scope, key) for key in found.keys)
    count = layers.integer("num_hidden_layers")
    one_layer = {
        key: value[-1:]
        for key, value in layers.values.items()
        if isinstance(value, list) and len(value) == count and "layer" in key
    }
    one_layer |= {"layer_types": ["full_attention"], "mlp_only_layers": [] if is_moe else [0]}
    one_layer |= {"mlp_layer_types": ["sparse" if is_moe else "dense"]}
    switches: dict[str, Any] = {"first_k_dense_replace": int(not is_moe), "decoder_sparse_step": 1}
    config = layers.layer_config(
        layers.text("model_type", "qwen3"), num_hidden_layers=1, **one_layer, **switches
    )
    spellings = [dict(zip(_MTP_PARTS, names, strict=True)) for names in modules]
    sizes = config.vocab_size, config.hidden_size
    flags = {"norm_output": True}
    return Blueprint(
        "mtp", layout, MtpHead, config, spellings, (FINAL,), flags, *sizes, scope=scope
    )


def _text_settings(found: Evidence) -> Settings:
    return (
        found.settings.section("text_config") if "text_config" in found.settings else found.settings
    )


def _deepseek_mtp(found: Evidence) -> Blueprint:
    layers = _text_settings(found)
    matches = [match for key in found.keys if (match := _DEEPSEEK_MODULE.fullmatch(key))]
    stem, numbers = matches[0][1], {int(match[2]) for match in matches}
    count = layers.integer("num_nextn_predict_layers", 0, least=0) or len(numbers)
    if count > MAX_LAYERS:
        raise ArgumentError(f"it has {count} modules, and a head may have {MAX_LAYERS}")
    names = (
        "enorm.",
        "hnorm.",
        "eh_proj.",
        "shared_head.norm.",
        "",
        "embed_tokens.",
        "shared_head.head.",
    )
    modules = ([f"{stem}{min(numbers) + i}.{name}" for name in names] for i in range(count))
    scope = "|".join(re.escape(f"{stem}{number}.") for number in numbers)
    return _mtp(found, "DeepSeek", layers, scope, *modules)


def _qwen_mtp(found: Evidence) -> Blueprint:
    names = (
        "pre_fc_norm_embedding",
        "pre_fc_norm_hidden",
        "fc",
        "norm",
        "layers.0",
        "embed_tokens",
        "lm_head",
    )
    return _mtp(found, "Qwen", _text_settings(found), r"mtp\.", [f"mtp.{name}." for name in names])


def speculators_mtp(found: Evidence) -> Blueprint:
    layers = found.settings.section("transformer_layer_config", required=True)
    own = "token_layernorm.", "hidden_layernorm.", "input_proj.", "final_layernorm.", ""
    names = [*(f"mtp_layers.0.{name}" for name in own), "embed_tokens.", "lm_head."]
    return _mtp(found, "speculators", layers, "", names)


def reader_for(found: Evidence) -> Reader | None:
    if any(map(_DEEPSEEK_MODULE.fullmatch, found.keys)):
        return _deepseek_mtp
    return _qwen_mtp if any(key.startswith("mtp.") for key in found.keys) else None
