"""Load one rank's part of a checkpoint, without ever holding the rest."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.utils.hub import cached_file

from specfx.ir.errors import ArgumentError
from specfx.ir.groups import Group
from specfx.parallel.edits import Cut
from specfx.parallel.sharding import cut_from, shard_over

_OLDER_NAMES = {"lm_head.weight": "embed_out.weight"}  # GPT-NeoX


class NeedsWholeLoad(Exception):
    """Only transformers can read this checkpoint. The message says why."""


def load_slices(
    name: str, config: Any, group: Group, dtype: torch.dtype | None, trust_remote_code: bool
) -> PreTrainedModel:
    if getattr(config, "quantization_config", None):
        raise NeedsWholeLoad("it is quantised")
    stored = _Stored(name)
    # Memory that is never written to is never resident, so the whole model costs nothing here.
    with no_init_weights():
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            config,
            dtype=dtype or config.dtype or stored.first_float_dtype(),
            attn_implementation="eager",  # a config could name one that is fetched as code
            trust_remote_code=trust_remote_code,
        )
    model.tie_weights()
    if model._keep_in_fp32_modules or model._keep_in_fp32_modules_strict:
        raise NeedsWholeLoad("transformers keeps some of its weights in another dtype")
    unread = _match_weights(model, stored)

    def fetch(parameter: Tensor, cut: Cut | None) -> Tensor:
        whole = stored.mapped(unread.pop(parameter))
        return (
            cut_from(whole, cut, parameter.dtype) if cut else whole.to(parameter.dtype, copy=True)
        )

    shard_over(model, group, fetch)
    for tensor in list(unread):
        tensor.data = fetch(tensor, None)
    if _file(name, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(name)
    model.eval()
    return model


def _file(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


class _Stored:
    """The tensors in a checkpoint's safetensors files."""

    def __init__(self, name: str) -> None:
        files = ["model.safetensors"]
        if not _file(name, files[0]):
            if not (index := _file(name, "model.safetensors.index.json")):
                raise NeedsWholeLoad("its weights are not in safetensors files")
            files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        self._paths: dict[str, str] = {}
        self.shapes: dict[str, list[int]] = {}
        for path in (str(cached_file(name, file)) for file in files):
            with _open(path) as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    self._paths[key], self.shapes[key] = path, tensors.get_slice(key).get_shape()

    def mapped(self, key: str) -> Tensor:
        """A view of the file. It is opened anew each time, so that pages once read can go."""
        with _open(self._paths[key]) as tensors:
            tensor: Tensor = tensors.get_tensor(key)
        return tensor

    def first_float_dtype(self) -> torch.dtype:
        dtypes = (self.mapped(key).dtype for key in self.shapes)
        return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)


def _open(path: str) -> Any:
    opener: Any = safe_open
    return opener(path, framework="pt")


def _match_weights(model: PreTrainedModel, stored: _Stored) -> dict[Tensor, str]:
    """For each weight and saved buffer, its key in the checkpoint."""
    names: defaultdict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor].append(name)
    prefix, matched = f"{model.base_model_prefix}.", {}
    for tensor, aliases in names.items():
        spellings = (s for a in aliases for s in (a, a.removeprefix(prefix), _OLDER_NAMES.get(a)))
        keys = list(dict.fromkeys(key for key in spellings if key and key in stored.shapes))
        if not keys:
            raise NeedsWholeLoad(f"it does not store {aliases[0]} under that name")
        if stored.shapes[keys[0]] != list(tensor.shape):
            raise ArgumentError(f"missing or misshapen weights: {aliases[0]}")
        if not all(torch.equal(stored.mapped(keys[0]), stored.mapped(key)) for key in keys[1:]):
            raise NeedsWholeLoad(f"its config ties {' to '.join(keys)}, which differ")
        matched[tensor] = keys[0]
    return matched
