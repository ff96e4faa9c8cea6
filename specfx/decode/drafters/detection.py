"""Tell from a checkpoint's config and tensor names whether it is a head, and of which family."""

import re

from specfx.decode.drafters.families import FAMILIES
from specfx.decode.drafters.family import Family
from specfx.decode.drafters.head_files.metadata import HeadMetadata
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.drafters.head_files.spec import HeadSpec
from specfx.errors import ArgumentError

# Some of these resemble a supported format, and would run with hardly a draft accepted.
_UNSUPPORTED = re.compile(
    r"medusa|mlp_?speculator|gemma\d_?dspark|dspine|dflash_?laguna|lilicorr|(?<!e)xpress|p_?eagle"
    r"|glimmer_?assistant",
    re.I,
)
_SUPPORTED = (
    "specfx runs EAGLE, EAGLE-3, MTP, DFlash, DFlash2 and DSpark heads, and Gemma's assistants"
)
_SPECULATORS_KEY = "speculators_model_type"


def _description(settings: Settings) -> str:
    return f"{settings.values.get('architectures')} {settings.values.get('model_type')}"


def _hinted_at(settings: Settings) -> list[Family]:
    description = _description(settings).lower()
    return [
        family
        for family in FAMILIES.values()
        if any(word in description for word in family.hints.words)
        or any(key in settings for key in family.hints.keys)
    ]


def declares_a_head(settings: Settings) -> bool:
    """Whether the config alone shows a head. Raises for a kind that is not supported."""
    kind = settings.text(_SPECULATORS_KEY)
    if kind and not (kind in FAMILIES and FAMILIES[kind].read_speculators):
        raise ArgumentError(
            f"{kind} drafters in the speculators layout are not supported; {_SUPPORTED}"
        )
    medusa = " Medusa" if "medusa_num_heads" in settings else ""
    if named := _UNSUPPORTED.search(_description(settings) + medusa):
        raise ArgumentError(f"{named[0]} drafters are not supported; {_SUPPORTED}")
    return _SPECULATORS_KEY in settings or bool(_hinted_at(settings))


def presumed_names(settings: Settings) -> tuple[str, ...]:
    """For a bare config: enough of a head's tensor names to tell its family."""
    return next(filter(None, (family.hints.tensors for family in _hinted_at(settings))), ())


def read_head(found: HeadMetadata) -> HeadSpec | None:
    """None for a whole model, which drafts by itself even if it has an MTP module too."""
    kind = found.settings.text(_SPECULATORS_KEY)
    if kind and (read := FAMILIES[kind].read_speculators):
        return read(found)
    for family in FAMILIES.values():
        if family.detect(found):
            spec = family.read(found)
            has_other_layers = any("layers." in key and not spec.owns(key) for key in found.keys)
            return None if has_other_layers else spec
    return None
