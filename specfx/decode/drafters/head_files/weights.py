"""A head's stored tensors, and the checks that each has a place and each place a tensor."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from specfx.decode.drafters.head_files.spec import HeadSpec, NameMap, stored_name
from specfx.decode.drafters.networks import Head
from specfx.decode.loading.quantised.settings import settings_of
from specfx.decode.loading.quantised.weights import QuantisedWeights
from specfx.decode.loading.stored_weights import (
    FLOATS,
    NeedsWholeLoad,
    Source,
    StoredWeights,
    file_of,
)
from specfx.errors import ArgumentError

EMBEDDING = "model.embed_tokens.weight"
BORROWABLE = (EMBEDDING, "lm_head.weight")

_NOT_WEIGHTS = re.compile(r"(model\.)?(d2t|t2d)|.*rotary_emb\.inv_freq")


class NoWeights(ArgumentError):
    """There is no file of weights that a head would have."""


class HeadWeights(QuantisedWeights):
    """A head's tensors, from safetensors or a pickle."""

    def __init__(self, name: str, quantisation: Mapping[str, Any]) -> None:
        self._pickled: dict[str, Tensor] = {}
        if file_of(name, "model.safetensors") or file_of(name, "model.safetensors.index.json"):
            try:
                settings = settings_of(quantisation)
            except NeedsWholeLoad:  # a target's own head is often left plain
                settings = settings_of({})
            super().__init__(name, settings)
            return
        if not (path := file_of(name, "pytorch_model.bin")):
            raise NoWeights("it has no model.safetensors and no pytorch_model.bin")
        self._layers, self._coded, self._pickled = {}, {}, _named_tensors(path)
        self.shapes = {key: list(tensor.shape) for key, tensor in self._pickled.items()}

    def mapped(self, key: str) -> Tensor:
        return self._pickled[key] if self._pickled else super().mapped(key)

    def is_float(self, key: str) -> bool:
        if self._pickled:
            return self._pickled[key].dtype in FLOATS.values()
        return super().is_float(key)


def unpickle(path: str) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ArgumentError(
            f"{Path(path).name} is truncated or damaged, or a pickle that holds more than tensors, "
            "which specfx never runs"
        ) from error


def _named_tensors(path: str) -> dict[str, Tensor]:
    tensors = unpickle(path)
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in tensors.items()
    ):
        raise ArgumentError("pytorch_model.bin does not hold tensors by their names")
    return tensors


def sources_of(head: Head, name_map: NameMap, stored: StoredWeights) -> dict[str, Source]:
    """Where each of the head's tensors is stored. Only those it can borrow may be left out."""
    sources: dict[str, Source] = {}
    for name, tensor in head.state_dict().items():
        key = stored_name(name, name_map)
        source = Source([key]) if key in stored.shapes else stored.stacked_for([key], tensor)
        if source is None:
            if name not in BORROWABLE:
                raise ArgumentError(f"the tensor {stored.first_gap(key, tensor)} is missing")
            continue
        if misfit := stored.misfit(source, tensor.shape):
            taps = head.tapped_shape[0]
            is_by_taps = name.startswith("fc.") and taps > 1
            raise ArgumentError(f"{misfit} for {taps} taps" if is_by_taps else misfit)
        odd = next((each for each in source.keys if not stored.is_float(each)), None)
        if odd and tensor.is_floating_point():
            raise ArgumentError(f"the tensor {odd} is quantised in a way that specfx does not read")
        sources[name] = source
    return sources


def check_all_used(spec: HeadSpec, stored: StoredWeights, sources: list[Source]) -> None:
    used = {key for source in sources for key in source.keys}
    if unused := sorted(
        key
        for key in stored.shapes
        if spec.owns(key) and key not in used and not _NOT_WEIGHTS.fullmatch(key)
    ):
        more = f" and {len(unused) - 1} more" if unused[1:] else ""
        raise ArgumentError(
            f"{spec.family.name} heads with this config have no use for the tensor "
            f"{unused[0]}{more}; it may be of a family that specfx does not support"
        )


def target_ids(spec: HeadSpec, stored: StoredWeights) -> Tensor | None:
    """The target's id of each row of the output head, or None where the two are the same."""
    own, whole = spec.draft_vocabulary, spec.config.vocab_size
    d2t, t2d = (next(iter(stored.keys_for([key, f"model.{key}"])), None) for key in ("d2t", "t2d"))
    if d2t is None:
        if own == whole:
            return None
        raise ArgumentError(f"the tensor d2t is missing, which maps its {own} tokens to {whole}")
    if misfit := stored.misfit(Source([d2t]), [own]):
        raise ArgumentError(misfit)
    if t2d and (misfit := stored.misfit(Source([t2d]), [whole])):
        raise ArgumentError(misfit)
    if (offsets := stored.mapped(d2t)).dtype not in (torch.int64, torch.int32):
        raise ArgumentError(f"the tensor d2t is {offsets.dtype}, and must hold integers")
    if own == whole and not offsets.any():
        return None
    ids = torch.arange(own) + offsets
    if ids.min() < 0 or ids.max() >= whole or len(ids.unique()) < own:
        raise ArgumentError(
            "the tensor d2t must hold offsets: a draft id plus its entry is a distinct target id"
        )
    if t2d and not torch.equal(stored.mapped(t2d).nonzero()[:, 0], ids.sort().values):
        raise ArgumentError("the tensors d2t and t2d do not name the same target tokens")
    return ids


def leave_unloaded(head: Head, name: str) -> None:
    module = head.get_submodule(name.removesuffix(".weight"))
    module.weight = nn.Parameter(torch.empty_like(head.get_parameter(name), device="meta"))
