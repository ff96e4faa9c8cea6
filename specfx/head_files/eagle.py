"""The layouts of EAGLE-1 and EAGLE-3."""

from dataclasses import replace
from typing import Any

from specfx.decode.taps import FINAL
from specfx.drafters.heads.eagle import Eagle1Head, Eagle3Head
from specfx.head_files.blueprint import Blueprint
from specfx.head_files.evidence import Evidence
from specfx.head_files.settings import Settings

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_EAGLE3_TAPS = "eagle_aux_hidden_state_layer_ids"


def eagle1(found: Evidence) -> Blueprint:
    settings = found.settings
    config = settings.layer_config("llama", FAMILIES)
    flags = {"bias": settings.flag("bias", True), "qkv_bias": settings.flag("qkv_bias")}
    return found.blueprint("eagle", "SafeAILab", Eagle1Head, config, taps=(FINAL,), flags=flags)


def _eagle3(found: Evidence, layout: str, config: Any, settings: Settings) -> Blueprint:
    names = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
    flags = {name: settings.flag(name) for name in names} | {"norm_before_head": True}
    flags["use_aux_hidden_state"] = settings.flag("use_aux_hidden_state", True)
    taps: Any = settings.integers(_EAGLE3_TAPS) if flags["use_aux_hidden_state"] else (FINAL,)
    guesses = {}
    if not taps:
        taps = _usual_taps(found)
        guesses["taps"] = f"its config names no taps, so they are EAGLE-3's usual {list(taps)}"
    fields = {"taps": taps, "flags": flags, "guesses": guesses}
    return found.blueprint("eagle3", layout, Eagle3Head, config, **fields)


def _usual_taps(found: Evidence) -> tuple[int, ...]:
    return 2, found.target_layers // 2, found.target_layers - 3


def specforge_eagle3(found: Evidence) -> Blueprint:
    settings, nested = found.settings, found.settings.section("eagle_config")
    config = settings.layer_config("llama", FAMILIES)
    plan = _eagle3(found, "SpecForge", config, settings | nested)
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
    config = layers.layer_config("qwen3", FAMILIES)
    plan = _eagle3(found, "speculators", config, found.settings)
    return found.noting_default(plan, "norm_before_residual")
