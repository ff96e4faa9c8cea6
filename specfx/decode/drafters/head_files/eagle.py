"""The layouts of EAGLE-1 and EAGLE-3."""

from functools import partial
from typing import Any

from specfx.decode.drafters.head_files import unsupported
from specfx.decode.drafters.head_files.blueprint import Blueprint
from specfx.decode.drafters.head_files.evidence import Evidence
from specfx.decode.drafters.head_files.layers import qwen3_layers
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.drafters.head_files.taps import EAGLE3_KEY, named_taps
from specfx.decode.drafters.heads.eagle import Eagle1Head, Eagle3Head
from specfx.decode.steps.taps import FINAL
from specfx.errors import ArgumentError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")


def eagle1(found: Evidence) -> Blueprint:
    settings = found.settings
    qkv_bias = settings.flag("qkv_bias", settings.text("model_type") == "qwen2")
    flags = {"bias": settings.flag("bias", True), "qkv_bias": qkv_bias}
    scale = settings.positive("logit_scale", 1)
    head = partial(Eagle1Head, norms_heads=_stores_head_norms(found), logit_scale=scale)
    config = _layers(settings, "llama")
    return found.blueprint("eagle", "SafeAILab", head, config, taps=(FINAL,), flags=flags)


def _layers(settings: Settings, default: str) -> Any:
    """SpecForge builds Llama's layers, whatever family the rest of its config was copied from."""
    family = settings.text("model_type", default)
    is_named_llama = any(name.startswith("Llama") for name in settings.names("architectures"))
    if family not in FAMILIES and not is_named_llama:
        raise ArgumentError(
            f"its layers are of the family {family!r}, not one of {', '.join(FAMILIES)}"
        )
    unsupported.refuse(settings, unsupported.EAGLE)
    heads = settings.integer("num_attention_heads")
    llamas = {"num_key_value_heads": heads, "head_dim": settings.integer("hidden_size") // heads}
    all_slide = settings.flag("use_sliding_window") and "layer_types" not in settings
    return qwen3_layers(Settings(llamas) | settings, 0 if all_slide else None)


def _stores_head_norms(found: Evidence) -> bool:
    return any(key.endswith((".q_norm.weight", ".k_norm.weight")) for key in found.keys)


def _eagle3(
    found: Evidence, layout: str, config: Any, settings: Settings, norms_heads: bool
) -> Blueprint:
    flags = {name: settings.flag(name) for name in _FLAGS} | {"norm_before_head": True}
    flags["use_aux_hidden_state"] = settings.flag("use_aux_hidden_state", True)
    taps, guess = _taps(found, settings) if flags["use_aux_hidden_state"] else ((FINAL,), "")
    scale = settings.positive("logit_scale", 1)
    head = partial(Eagle3Head, norms_heads=norms_heads, logit_scale=scale)
    guesses = {"taps": guess} if guess else {}
    return found.blueprint("eagle3", layout, head, config, taps=taps, flags=flags, guesses=guesses)


def _taps(found: Evidence, settings: Settings) -> tuple[tuple[int, ...], str]:
    """With a sentence if they are a guess."""
    usual = 2, found.target_layers // 2, found.target_layers - 3
    if taps := named_taps(settings):
        return taps, ""
    if not (ids := settings.section("eagle_config").integers(EAGLE3_KEY)):
        return usual, f"its config names no taps, so they are EAGLE-3's usual {list(usual)}"
    # SpecForge names the layer whose output is tapped. Others use the key as we count.
    if found.target_layers in ids:
        return ids, ""
    taps = tuple(each + 1 for each in ids)
    guess = f"its layer ids are read as SpecForge's, so the taps are {list(taps)}; "
    return taps, "" if taps == usual else guess + f"other trainers mean {list(ids)}"


def specforge_eagle3(found: Evidence) -> Blueprint:
    nested = found.settings.section("eagle_config")
    # Where both levels have a key, the one that vLLM reads decides.
    own = nested.only(*_FLAGS, "logit_scale") | found.settings
    own |= nested.only("use_aux_hidden_state", "norm_before_fc")
    config = _layers(found.settings, "llama")
    return _eagle3(found, "SpecForge", config, own, _stores_head_norms(found))


def speculators_eagle3(found: Evidence) -> Blueprint:
    layers = found.settings.section("transformer_layer_config", required=True)
    norms_heads = layers.text("model_type", "qwen3") == "qwen3" and layers.flag("qk_norm", True)
    own = layers.only("logit_scale", "eagle_config", EAGLE3_KEY) | found.settings
    plan = _eagle3(found, "speculators", _layers(layers, "qwen3"), own, norms_heads)
    return found.noting_default(plan, "norm_before_residual")
