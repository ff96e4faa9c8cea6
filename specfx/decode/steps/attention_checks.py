"""Whether what a layer asks of attention is what `cached_attention` computes."""

import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from specfx.decode.steps.attention import MaskRule
from specfx.decode.steps.step import scoring_of
from specfx.errors import SpecfxError
from specfx.ir import ops
from specfx.ir.ops.attention import Reach

_APPLIED = ("scaling", "softcap", "s_aux", "alibi", "indices")
# They pass by on their way elsewhere. The mask has the last word on the window.
_HARMLESS = (
    *("position_ids", "cache_position", "logits_to_keep", "use_cache", "return_dict"),
    *("cache", "past_key_values", "sliding_window", "is_causal", "output_router_logits"),
)
_NOT_CAUSAL = "its attention is bidirectional, or has a mask that is no causal window or chunk"


def check_settings(settings: dict[str, Any]) -> None:
    for name, setting in settings.items():
        is_set = isinstance(setting, Tensor) or bool(setting)
        if is_set and name not in (*_APPLIED, *_HARMLESS):
            raise SpecfxError(f"its attention takes `{name}`, which cached attention does not")
    if settings.get("is_causal") is False:
        raise SpecfxError(_NOT_CAUSAL)


def reach_of(layer: Any, mask: Any, last_position: int, device: torch.device) -> Reach:
    """Windows and chunks are given by a size alike, so this tries the mask's rule."""
    if not isinstance(mask, MaskRule):
        raise SpecfxError("it builds its attention mask without transformers' mask interface")
    size, window = mask.window or last_position, mask.window or 0
    if device.type == "meta":  # where the rule for chunks, which reads a tensor, has no result
        if window == getattr(getattr(layer, "config", None), "attention_chunk_size", None):
            return Reach(window, is_chunked=True)
        device = torch.device("cpu")
    powers = [1 << power for power in range(last_position.bit_length())]
    near = [size - 1, size, size + 1, 2 * size, 2 * size + 1]
    points = torch.tensor([0, *powers, *near, last_position], device=device).clamp(min=0)
    queries, keys, zero = points[:, None], points[None, :], points.new_zeros(())
    with suppress(IndexError, RuntimeError):  # a rule that reads other tensors of its own
        allowed = mask.allows(zero, zero, queries, keys)
        for reach in (Reach(window), Reach(window, is_chunked=True)):
            if (allowed == (keys <= queries) & (keys >= reach.first_seen(queries))).all():
                return reach
    raise SpecfxError(_NOT_CAUSAL)


def check_selection(mask: Any, indices: Tensor) -> None:
    """The mask of a layer with an indexer must say no more than its indices do."""
    if isinstance(mask, Tensor) and not mask.is_meta:
        keys = torch.arange(mask.shape[-1], device=mask.device)
        selected = (indices[0, ..., None] == keys).any(1)
        if mask.dtype != torch.bool and torch.equal(mask[0, 0] == 0, selected):
            return
    if not (mask is None or getattr(mask, "is_meta", False)):
        raise SpecfxError("its attention has a mask beside the keys that its indexer picks")


def slopes_of(bias: Tensor, heads: int) -> Tensor:
    """ALiBi's bias grows evenly from key to key, and is the same for every query."""
    if bias.shape[-3:-1] == (heads, 1):
        steps = bias.float().reshape(heads, -1).diff()
        slack = 2 * torch.finfo(bias.dtype).eps * bias.float().abs().reshape(heads, -1).amax(1)
        if bias.is_meta or ((steps - steps[:, :1]).abs() <= slack[:, None]).all():
            return steps[:, 0].clone()
    raise SpecfxError("it adds a bias to its attention that is not ALiBi")


def sources_of(module: nn.Module) -> list[Any]:
    """The Python modules that define its class and the classes of its parts, its own first."""
    kinds = dict.fromkeys(kind for part in module.modules() for kind in type(part).__mro__)
    names = (kind.__module__ for kind in kinds)
    return [sys.modules.get(name) for name in names if name != PreTrainedModel.__module__]


def check_definition(layer: Any, operands: tuple[Tensor, ...], settings: dict[str, Any]) -> None:
    """A family defines its attention by an eager function, which may do more than it is told."""
    defined = (getattr(source, "eager_attention_forward", None) for source in sources_of(layer))
    if not (definition := next(filter(None, defined), None)) or operands[0].is_meta:
        return
    tokens, device, generator = 4, operands[0].device, torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(tokens, x.shape[1], x.shape[3], generator=generator, device="cpu").float()
        for x in operands
    )
    mask = query.new_full((1, 1, tokens, tokens), -torch.inf).triu(1)
    given = (x.transpose(0, 1)[None] for x in (query, key, value))
    with torch.autocast(device.type, enabled=False):
        theirs = definition(layer, *(x.to(device) for x in (*given, mask)), **settings)[0]
    positions = torch.arange(tokens, device="cpu")
    keys, values = (x.transpose(0, 1).clone() for x in (key, value))
    scale, softcap, sinks = scoring_of(query, settings)
    scalars = scale, 0, softcap, None if sinks is None else sinks.cpu()
    with torch.autocast("cpu", enabled=False):
        ours = ops.cached_attention(
            query, key, value, keys, values, 0 * positions, positions, *scalars
        )
    if (theirs[0].cpu() - ours).norm() > 1e-2 * ours.norm():
        raise SpecfxError("its own attention function is not plain softmax attention")
