"""Which of a GGUF file's tensors hold each weight of a transformers model."""

from typing import Any

import gguf

from specfx.decode.loading.gguf.configs import architecture_of
from specfx.decode.loading.gguf.files import GgufFiles, StoredTensor
from specfx.errors import ArgumentError

ROPE_DIVISORS = "rope_freqs.weight"  # how a file holds Llama 3's scaling of RoPE

# The package's table has the names of checkpoints, which transformers changes for mixtures.
_IN_A_MIXTURE = {
    "experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "experts.down_proj": ("ffn_down_exps.weight",),
    "router.weight": ("ffn_gate_inp.weight",),
    "gate.weight": ("ffn_gate_inp.weight",),
}
_FUSED_EXPERTS = "ffn_gate_up_exps.weight"


class Tensors:
    """Hands out a file's tensors, each of them once. `config` is the file's own."""

    def __init__(self, files: GgufFiles, config: Any) -> None:
        architecture, self._layers = architecture_of(files), config.num_hidden_layers
        self._blocks = self._layers + getattr(config, "mtp_num_hidden_layers", 0)
        kinds: Any = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        kind = kinds[files.metadata["general.architecture"]]
        self._table = gguf.get_tensor_name_map(kind, self._blocks)
        self._by_ending = {**_IN_A_MIXTURE, **architecture.stems}
        self._unused: dict[str, StoredTensor] = {}
        for tensor in files.tensors.values():
            parts = [tensor]
            if joined := architecture.conversion.joined.get(tensor.stem):
                first, second, rows = *joined[:2], joined[2](config)
                parts = [tensor.part(first, slice(rows)), tensor.part(second, slice(rows, None))]
            self._unused |= {part.name: part for part in parts}

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def take(self, *names: str) -> list[StoredTensor]:
        if lacking := [each for each in names if each not in self._unused]:
            raise ArgumentError(f"it has no tensor {lacking[0]}")
        return [*map(self._unused.pop, names)]

    def take_for(self, weight: str) -> list[StoredTensor]:
        """By the weight's name in transformers."""
        words = weight.split(".")
        if not (endings := self._by_ending.get(".".join(words[-2:]))):
            return self.take(self._table.get_name(weight, (".weight", ".bias")) or weight)
        if endings[1:] and (fused := f"blk.{words[2]}.{_FUSED_EXPERTS}") in self:
            return self.take(fused)
        return self.take(*(f"blk.{words[2]}.{ending}" for ending in endings))

    def check_all_taken(self, owner: str, of_mtp: bool) -> None:
        """Either those of the MTP modules, or all others."""
        modules = tuple(f"blk.{index}." for index in range(self._layers, self._blocks))
        for name in self._unused:
            if name.startswith(modules) == of_mtp and name != ROPE_DIVISORS:
                raise ArgumentError(f"{owner} has no place for its tensor {name}")
