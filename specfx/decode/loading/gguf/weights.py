"""A GGUF file's tensors, under the names and in the order that a transformers model has them."""

from collections.abc import Callable
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel

from specfx.decode.loading.gguf.configs import architecture_of
from specfx.decode.loading.gguf.files import GgufFiles, StoredTensor
from specfx.decode.loading.stored_weights import FLOATS, Source, StoredWeights, identity_of
from specfx.errors import ArgumentError
from specfx.ir.formats import FAMILIES, WeightFormat
from specfx.lowering.base import Unavailable
from specfx.lowering.cpu.gguf import TYPES, addresses_of, repacked
from specfx.parallel.edits import Cut, cut_from

ROPE_DIVISORS = "rope_freqs.weight"  # how a file holds Llama 3's scaling of RoPE

# The package's table has the names of checkpoints, which transformers changes for mixtures.
_IN_A_MIXTURE = {
    "experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    "experts.down_proj": ("ffn_down_exps",),
    "router.weight": ("ffn_gate_inp",),
    "gate.weight": ("ffn_gate_inp",),
}


class GgufWeights(StoredWeights):
    def __init__(self, files: GgufFiles, model: PreTrainedModel) -> None:
        self.identity = ", ".join(identity_of(str(path)) for path in files.paths)
        self._architecture, self._head_dim = architecture_of(files), model.config.head_dim
        self._parts = _parts_by_name(files, model)
        self.shapes = {name: _joined_shape(parts) for name, parts in self._parts.items()}
        for name, weight in model.named_parameters():
            if self.shapes[name] != list(weight.shape):
                first = self._parts[name][0]
                raise ArgumentError(
                    f"the tensor {first.name} is {list(first.shape)}, which its metadata rules out"
                )

    def mapped(self, key: str) -> Tensor:
        weight = self._joined(key, widened)
        return weight - 1 if self._architecture.norms_add_one and "norm" in key else weight

    def is_float(self, key: str) -> bool:
        return True

    def formats_of(self, source: Source) -> tuple[WeightFormat, ...]:
        kind, *others = {part.kind.name.lower() for part in self._parts[source.keys[0]]}
        is_matrix = len(self.shapes[source.keys[0]]) > 1
        return FAMILIES[kind] if kind in TYPES and is_matrix and not others else ()

    def narrow_type_of(self, source: Source) -> str | None:
        kinds = {part.kind.name for part in self._parts[source.keys[0]]} - FLOATS.keys()
        return " with ".join(sorted(kinds)) or None

    def packed(self, source: Source, format: WeightFormat, cut: Cut | None) -> Tensor:
        """Only the features' addresses are joined, reordered and cut, so each byte moves once."""
        key, inputs = source.keys[0], range(self.shapes[source.keys[0]][-1])
        maps = {part: torch.from_numpy(part.mapped()) for part in self._parts[key]}
        addresses = self._joined(key, lambda part: addresses_of(maps[part]))
        if cut and cut.dim == addresses.ndim:
            (inputs,) = cut.ranges
            addresses += inputs.start // format.scaling.block * self._parts[key][0].blocks_shape[-1]
        elif cut:
            addresses = cut_from(addresses, cut)
        try:
            return repacked(addresses, format.name, len(inputs))
        except Unavailable as error:
            raise ArgumentError(f"specfx repacks GGUF's blocks in C++, and {error}") from None

    def _joined(self, key: str, read: Callable[[StoredTensor], Tensor]) -> Tensor:
        first, *others = self._parts[key]
        if others:
            return torch.cat([*map(read, self._parts[key])], 1)
        if self._architecture.interleaves and first.name.split(".")[-2] in ("attn_q", "attn_k"):
            pairs = torch.unflatten(read(first), 0, (-1, self._head_dim // 2, 2))
            return pairs.transpose(1, 2).flatten(0, 2)
        return read(first)


def widened(tensor: StoredTensor) -> Tensor:
    data = tensor.mapped().reshape(*tensor.shape[:-1], -1)
    if tensor.kind.name in FLOATS:
        return torch.from_numpy(data).view(FLOATS[tensor.kind.name])
    try:
        return torch.from_numpy(gguf.dequantize(data, tensor.kind))
    except NotImplementedError:
        cause = f"the tensor {tensor.name} is {tensor.kind.name}, which specfx cannot read"
        raise ArgumentError(cause) from None


def _parts_by_name(files: GgufFiles, model: PreTrainedModel) -> dict[str, list[StoredTensor]]:
    """Every weight must be in the file, and every tensor of the file must be used."""
    kinds: Any = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    layers = model.config.num_hidden_layers
    table = gguf.get_tensor_name_map(kinds[files.metadata["general.architecture"]], layers)
    unused, parts = dict(files.tensors), {}
    stems_by_ending = {**_IN_A_MIXTURE, **architecture_of(files).stems}
    for name, _ in model.named_parameters():
        words = name.split(".")
        if stems := stems_by_ending.get(".".join(words[-2:])):
            theirs = [f"blk.{words[2]}.{stem}.weight" for stem in stems]
        else:
            theirs = [table.get_name(name, try_suffixes=(".weight", ".bias")) or name]
        if lacking := [each for each in theirs if each not in unused]:
            raise ArgumentError(f"it has no tensor {lacking[0]}")
        parts[name] = [*map(unused.pop, theirs)]
    if extra := [name for name in unused if name != ROPE_DIVISORS]:
        raise ArgumentError(f"{type(model).__name__} has no place for its tensor {extra[0]}")
    return parts


def _joined_shape(parts: list[StoredTensor]) -> list[int]:
    shape = list(parts[0].shape)
    if odd := next((part for part in parts if part.shape != parts[0].shape), None):
        raise ArgumentError(f"the tensor {odd.name} is {list(odd.shape)}, unlike {parts[0].name}")
    return [shape[0], sum(part.shape[1] for part in parts), *shape[2:]] if parts[1:] else shape
