"""Whether what a layer asks of attention is what `cached_attention` computes."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from specfx.decode.steps.attention import MaskRule
from specfx.errors import SpecfxError
from specfx.ir import ops

_APPLIED = ("scaling", "softcap")
# They pass by on their way elsewhere. The mask has the last word on the window.
_HARMLESS = (
    *("position_ids", "cache_position", "logits_to_keep", "use_cache", "return_dict"),
    *("cache", "past_key_values", "sliding_window", "is_causal", "output_router_logits"),
)
_NOT_CAUSAL = "its attention is chunked or bidirectional, not causal or sliding-window"


def check_settings(settings: dict[str, Any]) -> None:
    for name, setting in settings.items():
        is_set = isinstance(setting, Tensor) or bool(setting)
        if is_set and name not in (*_APPLIED, *_HARMLESS):
            raise SpecfxError(f"its attention takes `{name}`, which cached attention does not")
    if settings.get("is_causal") is False:
        raise SpecfxError(_NOT_CAUSAL)


def window_of(mask: Any, last_position: int) -> int:
    """The window of a causal mask, or 0. Chunked masks have a size too, so try the rule."""
    if not isinstance(mask, MaskRule):
        raise SpecfxError("it builds its attention mask without transformers' mask interface")
    reach = mask.window or last_position
    powers = [1 << power for power in range(last_position.bit_length())]
    near = [reach - 1, reach, reach + 1, 2 * reach, 2 * reach + 1]
    points = torch.tensor([0, *powers, *near, last_position], device="cpu").clamp(min=0)
    queries, keys, zero = points[:, None], points[None, :], points.new_zeros(())
    expected = (keys <= queries) & (queries - keys < (mask.window or torch.inf))
    try:
        is_causal = bool((mask.allows(zero, zero, queries, keys).cpu() == expected).all())
    except (IndexError, RuntimeError):  # the rule reads tensors of its own
        is_causal = False
    if not is_causal:
        raise SpecfxError(_NOT_CAUSAL)
    return mask.window or 0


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
    scale, softcap = settings.get("scaling") or query.shape[-1] ** -0.5, settings.get("softcap")
    with torch.autocast("cpu", enabled=False):
        ours = ops.cached_attention(
            query, key, value, keys, values, 0 * positions, positions, scale, 0, softcap or 0.0
        )
    if (theirs[0].cpu() - ours).norm() > 1e-2 * ours.norm():
        raise SpecfxError("its own attention function is not plain softmax attention")
