"""The small networks that draft from a target's hidden states, made of transformers' layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel

from specfx.decode.steps.states import LayerState, Slots


class HeadArgs(NamedTuple):
    """What the network of every family is built from."""

    config: Any  # of its layers
    dtype: torch.dtype
    taps: int
    target_features: int
    draft_vocabulary: int
    logit_scale: float


class Head(nn.Module):
    """A few layers, an embedding and an output head.

    It offers as much of a transformers model as sharding and the runners use.
    """

    target_ids: Tensor | None  # of each row of a reduced output head

    def __init__(self, args: HeadArgs) -> None:
        super().__init__()
        config, dtype, self.logit_scale = args.config, args.dtype, args.logit_scale
        # A config could name an attention function that is fetched as code.
        self.model: Any = AutoModel.from_config(config, dtype=dtype, attn_implementation="eager")
        self.config, self.dtype = self.model.config, dtype
        self.tapped_shape: tuple[int, ...] = args.taps, args.target_features
        if hasattr(self.model, "norm_f"):  # Nemotron-H's names
            self.model.embed_tokens, self.model.norm = self.model.embeddings, self.model.norm_f
            self.model.embeddings, self.model.norm_f = None, nn.Identity()
        # The next step may need the state before the final norm.
        self.norm: Any = self.model.norm
        self._norm_class, self.model.norm = type(self.norm), nn.Identity()
        self.draft_vocabulary = args.draft_vocabulary
        self.lm_head = self.new_linear(config.hidden_size, args.draft_vocabulary)
        self.register_buffer("target_ids", None, persistent=False)

    @staticmethod
    def joins_taps(flags: Mapping[str, bool]) -> bool:
        """Whether it reads several taps, when it is built with these flags."""
        return False

    def read_extras(self, checkpoint: str) -> dict[str, Tensor]:
        """The buffers that a checkpoint keeps outside its files of weights, by name."""
        return {}

    def check_loaded(self) -> None:
        """Raises if the stored values make no sense."""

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
        eps = getattr(self.config, "rms_norm_eps", None) or self.config.layer_norm_epsilon
        return self._norm_class(features, eps=eps).to(self.dtype)

    def logits(self, states: Tensor) -> Tensor:
        """Over the target's vocabulary. A token that the head lacks is never drafted."""
        return self.in_target_ids(self.adjusted(self.lm_head(states)))

    def in_target_ids(self, own: Tensor) -> Tensor:
        if self.target_ids is None:
            return own
        whole = own.new_full((*own.shape[:-1], self.config.vocab_size), -torch.inf)
        return whole.index_copy(-1, self.target_ids, own)

    def adjusted(self, logits: Tensor) -> Tensor:
        return scaled(logits, self.logit_scale)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


@dataclass(frozen=True)
class Output:
    logits: Tensor  # [1, kept tokens, vocabulary]
    states: Tensor  # [tokens, *own_shape]


class ChainHead(Head):
    """A head that predicts a token from the one before it and that one's hidden state."""

    def __init__(self, args: HeadArgs, norm_output: bool) -> None:
        super().__init__(args)
        self.own_shape: tuple[int, ...] = 1, args.config.hidden_size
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


class BlockHead(Head):
    """A head that predicts a block of tokens at once. `BlockRunner` calls it."""

    block_size: int
    mask_token: int  # fills the block after its first token
    first_draft: int  # the first place in the block that gives a draft

    def layer_states(self) -> list[LayerState]:
        width = self.config.head_dim
        return [
            Slots(layer.self_attn.k_proj.out_features // width, (width, width), self.dtype)
            for layer in self.model.layers
        ]


class Walk(NamedTuple):
    """What a `WalkingHead` gives for one place in each row's block."""

    logits: Tensor  # over the target's vocabulary
    memory: Tensor  # for the next place
    confidence: Tensor | None = None  # the chance that this place's draft is accepted


class WalkingHead(BlockHead):
    """After its one step, it corrects each place's logits by the token that was drafted before.

    So its step gives two tensors: the logits of its own output head, and the states behind them.
    """

    memory_features = 1
    is_confident = False  # whether it gives a confidence

    def walk(self, previous: Tensor, logits: Tensor, states: Tensor, memory: Tensor) -> Walk:
        raise NotImplementedError
