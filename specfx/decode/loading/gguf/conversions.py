"""What llama.cpp's converter does to a family's tensors, beyond naming them, and how to undo it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Of a config and a count of features: the file's place for each of the model's features.
Order = Callable[[Any, int], Tensor]


class Conversion(NamedTuple):
    """Each table is by the stems of the file's tensors, such as `attn_q`."""

    rows: Mapping[str, Order] = {}
    inputs: Mapping[str, Order] = {}
    values: Mapping[str, Callable[[Tensor], Tensor]] = {}
    norms_add_one: bool = False  # whether it adds the 1 that the model's code adds
    # Tensors that it may join along their rows, and the first part's rows by the config.
    joined: Mapping[str, tuple[str, str, Callable[[Any], int]]] = {}

    def undone(self, stem: str, weight: Tensor) -> Tensor:
        if stem in self.values:
            return self.values[stem](weight)
        return weight - 1 if self.norms_add_one and "norm" in stem else weight


def _places(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _halves_of_pairs(config: Any, count: int) -> Tensor:
    """llama.cpp's RoPE rotates neighbours, and transformers' the two halves of a head."""
    return _places(count).view(-1, config.head_dim // 2, 2).transpose(1, 2).flatten()


def _by_key_head(config: Any, count: int) -> Tensor:
    """In a file, value heads take the key heads in turn. In the model, neighbours share one."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    return _places(count).view(values // keys, keys, -1).transpose(0, 1).flatten()


def _keys_of(config: Any) -> int:
    """With as many queries, which come before them."""
    return int(2 * config.linear_num_key_heads * config.linear_key_head_dim)


def _channels_of(config: Any) -> int:
    return _keys_of(config) + int(config.linear_num_value_heads * config.linear_value_head_dim)


def _values_by_key_head(config: Any, count: int) -> Tensor:
    first = _keys_of(config)
    return torch.cat([_places(first), first + _by_key_head(config, count - first)])


INTERLEAVED = Conversion(rows=dict.fromkeys(("attn_q", "attn_k"), _halves_of_pairs))
GEMMA = Conversion(norms_add_one=True)
DELTA_NET = Conversion(
    rows={
        **dict.fromkeys(("attn_qkv", "ssm_conv1d"), _values_by_key_head),
        **dict.fromkeys(("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), _by_key_head),
    },
    inputs={"ssm_out": _by_key_head},
    values={"ssm_a": lambda decay: decay.neg().log(), "ssm_norm": lambda weight: weight},
    norms_add_one=True,
    joined={
        "attn_qkv_gate": ("attn_qkv", "attn_gate", _channels_of),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", lambda config: config.linear_num_value_heads),
    },
)
