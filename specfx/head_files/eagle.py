"""The layouts of EAGLE-1 and EAGLE-3."""

from dataclasses import replace
from functools import partial
from typing import Any

from specfx.decode.taps import FINAL
from specfx.drafters.heads.eagle import Eagle1Head, Eagle3Head
from specfx.head_files.blueprint import Blueprint
from specfx.head_files.evidence import Evidence
from specfx.head_files.settings import Settings
from specfx.ir.errors import ArgumentError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_EAGLE3_TAPS = "eagle_aux_hidden_state_layer_ids"


def eagle1(found: Evidence) -> Blueprint:
    settings = found.settings
    qkv_bias = settings.flag("qkv_bias", settings.text("model_type") == "qwen2")
    flags = {"bias": settings.flag("bias", True), "qkv_bias": qkv_bias}
    head = partial(Eagle1Head, norms_heads=_stores_head_norms(found))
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
    heads = settings.integer("num_attention_heads")
    llamas = {"num_key_value_heads": heads, "head_dim": settings.integer("hidden_size") // heads}
    absent = Settings({key: value for key, value in llamas.items() if key not in settings})
    all_slide = settings.flag("use_sliding_window") and "layer_types" not in settings
    return (settings | absent).qwen3_layers(all_slide)


def _stores_head_norms(found: Evidence) -> bool:
    return any(key.endswith((".q_norm.weight", ".k_norm.weight")) for key in found.keys)


def _eagle3(
    found: Evidence, layout: str, config: Any, settings: Settings, norms_heads: bool
) -> Blueprint:
    names = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
    flags = {name: settings.flag(name) for name in names} | {"norm_before_head": True}
    flags["use_aux_hidden_state"] = settings.flag("use_aux_hidden_state", True)
    taps: Any = settings.integers(_EAGLE3_TAPS) if flags["use_aux_hidden_state"] else (FINAL,)
    guesses = {}
    if not taps:
        taps = _usual_taps(found)
        guesses["taps"] = f"its config names no taps, so they are EAGLE-3's usual {list(taps)}"
    fields = {"taps": taps, "flags": flags, "guesses": guesses}
    return found.blueprint(
        "eagle3", layout, partial(Eagle3Head, norms_heads=norms_heads), config, **fields
    )


def _usual_taps(found: Evidence) -> tuple[int, ...]:
    return 2, found.target_layers // 2, found.target_layers - 3


def specforge_eagle3(found: Evidence) -> Blueprint:
    settings, nested = found.settings, found.settings.section("eagle_config")
    config = _layers(settings, "llama")
    plan = _eagle3(found, "SpecForge", config, settings | nested, _stores_head_norms(found))
    taps, flags, guesses = plan.taps, dict(plan.flags), dict(plan.guesses)
    if (ids := nested.integers(_EAGLE3_TAPS)) and flags["use_aux_hidden_state"]:
        # SpecForge names the layer whose output is tapped. Others use the key as we count.
        is_shifted = found.target_layers not in ids
        taps = tuple(each + is_shifted for each in ids)
        if is_shifted and taps != _usual_taps(found):
            guesses["taps"] = (
                f"its layer ids are read as SpecForge's, so the taps are {list(taps)}; "
                f"other trainers mean {list(ids)}"
            )
    if "norm_output" in settings:
        said = flags["norm_output"]
        flags |= {"norm_output": False, "norm_before_head": said}
        theirs = "norm_output" if said else "norm_before_head"
        guesses[theirs] = (
            "its norm_output is read as SpecForge's, which only decides whether the norm precedes "
            f"the head; other trainers mean {theirs}=True"
        )
    return replace(plan, taps=taps, flags=flags, guesses=guesses)


def speculators_eagle3(found: Evidence) -> Blueprint:
    layers = found.settings.section("transformer_layer_config", required=True)
    is_qwen3 = layers.text("model_type", "qwen3") == "qwen3"
    plan = _eagle3(found, "speculators", _layers(layers, "qwen3"), found.settings, is_qwen3)
    return found.noting_default(plan, "norm_before_residual")
