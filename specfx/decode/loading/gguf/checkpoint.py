"""A GGUF file as a checkpoint, with its own config, tokenizer and chat template."""

from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers import PreTrainedModel

from specfx.decode.loading.checkpoints import Checkpoint
from specfx.decode.loading.gguf.configs import config_of
from specfx.decode.loading.gguf.files import GgufFiles
from specfx.decode.loading.gguf.names import ROPE_DIVISORS, Tensors
from specfx.decode.loading.gguf.weights import GgufWeights, widened
from specfx.decode.loading.packing import formats_for
from specfx.decode.loading.slices import fill, match_weights, unfilled_model
from specfx.decode.loading.stored_weights import StoredWeights
from specfx.decode.pipeline.plan import PipelineStage
from specfx.errors import ArgumentError
from specfx.ir.comm.groups import Group

_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "<eos>"),
}


class GgufCheckpoint(Checkpoint):
    def tokenizer(self) -> Any:
        with self._explained("tokenizer"):
            if Version(transformers.__version__).release < (5, 18):
                raise ArgumentError(
                    "that needs transformers 5.18 or later; upgrade it, or pass `tokenizer=`"
                )
            from specfx.decode.loading.gguf.tokenizers import tokenizer_of

            return tokenizer_of(self._files.metadata)

    def _load_config(self) -> Any:
        with self._explained("model"):
            self._files = GgufFiles(self.name)
            return config_of(self._files)

    def _stored_at_hand(self, model: PreTrainedModel) -> StoredWeights:
        tensors = Tensors(self._files, self.config)
        wanted = {name: (w.shape, tensors.take_for(name)) for name, w in model.named_parameters()}
        tensors.check_all_taken(type(model).__name__, of_mtp=False)
        return GgufWeights(self._files, self.config, wanted)

    def _load_weights(self, group: Group | None, stage: PipelineStage | None) -> PreTrainedModel:
        files, weightless = self._files, self._build_weightless()
        with self._explained("model"):
            # Without memory first, since the metadata may describe more than the file holds.
            stored = self._stored_at_hand(weightless)
            model = unfilled_model(self.config, self.loading.dtype or torch.bfloat16, False)
            formats = formats_for(model, self.loading.weights)
            fill(model, stored, match_weights(model, stored), group, formats=formats, stage=stage)
            if ROPE_DIVISORS in files.tensors:
                rotary = model.get_decoder().rotary_emb
                rotary.inv_freq = rotary.inv_freq / widened(files.tensors[ROPE_DIVISORS])
        stops = (
            files.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")
        )
        # llama.cpp knows these by their text, and a file names only some of them.
        tokens = files.metadata.get("tokenizer.ggml.tokens", ())
        ends = {*stops, *(index for index, token in enumerate(tokens) if token in _ENDS)}
        model.generation_config.eos_token_id = sorted(ends - {None}) or None
        return model
