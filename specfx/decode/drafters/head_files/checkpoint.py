"""A head's checkpoint: checked against the target's configuration, then loaded."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.initialization import no_init_weights

from specfx.decode.drafters.head_files import layouts, mtp, names, unsupported, weights
from specfx.decode.drafters.head_files.blueprint import Blueprint
from specfx.decode.drafters.head_files.evidence import Evidence
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.drafters.heads.base import Head
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.decode.loading.config_limits import MAX_CONFIG_BYTES
from specfx.decode.loading.slices import fill, keep_in_float32
from specfx.decode.loading.stored_weights import file_of
from specfx.errors import ArgumentError, RankError, summarise
from specfx.ir.comm.groups import Group
from specfx.parallel.plans import CannotShard

# The config of an EAGLE-1 head is a plain model's. A larger one is not fetched to find out.
_MOST_LAYERS_OF_A_PLAIN_HEAD = 2


class HeadCheckpoint:
    def __init__(self, name: str, plan: Blueprint, stored: weights.HeadWeights) -> None:
        self.name, self.plan, self.config, self._stored = name, plan, plan.config, stored
        with torch.device("meta"):  # so that a config cannot ask for more memory than the file has
            heads = [plan.build(torch.float32, index) for index in range(len(plan.networks))]
        self._sources = [
            weights.sources_of(head, network.spelling, stored)
            for head, network in zip(heads, plan.networks, strict=True)
        ]
        weights.check_all_used(plan, stored, [s for each in self._sources for s in each.values()])
        self._target_ids = weights.target_ids(plan, stored)
        self._mask_embedding = weights.mask_embedding(name, heads[0])

    def with_settings(self, taps: Any, flags: Any) -> "HeadCheckpoint":
        return HeadCheckpoint(self.name, self.plan.overridden(taps, flags), self._stored)

    def load(self, dtype: torch.dtype, group: Group | None = None) -> list[Head]:
        """On the CPU. What the checkpoint leaves to the target is on the meta device."""
        with _explained(self.name):
            return [self._load_one(index, dtype, group) for index in range(len(self._sources))]

    def _load_one(self, index: int, dtype: torch.dtype, group: Group | None) -> Head:
        with no_init_weights(), torch.device("cpu"):
            head, sources = self.plan.build(dtype, index), self._sources[index]
        keep_in_float32(head.model)
        for name in weights.BORROWABLE:
            if name not in sources:
                weights.leave_unloaded(head, name)
        tensors = head.state_dict(keep_vars=True)
        unread = {tensors[name]: source for name, source in sources.items()}
        # A head's first projection is meant to stay whole, since its input is.
        fill(head, self._stored, unread, group, warns=False)
        head.target_ids = self._target_ids
        if self._mask_embedding is not None:
            head.mask_embedding = self._mask_embedding.to(dtype, copy=True)
        return head.eval()


def open_head(source: Any, target: Checkpoint, taps: Any, flags: Any) -> HeadCheckpoint | None:
    """None if `source` is anything else, such as a whole model."""
    if not (candidate := _candidate(source, target)) or os.path.isfile(candidate.name):
        return None
    with _explained(candidate.name):
        try:
            quantisation = candidate.settings.section("quantization_config")
            stored = weights.HeadWeights(candidate.name, quantisation.integers("weight_block_size"))
        except weights.NoWeights:
            if candidate.is_declared:
                raise
            return None
        plan = candidate.plan(stored.shapes, taps, flags)
        return HeadCheckpoint(candidate.name, plan, stored) if plan else None


def outline_head(source: str, target: Checkpoint, taps: Any, flags: Any) -> Blueprint | None:
    """The same without its weights, and from a bare config if that is all there is."""
    if not (candidate := _candidate(source, target)):
        return None
    with _explained(candidate.name):
        if stored := names.stored_names(candidate.name):
            return candidate.plan(stored, taps, flags)
        presumed = names.presumed_names(candidate.settings, candidate.is_targets)
        plan = candidate.plan(presumed, taps, flags)
    guess = "without the names of its tensors, its layout is presumed from its config"
    return plan and replace(plan, guesses={**plan.guesses, "layout": guess})


@dataclass(frozen=True)
class _Candidate:
    """A checkpoint whose config leaves it open that it is a head."""

    name: str
    settings: Settings
    target: Any  # the configuration of its text model
    needs_mtp: bool
    is_targets: bool
    is_declared: bool

    def plan(self, keys: Collection[str], taps: Any, flags: Any) -> Blueprint | None:
        found = Evidence(self.settings, keys, self.target)
        reader = mtp.reader_for(found) if self.is_targets else None
        if self.needs_mtp and not reader:
            raise ArgumentError(
                "it has no MTP module that specfx reads: no tensor is named `mtp.*`, "
                "`*.eh_proj.weight` or `model.mtp_block.*`"
            )
        if not (reader := reader or layouts.reader_for(found)):
            return None
        unsupported.refuse(self.settings.section("quantization_config"), unsupported.QUANTISATION)
        plan = reader(found).overridden(taps, {} if flags is None else flags)
        plan.check_against(self.target)
        return plan


def _candidate(source: Any, target: Checkpoint) -> _Candidate | None:
    if not isinstance(source, str | os.PathLike):
        return None
    if (needs_mtp := source == "mtp") and not target.name:
        raise ArgumentError('draft="mtp" needs a target that was loaded from a checkpoint')
    name = target.name if needs_mtp else os.path.expanduser(source)
    with _explained(name):
        if (settings := _read_config(name)) is None:
            if needs_mtp:
                raise ArgumentError("its config.json cannot be read")
            return None  # loading it as a model will say why
        is_declared = needs_mtp or layouts.declares_a_head(settings)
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


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (CannotShard, RankError, Warning):
        raise
    except Exception as error:  # damaged files fail in many libraries, each in its own way
        cause = str(error) if isinstance(error, ArgumentError) else summarise(error)
        raise ArgumentError(f"cannot load the drafter {name!r}: {cause}") from error
