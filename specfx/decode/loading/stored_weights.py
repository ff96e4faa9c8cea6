"""Find a model's weights in a checkpoint's safetensors files, without reading them."""

import json
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file

from specfx.errors import ArgumentError
from specfx.ir.formats import WeightFormat
from specfx.parallel.sharding.edits import Cut

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# How published checkpoints spell a part of a name that transformers has since changed.
_OLDER_SPELLINGS = (
    ("lm_head.weight", "embed_out.weight"),  # GPT-NeoX
    ("model.", "model.language_model."),  # the decoder of Qwen3.5's wrapper, loaded alone
    ("model.", "language_model.model."),  # and of Llama 4's
    ("model.language_model.", "language_model.model."),  # Mistral 3, Gemma 3
    ("lm_head.", "language_model.lm_head."),
    ("model.", "backbone."),  # Nemotron-H
    (".mlp.", ".block_sparse_moe."),  # Mixtral
    ("_moe.experts.gate_up_proj", "_moe.input_linear.weight"),  # GraniteMoE
    ("_moe.experts.down_proj", "_moe.output_linear.weight"),
    ("_moe.router.weight", "_moe.router.layer.weight"),
)
# The projections that each expert's part of a stacked weight is joined from.
_PER_EXPERT = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}


class NeedsWholeLoad(Exception):
    """Only transformers can read this checkpoint. The message says why."""


def file_of(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


@dataclass(frozen=True)
class Source:
    """Where a weight is stored: under one key, or expert by expert."""

    keys: Sequence[str]  # in the order of the weight's elements
    parts: int = 0  # the keys that each expert has

    def shape_of_a_key(self, whole: Sequence[int]) -> list[int]:
        return [whole[1] // self.parts, *whole[2:]] if self.parts else list(whole)


def kept_experts(count: int, cut: Cut | None) -> Sequence[int]:
    return [expert for span in cut.ranges for expert in span] if cut else range(count)


class StoredWeights:
    identity: str | None = None  # the same only for the very same files

    def __init__(self, name: str) -> None:
        files = ["model.safetensors"]
        if not file_of(name, files[0]):
            if not (index := file_of(name, "model.safetensors.index.json")):
                raise NeedsWholeLoad("its weights are not in safetensors files")
            files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        self._paths: dict[str, str] = {}
        self.shapes: dict[str, list[int]] = {}
        self.types: dict[str, str] = {}  # as safetensors name them
        for path in (str(cached_file(name, file)) for file in files):
            with _open(path) as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    self._paths[key], entry = path, tensors.get_slice(key)
                    self.shapes[key], self.types[key] = entry.get_shape(), entry.get_dtype()
        self.identity = ", ".join(map(identity_of, sorted(set(self._paths.values()))))

    def mapped(self, key: str) -> Tensor:
        """A view of the file. It is opened anew each time, so that pages once read can go."""
        with _open(self._paths[key]) as tensors:
            tensor: Tensor = tensors.get_tensor(key)
        return tensor

    def is_float(self, key: str) -> bool:
        """Whether `mapped` gives real numbers. Eight bits without their scales would be none."""
        return self.types[key] in FLOATS

    def formats_of(self, source: Source) -> tuple[WeightFormat, ...]:
        """Those that hold this weight as it is stored, the smallest first. A plain one has none."""
        return ()

    def narrow_type_of(self, source: Source) -> str | None:
        """A word for how a weight is quantised, whether or not a format holds it."""
        return None

    def packed(self, source: Source, format: WeightFormat, cut: Cut | None) -> Tensor:
        """One rank's part of a weight, in one of its formats."""
        raise NotImplementedError

    def order_of(self, source: Source) -> Tensor | None:
        """The order in which `packed` has a weight's inputs, unless that is their own."""
        return None

    def first_float_dtype(self) -> torch.dtype:
        kinds = (self.types.get(key) for key in self.shapes)
        return next((FLOATS[kind] for kind in kinds if kind in FLOATS), torch.float32)

    def keys_for(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(key for key in _spellings(names) if key in self.shapes))

    def stacked_for(self, names: Sequence[str], weight: Tensor) -> Source | None:
        sources = (source for name in _spellings(names) for source in _by_expert(name, weight))
        return next((each for each in sources if self.shapes.keys() >= {*each.keys}), None)

    def first_gap(self, name: str, weight: Tensor) -> str:
        """`name`, or the part of it that is lacking if others are stored expert by expert."""
        for source in _by_expert(name, weight):
            if any(key in self.shapes for key in source.keys):
                return next((key for key in source.keys if key not in self.shapes), name)
        return name

    def misfit(self, source: Source, shape: Sequence[int]) -> str | None:
        shape = source.shape_of_a_key(shape)
        wrong = next((key for key in source.keys if self.shapes[key] != shape), None)
        return wrong and f"the tensor {wrong} is {self.shapes[wrong]}, and should be {shape}"


def _by_expert(name: str, weight: Tensor) -> Iterator[Source]:
    """Each way in which a weight of stacked experts may be stored in parts."""
    owner, _, own = name.rpartition(".")
    experts = range(len(weight) if weight.ndim == 3 else 0)
    for parts in _PER_EXPERT.get(own, ()) if experts else ():
        yield Source([f"{owner}.{e}.{part}.weight" for e in experts for part in parts], len(parts))


def _spellings(names: Sequence[str]) -> Iterator[str]:
    yield from names
    yield from (name.replace(new, old) for name in names for new, old in _OLDER_SPELLINGS)


def identity_of(path: str) -> str:
    file = Path(path).resolve()
    status = file.stat()
    if file.parent.name == "blobs" and len(file.name) == 64:  # the Hub's name is its SHA-256
        return f"{file.name} {status.st_size}"
    place = socket.gethostname(), status.st_dev, status.st_ino
    return repr((place, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _open(path: str) -> Any:
    opener: Any = safe_open
    try:
        return opener(path, framework="pt")
    except SafetensorError as error:
        raise ArgumentError(f"{Path(path).name} is truncated or damaged ({error})") from error
