"""DFlash: a block of mask tokens attends to itself and to the target's states, in one step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specfx.decode.drafters.heads.base import Head, Sizes, scaled
from specfx.decode.steps.cache import LayerShape
from specfx.ir import ops


@dataclass(frozen=True)
class Block:
    size: int
    mask_token: int
    window_from_anchor: bool  # a sliding window ends at the block, and not at each of its tokens
    embedding_scale: float = 1.0
    target_embedding_scale: float = 1.0  # applies too, under the flag `scale_embedding`
    value_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0


class DFlashHead(Head):
    mask_embedding: Tensor | None  # in place of the mask token's row

    def __init__(
        self,
        config: Any,
        sizes: Sizes,
        dtype: torch.dtype,
        block: Block,
        *,
        sample_from_anchor: bool,
        sliding_window_non_causal: bool,
        is_causal: bool,
        is_neox_style: bool,
        scale_embedding: bool,
    ) -> None:
        super().__init__(config, sizes, dtype, block.logit_scale)
        self.register_buffer("mask_embedding", None, persistent=False)
        self._is_neox_style, self._embedding_scale = is_neox_style, block.embedding_scale
        if scale_embedding:
            self._embedding_scale *= block.target_embedding_scale
        self.fc = self.new_linear(sizes.taps * sizes.target_features, config.hidden_size)
        self.hidden_norm = self.new_norm(config.hidden_size)
        self.block_size, self.mask_token, self._block = block.size, block.mask_token, block
        self.first_draft = 0 if sample_from_anchor else 1
        self._masks = [
            (config.sliding_window, not sliding_window_non_causal)
            if kind == "sliding_attention"
            else (None, is_causal)
            for kind in config.layer_types
        ]

    def layer_shapes(self) -> list[LayerShape]:
        width = self.config.head_dim
        return [
            LayerShape(layer.self_attn.k_proj.out_features // width, width, width, self.dtype)
            for layer in self.model.layers
        ]

    def forward(
        self,
        tokens: Tensor,
        offsets: Tensor,
        keep: Tensor,
        starts: Tensor,
        positions: Tensor,
        states: Tensor,
        context_starts: Tensor,
        context_positions: Tensor,
        *,
        keys: list[Tensor],
        values: list[Tensor],
    ) -> Tensor:
        """States and tokens each have their rows' starts and their positions in the cache.

        `offsets` are the tokens' places in their blocks.
        """
        places = torch.cat([context_starts, starts]), torch.cat([context_positions, positions])
        context = self.hidden_norm(self.fc(states.flatten(1)))
        hidden = self._embed(tokens)
        angles, own_angles = self._angles(hidden, places[1]), self._angles(hidden, positions)
        reaches = {
            mask: self._reach(starts, positions, offsets, *mask)
            for mask in dict.fromkeys(self._masks)
        }
        for index, layer in enumerate(self.model.layers):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            both, by_head = torch.cat([context, normed]), (-1, attention.head_dim)
            query = attention.q_norm(attention.q_proj(normed).unflatten(1, by_head))
            key = attention.k_norm(attention.k_proj(both).unflatten(1, by_head))
            attended = ops.block_attention(
                self._rotate(query, own_angles),
                self._rotate(key, angles),
                scaled(attention.v_proj(both), self._block.value_scale).unflatten(1, by_head),
                keys[index],
                values[index],
                *places,
                *reaches[self._masks[index]],
                attention.scaling,
            )
            hidden = hidden + attention.o_proj(attended.flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.logits(self.norm(hidden)[keep])

    def adjusted(self, logits: Tensor) -> Tensor:
        logits, cap = super().adjusted(logits), self._block.logit_cap
        return (logits / cap).tanh() * cap if cap else logits

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded = self.model.embed_tokens(tokens)
        if self.mask_embedding is not None:
            is_mask = (tokens == self.mask_token)[:, None]
            embedded = torch.where(is_mask, self.mask_embedding, embedded)
        return scaled(embedded, self._embedding_scale)

    def _angles(self, like: Tensor, positions: Tensor) -> list[Tensor]:
        there = positions.to(like.device, non_blocking=True)
        return [each[0, :, None] for each in self.model.rotary_emb(like, there[None])]

    def _rotate(self, x: Tensor, angles: list[Tensor]) -> Tensor:
        if not self._is_neox_style:
            # Neighbours become halves. Queries and keys move alike, so their products stay.
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        rotated: Tensor = ops.rope(x, *angles)
        return rotated

    def _reach(
        self, starts: Tensor, positions: Tensor, offsets: Tensor, window: int | None, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """The first slot that each token sees, and how many more."""
        anchors = positions - offsets
        last = positions if causal else anchors + (self.block_size - 1)
        if window is None:
            return starts, last
        if self._block.window_from_anchor:
            first = (anchors - window).clamp(min=0)
        else:
            first = (positions - (window - 1)).clamp(min=0)
            last = torch.minimum(last, positions + (window - 1))
        return starts + first, last - first
