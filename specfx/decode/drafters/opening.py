"""Open what a user names as the drafter, and check it against the target's configuration."""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import get_safetensors_metadata

from specfx.decode.drafters import detection
from specfx.decode.drafters.families import mtp
from specfx.decode.drafters.head_files import unsupported, weights
from specfx.decode.drafters.head_files.checkpoint import HeadCheckpoint, HeadOutline
from specfx.decode.drafters.head_files.metadata import HeadMetadata
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.drafters.head_files.spec import HeadSpec
from specfx.decode.loading.checkpoints import Checkpoint, explained
from specfx.decode.loading.config_limits import MAX_CONFIG_BYTES
from specfx.decode.loading.opening import names_gguf
from specfx.decode.loading.stored_weights import StoredWeights, file_of
from specfx.errors import ArgumentError

# The config of an EAGLE-1 head is a plain model's. A larger one is not fetched to find out.
_MOST_LAYERS_OF_A_PLAIN_HEAD = 2
_QUANTISATION = "quantization_config"


def open_drafter(
    source: Any, target: Checkpoint | None, taps: Any, flags: Any, open_model: Callable[[Any], Any]
) -> Any:
    """A head, the result of `open_model`, "ngram" or None. Only a `target` can have a head."""
    is_named = isinstance(source, str | os.PathLike) and source != "ngram"
    if target and is_named and (head := _open_head(source, target, taps, flags)):
        return head
    if taps is not None or flags:
        raise ArgumentError(
            "draft_taps (--draft-taps) and draft_flags (--draft-flag) are for EAGLE, MTP and "
            "DFlash heads"
        )
    return source if source is None or source == "ngram" else open_model(source)


def _open_head(source: Any, target: Checkpoint, taps: Any, flags: Any) -> HeadOutline | None:
    """None for anything but a head. Without the target's weights, the head's are not read."""
    if (needs_mtp := source == "mtp") and not target.name:
        raise ArgumentError('draft="mtp" needs a target that was loaded from a checkpoint')
    name = target.name if needs_mtp else os.path.expanduser(source)
    with explained(f"the drafter {name!r}"):
        if names_gguf(name):
            return _open_in_gguf(name, target, taps, flags, needs_mtp)
        if (settings := _read_config(name)) is None:
            if needs_mtp:
                raise ArgumentError("its config.json cannot be read")
            return None  # loading it as a model will say why
        is_declared = needs_mtp or detection.declares_a_head(settings)
        is_targets = _is_same(name, target.name)
        if not (is_declared or is_targets or _is_worth_a_look(name, settings)):
            return None

        def spec_of(keys: Collection[str]) -> HeadSpec | None:
            found = HeadMetadata(settings, keys, target.config.get_text_config())
            if spec := _read(found, is_targets, needs_mtp):
                unsupported.refuse(settings.section(_QUANTISATION), unsupported.QUANTISATION)
                spec = spec.overridden(taps, {} if flags is None else flags)
                spec.check_against(found.target)
            return spec

        if target.loading.is_weightless:
            presume = mtp.presumed_names if is_targets else detection.presumed_names
            names = _stored_names(name)
            if (spec := spec_of(names or presume(settings))) and not names:
                guess = "without the names of its tensors, its layout is presumed from its config"
                spec = replace(spec, guesses={**spec.guesses, "format": guess})
            return HeadOutline(name, spec) if spec else None
        if (stored := _weights(name, settings, is_declared)) and (spec := spec_of(stored.shapes)):
            return HeadCheckpoint(name, spec, stored)
        return None


def _open_in_gguf(
    name: str, target: Checkpoint, taps: Any, flags: Any, needs_mtp: bool
) -> HeadOutline | None:
    """The target's own file drafts with its MTP modules, and so does one that holds only those."""
    from specfx.decode.drafters.head_files.gguf import GgufMtp  # others need not wait

    file, config = GgufMtp(name), target.config.get_text_config()
    if needs_mtp and not file.has_modules:
        raise ArgumentError("it has no MTP module; if a file of its own holds one, name that file")
    if not file.has_modules or (file.has_a_model and not _is_same(name, target.name)):
        return None
    spec, stored = file.read(config)
    spec = spec.overridden(taps, {} if flags is None else flags)
    spec.check_against(config)
    is_weightless = target.loading.is_weightless
    return HeadOutline(name, spec) if is_weightless else HeadCheckpoint(name, spec, stored)


def _is_worth_a_look(name: str, settings: Settings) -> bool:
    """For a config that declares no head: whether the names of its tensors may still show one."""
    layers = settings.values.get("num_hidden_layers")
    is_small = isinstance(layers, int) and layers <= _MOST_LAYERS_OF_A_PLAIN_HEAD
    is_at_hand = os.path.isfile(os.path.join(name, "model.safetensors"))
    return is_small or is_at_hand or any(key in settings for key in mtp.COUNT_KEYS)


def _weights(name: str, settings: Settings, is_declared: bool) -> weights.HeadWeights | None:
    if os.path.isfile(name):
        return None
    try:
        return weights.HeadWeights(name, settings.section(_QUANTISATION).values)
    except weights.NoWeights:
        if is_declared:
            raise
        return None


def _read(found: HeadMetadata, is_targets: bool, needs_mtp: bool) -> HeadSpec | None:
    if is_targets and mtp.MTP.detect(found):
        return mtp.MTP.read(found)
    if needs_mtp:
        raise ArgumentError(
            "it has no MTP module that specfx reads: no tensor is named `mtp.*`, "
            "`*.eh_proj.weight`, `model.mtp_block.*` or `model.mtp_layers.*`"
        )
    return detection.read_head(found)


def _read_config(name: str) -> Settings | None:
    try:
        path = Path(name if os.path.isfile(name) else file_of(name, "config.json") or "")
        is_small = path.stat().st_size <= MAX_CONFIG_BYTES
        values = json.loads(path.read_bytes(), object_hook=_untagged) if is_small else None
    except (OSError, TypeError, ValueError, RecursionError):
        return None
    return Settings(values) if isinstance(values, dict) else None


def _untagged(values: dict[str, Any]) -> Any:
    """transformers saves an infinity as an object."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def _is_same(name: str, other: str) -> bool:
    return name == other or (bool(other) and os.path.realpath(name) == os.path.realpath(other))


def _stored_names(name: str) -> list[str] | None:
    """The names of a checkpoint's tensors, without fetching one."""
    if os.path.isfile(name):
        return None
    if index := file_of(name, "model.safetensors.index.json"):
        return list(json.loads(Path(index).read_bytes())["weight_map"])
    if os.path.isdir(name):
        return list(StoredWeights(name).shapes) if file_of(name, "model.safetensors") else None
    try:
        return list(get_safetensors_metadata(name).weight_map)
    except Exception:  # offline, or a pickle; the caller says that it presumed
        return None
