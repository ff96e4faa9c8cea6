"""Multi-head latent attention, which caches one short vector in the place of all heads' keys.

A head's key is a linear function of that latent, joined to a rotary part that all heads share. So
is its value. The two functions can move to the query and to the result, and then no key is made.
"""

from collections.abc import Set
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specfx.backend.dynamo.modules import hooks_of
from specfx.ir import ops


def is_latent(cached: Any, key: Tensor) -> bool:
    """Whether a layer gave transformers' cache less than the keys that it attends to."""
    if cached is None or not all(isinstance(each, Tensor) and each.ndim == 4 for each in cached):
        return False
    return bool(cached[0].shape[1] == cached[1].shape[1] == 1 and cached[0].shape != key.shape)


def find_expansion(layer: nn.Module, cached: Any, key: Tensor, value: Tensor) -> str:
    """The name of the plain linear layer that is seen to make these keys and values, or ""."""
    latent, rotary = cached
    heads, own = key.shape[1], key.shape[3] - rotary.shape[3]
    shape = heads * (own + value.shape[3]), latent.shape[3]
    child: Any
    for name, child in layer.named_children():
        if _is_plain(child) and child.weight.shape == shape and child.weight.dtype == key.dtype:
            made = F.linear(latent, child.weight).view(1, key.shape[2], heads, -1).transpose(1, 2)
            pairs = made[..., :own], rotary.expand(-1, heads, -1, -1), made[..., own:]
            if key.is_meta or torch.equal(torch.cat(pairs, -1), torch.cat([key, value], -1)):
                return name
    return ""


class Expansions:
    """The layers whose weights a step reads in place of calling them."""

    def __init__(self, model: nn.Module, names: Set[str]) -> None:
        children = ((m, *each) for m in model.modules() for each in m.named_children())
        self._places = [
            (m, name) for m, name, child in children if name in names and _is_plain(child)
        ]

    def have_changed(self) -> bool:
        return not all(_is_plain(getattr(layer, name)) for layer, name in self._places)


def _is_plain(layer: Any) -> bool:
    is_linear = getattr(layer.forward, "__func__", None) is nn.Linear.forward
    is_bare = is_linear and layer.bias is None and not hooks_of([layer])
    return is_bare and type(layer.weight) is nn.Parameter


def attend_to_latents(
    query: Tensor, weight: Tensor, latent: Tensor, rotary: Tensor, state: Any, scalars: Any
) -> Tensor:
    """`weight` is the expansion's. The other tensors are [tokens, heads, features]."""
    heads, width, own = query.shape[1], latent.shape[2], query.shape[2] - rotary.shape[2]
    by_head = weight.view(heads, -1, width)
    absorbed = ops.head_linear(query[..., :own], by_head[:, :own].transpose(1, 2))
    query, key = torch.cat([absorbed, query[..., own:]], -1), torch.cat([latent, rotary], -1)
    attended = ops.latent_attention(query, key, *state, width, *scalars)
    out: Tensor = ops.head_linear(attended, by_head[:, own:])
    return out
