"""The MTP modules in a GGUF file, which holds them as further layers of its model."""

from collections.abc import Iterator
from typing import Any

import torch

from specfx.decode.drafters.families import mtp
from specfx.decode.drafters.head_files.metadata import HeadMetadata
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.drafters.head_files.spec import HeadSpec, stored_name
from specfx.decode.loading.gguf.configs import config_of
from specfx.decode.loading.gguf.files import GgufFiles
from specfx.decode.loading.gguf.names import Tensors
from specfx.decode.loading.gguf.weights import GgufWeights

# The parts that all modules share lie in the first one's layer.
_STEMS = {
    "fc.weight": "eh_proj",
    "embedding_norm.weight": "enorm",
    "hidden_norm.weight": "hnorm",
    "norm.weight": "shared_head_norm",
}
_OPTIONAL_STEMS = {
    "model.embed_tokens.weight": "embed_tokens",
    "lm_head.weight": "shared_head_head",
}


class GgufMtp:
    def __init__(self, name: str) -> None:
        self._files = GgufFiles(name)
        self._config = config_of(self._files)
        self.has_modules = bool(getattr(self._config, "mtp_num_hidden_layers", 0))
        self.has_a_model = any(each.startswith("blk.0.") for each in self._files.tensors)

    def read(self, target: Any) -> tuple[HeadSpec, GgufWeights]:
        settings = Settings(self._config.to_dict())
        spec = mtp.MTP.read(HeadMetadata(settings, mtp.presumed_names(settings), target))
        tensors, wanted = Tensors(self._files, self._config), dict[str, Any]()
        for index in range(len(spec.modules)):
            wanted |= dict(self._weights_of(spec, index, tensors))
        tensors.check_all_taken("an MTP module", of_mtp=True)
        return spec, GgufWeights(self._files, self._config, wanted)

    def _weights_of(self, spec: HeadSpec, index: int, tensors: Tensors) -> Iterator[Any]:
        layer = self._config.num_hidden_layers + index
        with torch.device("meta"):
            weights = spec.build(torch.float32, index).state_dict()
        for name, weight in weights.items():
            key = stored_name(name, spec.modules[index].name_map)
            stored = f"blk.{layer}.nextn.{(_STEMS | _OPTIONAL_STEMS).get(name)}.weight"
            if name.startswith("model.layers.0."):
                yield key, (weight.shape, tensors.take_for(name.replace(".0.", f".{layer}.", 1)))
            elif not index and (name in _STEMS or stored in tensors):
                yield key, (weight.shape, tensors.take(stored))
