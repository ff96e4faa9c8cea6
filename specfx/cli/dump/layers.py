"""Cut a model down to the fewest layers that show each kind."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from specfx.backend.dump.listings import numbered
from specfx.decode.steps.taps import stack_of
from specfx.errors import ArgumentError

# Gemma 3n's layers share state, and Jamba's have their kinds by their numbers.
_TIES_LAYERS = "per_layer|shared_layers|attn_layer_period"


class Kept(NamedTuple):
    note: str | None = None  # on what was cut
    # For each layer that is left, how many it stands for. Empty if none was cut, and None if some
    # kind of layer is no longer there.
    repeats: tuple[int, ...] | None = ()


def keep_layers(model: Any, wanted: int | str) -> Kept:
    """`wanted` is "auto", "all" or a number of first layers."""
    whole = None if isinstance(wanted, str) else f"--layers {wanted} has no effect, since"
    try:
        _, layers = stack_of(model)
    except ArgumentError:
        return Kept(whole and f"{whole} it has no list of layers")
    config, count = model.config.get_text_config(), len(layers)
    if any(value for key, value in vars(config).items() if re.search(_TIES_LAYERS, key)):
        return Kept(whole and f"{whole} its layers cannot be taken apart")
    lists = {k: v for k, v in vars(config).items() if isinstance(v, list) and len(v) == count}
    lists = {key: values for key, values in lists.items() if "layer" in key}
    if wanted == "auto":
        stands_for = _by_kind(layers, list(lists.values()))
    else:
        stands_for = {
            index: [index] for index in range(count)[: None if wanted == "all" else int(wanted)]
        }
    if len(stands_for) == count:
        return Kept()

    for index in reversed(range(count)):
        if index not in stands_for:
            del layers[index]
    for index, layer in enumerate(layers):
        for module in layer.modules():
            if getattr(module, "layer_idx", None) is not None:
                vars(module)["layer_idx"] = index
    config.num_hidden_layers = len(layers)
    vars(config).update({key: [values[i] for i in stands_for] for key, values in lists.items()})
    meanings = (
        f"layer {index} stands for {numbered('layer', own)}"
        for index, own in enumerate(stands_for.values())
        if own != [index]
    )
    note = "; ".join([f"{len(layers)} of {count} layers are traced", *meanings])
    repeats = tuple(map(len, stands_for.values())) if wanted == "auto" else None
    return Kept(f"{note}. --layers all traces the rest", repeats)


def _by_kind(layers: nn.ModuleList, settings: list[list[Any]]) -> dict[int, list[int]]:
    """The first is of a kind by itself, since its norm has no residual to add."""
    kinds: defaultdict[str, list[int]] = defaultdict(list)
    for index, layer in enumerate(layers):
        parts = [type(module) for module in layer.modules()], [p.shape for p in layer.parameters()]
        kinds[repr((index == 0, parts, [values[index] for values in settings]))].append(index)
    return {own[0]: own for own in kinds.values()}
