"""EAGLE-1, whose weights EAGLE-2 uses too, and EAGLE-3."""

from typing import Any

import torch
from torch import Tensor, nn

from specfx.decode.drafters.heads.base import ChainHead, Sizes

_INPUTS = ("q_proj", "k_proj", "v_proj")


def _keep_head_norms(trunk: Any, keeps: bool) -> None:
    """Without them, Qwen3's layers are Llama's."""
    for layer in () if keeps else trunk.layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = nn.Identity()


class Eagle1Head(ChainHead):
    """It imitates the target's last state, which is already normalised, so it lacks two norms."""

    def __init__(
        self,
        config: Any,
        sizes: Sizes,
        dtype: torch.dtype,
        *,
        norms_heads: bool,
        logit_scale: float,
        bias: bool,
        qkv_bias: bool,
    ) -> None:
        super().__init__(config, sizes, dtype, norm_output=False, logit_scale=logit_scale)
        _keep_head_norms(self.model, norms_heads)
        width, first = config.hidden_size, self.model.layers[0]
        self.fc = self.new_linear(2 * width, width, bias)
        self.norm, first.input_layernorm = nn.Identity(), nn.Identity()
        for layer in self.model.layers if qkv_bias else ():
            for name in _INPUTS:
                outputs = getattr(layer.self_attn, name).out_features
                setattr(layer.self_attn, name, self.new_linear(width, outputs, bias=True))

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        joined: Tensor = self.fc(torch.cat([embedded, states[:, 0]], -1))
        return joined


class Eagle3Head(ChainHead):
    """The target's states come as [tokens, taps, features], and its own as [tokens, features]."""

    def __init__(
        self,
        config: Any,
        sizes: Sizes,
        dtype: torch.dtype,
        *,
        norms_heads: bool,
        logit_scale: float,
        use_aux_hidden_state: bool,
        norm_before_fc: bool,
        fc_norm: bool,
        norm_before_residual: bool,
        norm_output: bool,
        norm_before_head: bool,
    ) -> None:
        super().__init__(config, sizes, dtype, norm_output, logit_scale)
        _keep_head_norms(self.model, norms_heads)
        width, joined = config.hidden_size, sizes.taps * sizes.target_features
        self.own_shape, self.norm_before_head = (width,), norm_before_head
        self.fc = self.new_linear(joined, width) if use_aux_hidden_state else nn.Identity()
        self.input_norm = self.new_norm(joined) if norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            self.new_norm(sizes.target_features) for _ in range(sizes.taps * fc_norm)
        )
        first = self.model.layers[0]
        for name in _INPUTS:
            narrow = getattr(first.self_attn, name)
            wide = self.new_linear(2 * width, narrow.out_features, narrow.bias is not None)
            setattr(first.self_attn, name, wide)
        self.model.layers[0] = _WideLayer(first, self.new_norm(width), norm_before_residual)

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        if states.ndim == 3:
            if len(self.fc_norm):
                states = torch.cat([f(states[:, i]) for i, f in enumerate(self.fc_norm)], -1)
            states = self.fc(self.input_norm(states.flatten(1)))
        return torch.cat([embedded, states], -1)


class _WideLayer(nn.Module):
    """Attends over the embedding and the state side by side. Only the state is the residual."""

    def __init__(self, layer: Any, hidden_norm: nn.Module, norm_before_residual: bool) -> None:
        super().__init__()
        self.input_layernorm, self.hidden_norm = layer.input_layernorm, hidden_norm
        self.self_attn, self.mlp = layer.self_attn, layer.mlp
        self.post_attention_layernorm = layer.post_attention_layernorm
        self.norm_before_residual = norm_before_residual

    def forward(self, joined: Tensor, **settings: Any) -> Tensor:
        embedded, state = joined.chunk(2, -1)
        normed = self.hidden_norm(state)
        both = torch.cat([self.input_layernorm(embedded), normed], -1)
        residual = normed if self.norm_before_residual else state
        hidden = residual + self.self_attn(hidden_states=both, **settings)[0]
        return torch.add(hidden, self.mlp(self.post_attention_layernorm(hidden)))
