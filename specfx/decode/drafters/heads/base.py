"""What every head has: a few of a model family's layers, an embedding and an output head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel


class Sizes(NamedTuple):
    taps: int
    target_features: int
    draft_vocabulary: int


class Head(nn.Module):
    """Offers as much of a transformers model as sharding and the runners use."""

    target_ids: Tensor | None  # of each row of a reduced output head

    def __init__(self, config: Any, sizes: Sizes, dtype: torch.dtype, logit_scale: float) -> None:
        super().__init__()
        self.logit_scale = logit_scale
        # A config could name an attention function that is fetched as code.
        self.model: Any = AutoModel.from_config(config, dtype=dtype, attn_implementation="eager")
        self.config, self.dtype = self.model.config, dtype
        self.tapped_shape: tuple[int, ...] = sizes.taps, sizes.target_features
        # The next step may need the state before the final norm.
        self.norm: Any = self.model.norm
        self._norm_class, self.model.norm = type(self.norm), nn.Identity()
        self.lm_head = self.new_linear(config.hidden_size, sizes.draft_vocabulary)
        self.register_buffer("target_ids", None, persistent=False)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def get_input_embeddings(self) -> Any:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> Any:
        return self.lm_head

    def new_linear(self, inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
        return nn.Linear(inputs, outputs, bias, dtype=self.dtype)

    def new_norm(self, features: int) -> Any:
        return self._norm_class(features, eps=self.config.rms_norm_eps).to(self.dtype)

    def logits(self, states: Tensor) -> Tensor:
        """Over the target's vocabulary. A token that the head lacks is never drafted."""
        own = self.adjusted(self.lm_head(states))
        if self.target_ids is None:
            return own
        whole = own.new_full((*own.shape[:-1], self.config.vocab_size), -torch.inf)
        return whole.index_copy(-1, self.target_ids, own)

    def adjusted(self, logits: Tensor) -> Tensor:
        return scaled(logits, self.logit_scale)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


class Output(NamedTuple):
    logits: Tensor  # [1, kept tokens, vocabulary]
    states: Tensor  # [tokens, *own_shape]


class ChainHead(Head):
    """Predicts a token from the one before it, and from the state that predicted that one."""

    def __init__(
        self,
        config: Any,
        sizes: Sizes,
        dtype: torch.dtype,
        norm_output: bool,
        logit_scale: float = 1.0,
    ) -> None:
        super().__init__(config, sizes, dtype, logit_scale)
        self.own_shape: tuple[int, ...] = 1, config.hidden_size
        self.norm_output, self.norm_before_head = norm_output, True

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        """The first layer's input, of [tokens, features] and [tokens, taps, features]."""
        raise NotImplementedError

    def forward(
        self, input_ids: Tensor, states: Tensor, logits_to_keep: Tensor, **settings: Any
    ) -> Output:
        joined = self.join(self.model.embed_tokens(input_ids)[0], states)
        hidden = self.model(inputs_embeds=joined[None], **settings).last_hidden_state
        normed = self.norm(hidden)
        kept = (normed if self.norm_before_head else hidden)[:, logits_to_keep]
        onward = normed if self.norm_output else hidden
        return Output(self.logits(kept), onward.reshape(-1, *self.own_shape))
