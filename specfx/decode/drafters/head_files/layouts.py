"""Tell the published layouts apart, and from whole models."""

import re

from specfx.decode.drafters.head_files import dflash, eagle, mtp
from specfx.decode.drafters.head_files.evidence import Evidence, Reader
from specfx.decode.drafters.head_files.settings import Settings
from specfx.errors import ArgumentError

_HEAD_KEYS = ("speculators_model_type", "dflash_config", "draft_vocab_size", "eagle_config")
_HEAD_NAMES = re.compile(r"eagle|dflash|mtp|nextn", re.I)
# Some of these resemble a supported layout, and would run with hardly a draft accepted.
_UNSUPPORTED = re.compile(
    r"medusa|mlp_?speculator|dspark|dspine|dflash_?(2|laguna)|lilicorr|(?<!e)xpress|p_?eagle"
    r"|(gemma\d_?(unified)?|glimmer)_?assistant",
    re.I,
)
_SPECULATORS: dict[str, Reader] = {
    "eagle3": eagle.speculators_eagle3,
    "dflash": dflash.speculators_dflash,
    "mtp": mtp.speculators_mtp,
}


def self_description(settings: Settings) -> str:
    return f"{settings.values.get('architectures')} {settings.values.get('model_type')}"


def declares_a_head(settings: Settings) -> bool:
    """Whether the config alone shows a head. Raises for a kind that is not supported."""
    supported = "specfx runs EAGLE, EAGLE-3, MTP and DFlash heads"
    if (kind := settings.text("speculators_model_type")) and kind not in _SPECULATORS:
        raise ArgumentError(
            f"{kind} drafters in the speculators layout are not supported; {supported}"
        )
    medusa = " Medusa" if "medusa_num_heads" in settings else ""
    if named := _UNSUPPORTED.search(self_description(settings) + medusa):
        raise ArgumentError(f"{named[0]} drafters are not supported; {supported}")
    is_named = _HEAD_NAMES.search(self_description(settings)) is not None
    return is_named or any(key in settings for key in _HEAD_KEYS)


def reader_for(found: Evidence) -> Reader | None:
    """None for a whole model, which drafts by itself even if it has an MTP module too."""
    if kind := found.settings.text("speculators_model_type"):
        return _SPECULATORS[kind]
    if "dflash_config" in found.settings or found.has("hidden_norm."):
        return dflash.zlab_dflash
    if found.has("midlayer.") or found.has("layers.0.hidden_norm."):
        return eagle.specforge_eagle3
    if reader := mtp.reader_for(found):
        plan = reader(found)
        return None if any("layers." in k and not plan.owns(k) for k in found.keys) else reader
    lacks_norms = found.has("layers.0.") and not (
        found.has("norm.") or found.has("layers.0.input_")
    )
    is_of_eagles_family = found.settings.text("model_type") in eagle.FAMILIES
    return eagle.eagle1 if found.has("fc.") or (lacks_norms and is_of_eagles_family) else None
