"""Open what a user names as the drafter, and check it against the target's configuration."""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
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
from specfx.decode.loading.stored_weights import StoredWeights, file_of
from specfx.errors import ArgumentError

# The config of an EAGLE-1 head is a plain model's. A larger one is not fetched to find out.
_MOST_LAYERS_OF_A_PLAIN_HEAD = 2


def open_drafter(
    source: Any, target: Checkpoint | None, taps: Any, flags: Any, open_model: Callable[[Any], Any]
) -> Any:
    """A head, the result of `open_model`, "ngram" or None. Only a `target` can have a head."""
    if target and source != "ngram" and (candidate := _candidate(source, target)):
        with explained(f"the drafter {candidate.name!r}"):
            read = candidate.outline if target.loading.is_weightless else candidate.checkpoint
            if head := read(taps, flags):
                return head
    if taps is not None or flags:
        raise ArgumentError(
            "draft_taps (--draft-taps) and draft_flags (--draft-flag) are for EAGLE, MTP and "
            "DFlash heads"
        )
    return source if source is None or source == "ngram" else open_model(source)


@dataclass(frozen=True)
class _Candidate:
    """A checkpoint whose config leaves it open that it is a head."""

    name: str
    settings: Settings
    target: Any  # the configuration of its text model
    needs_mtp: bool
    is_targets: bool
    is_declared: bool

    def checkpoint(self, taps: Any, flags: Any) -> HeadCheckpoint | None:
        if os.path.isfile(self.name):
            return None
        try:
            quantisation = self.settings.section("quantization_config")
            stored = weights.HeadWeights(self.name, quantisation.integers("weight_block_size"))
        except weights.NoWeights:
            if self.is_declared:
                raise
            return None
        spec = self._spec(stored.shapes, taps, flags)
        return HeadCheckpoint(self.name, spec, stored) if spec else None

    def outline(self, taps: Any, flags: Any) -> HeadOutline | None:
        """From a bare config, if that is all there is."""
        stored = _stored_names(self.name)
        presume = mtp.presumed_names if self.is_targets else detection.presumed_names
        spec = self._spec(stored or presume(self.settings), taps, flags)
        if spec and not stored:
            guess = "without the names of its tensors, its layout is presumed from its config"
            spec = replace(spec, guesses={**spec.guesses, "format": guess})
        return HeadOutline(self.name, spec) if spec else None

    def _spec(self, keys: Collection[str], taps: Any, flags: Any) -> HeadSpec | None:
        found = HeadMetadata(self.settings, keys, self.target)
        is_own_mtp = self.is_targets and mtp.MTP.detect(found)
        if self.needs_mtp and not is_own_mtp:
            raise ArgumentError(
                "it has no MTP module that specfx reads: no tensor is named `mtp.*`, "
                "`*.eh_proj.weight` or `model.mtp_block.*`"
            )
        if not (spec := mtp.MTP.read(found) if is_own_mtp else detection.read_head(found)):
            return None
        unsupported.refuse(self.settings.section("quantization_config"), unsupported.QUANTISATION)
        spec = spec.overridden(taps, {} if flags is None else flags)
        spec.check_against(self.target)
        return spec


def _candidate(source: Any, target: Checkpoint) -> _Candidate | None:
    if not isinstance(source, str | os.PathLike):
        return None
    if (needs_mtp := source == "mtp") and not target.name:
        raise ArgumentError('draft="mtp" needs a target that was loaded from a checkpoint')
    name = target.name if needs_mtp else os.path.expanduser(source)
    with explained(f"the drafter {name!r}"):
        if (settings := _read_config(name)) is None:
            if needs_mtp:
                raise ArgumentError("its config.json cannot be read")
            return None  # loading it as a model will say why
        is_declared = needs_mtp or detection.declares_a_head(settings)
    is_targets, layers = _is_same(name, target.name), settings.values.get("num_hidden_layers")
    is_small = isinstance(layers, int) and layers <= _MOST_LAYERS_OF_A_PLAIN_HEAD
    is_at_hand = os.path.isfile(os.path.join(name, "model.safetensors"))
    has_mtp = is_targets or any(key in settings for key in mtp.COUNT_KEYS)
    if not (is_declared or is_small or is_at_hand or has_mtp):
        return None
    config = target.config.get_text_config()
    return _Candidate(name, settings, config, needs_mtp, is_targets, is_declared)


def _read_config(name: str) -> Settings | None:
    try:
        path = Path(name if os.path.isfile(name) else file_of(name, "config.json") or "")
        values = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_CONFIG_BYTES else None
    except (OSError, ValueError, RecursionError):
        return None
    return Settings(values) if isinstance(values, dict) else None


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
