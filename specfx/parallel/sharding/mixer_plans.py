"""How each kind of recurrent or convolutional layer is split: by heads, or else by channels."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from torch import nn

from specfx.parallel.sharding.edits import Cut, Edit, columns, inputs_of, outputs_of, rows
from specfx.parallel.sharding.shares import Place


def _parts(place: Place, *sizes: int) -> list[range]:
    """This rank's share of each of some runs of features that lie end to end."""
    starts = accumulate(sizes, initial=0)
    return [place.share(size, 1, start) for size, start in zip(sizes, starts, strict=False)]


def _channels(convolution: Any, spans: list[range]) -> Edit:
    cut = Cut(0, (*spans,))
    sizes = dict.fromkeys(("in_channels", "out_channels", "groups"), cut.length)
    return Edit(convolution, {name: cut for name, _ in convolution.named_parameters()}, sizes)


def _own_share(mixer: Any, place: Place, *counts: str) -> Edit:
    """Of the mixer's own weights, which have a row for each head, and of what its code counts."""
    weights = mixer.named_parameters(recurse=False)
    cuts = {name: Cut(0, (place.share(len(weight)),)) for name, weight in weights}
    return Edit(mixer, cuts, {name: getattr(mixer, name) // place.size for name in counts})


def _evenly(place: Place, *layers: Any) -> Iterator[Edit]:
    """The last layer's result is summed."""
    yield from (columns(layer, place.share(outputs_of(layer))) for layer in layers[:-1])
    yield rows(layers[-1], place.share(inputs_of(layers[-1])))


def _delta_net(mixer: Any, place: Place) -> Iterator[Edit]:
    """Qwen3-Next's projections give each key head's features together, and Qwen3.5's do not."""
    if mixer.num_k_heads % place.size:
        return
    spans = _parts(place, mixer.key_dim, mixer.key_dim, mixer.value_dim)
    if hasattr(mixer, "in_proj_qkv"):
        yield columns(mixer.in_proj_qkv, *spans)
        yield from _evenly(place, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a, mixer.out_proj)
    else:
        yield from _evenly(place, mixer.in_proj_qkvz, mixer.in_proj_ba, mixer.out_proj)
    yield _channels(mixer.conv1d, spans)
    yield _own_share(mixer, place, "num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")


def _delta_attention(mixer: Any, place: Place) -> Iterator[Edit]:
    """Kimi's. Both of its gates have a low rank, and their first halves stay whole."""
    if mixer.num_heads % place.size:
        return
    gate, width = mixer.forget_gate, mixer.qkv_dim
    gates = gate.f_b_proj, mixer.g_b_proj, mixer.b_proj
    yield from _evenly(place, mixer.q_proj, mixer.k_proj, mixer.v_proj, *gates, mixer.o_proj)
    yield _channels(mixer.conv1d, _parts(place, width, width, width))
    cuts = {
        "dt_bias": Cut(0, (place.share(width),)),
        "A_log": Cut(2, (place.share(gate.num_heads),)),
    }
    yield Edit(gate, cuts, {})
    yield _own_share(mixer, place, "num_heads", "qkv_dim", "conv_dim")


def _mamba2(mixer: Any, place: Place) -> Iterator[Edit]:
    """Its norm spans a group of heads, so a rank takes whole groups."""
    width, shared = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
    if (
        mixer.n_groups % place.size
        or getattr(mixer.norm, "group_size", 0) * mixer.n_groups != width
    ):
        return
    yield columns(mixer.in_proj, *_parts(place, width, width, shared, shared, mixer.num_heads))
    yield _channels(mixer.conv1d, _parts(place, width, shared, shared))
    yield _own_share(mixer.norm, place)
    yield _own_share(mixer, place, "n_groups", "num_heads", "intermediate_size", "conv_dim")
    yield from _evenly(place, mixer.out_proj)


def _mamba(mixer: Any, place: Place) -> Iterator[Edit]:
    """All channels read one key, query and time step, which takes a second sum."""
    if (width := mixer.intermediate_size) % place.size:
        return
    yield columns(mixer.in_proj, *_parts(place, width, width))
    yield _channels(mixer.conv1d, _parts(place, width))
    yield from _evenly(place, mixer.x_proj)
    yield from _evenly(place, mixer.dt_proj, mixer.out_proj)
    yield _own_share(mixer, place, "intermediate_size")


def _gated_convolution(mixer: Any, place: Place) -> Iterator[Edit]:
    width = inputs_of(mixer.out_proj)
    yield columns(mixer.in_proj, *_parts(place, width, width, width))
    yield _channels(mixer.conv, _parts(place, width))
    yield from _evenly(place, mixer.out_proj)


MixerPlan = Callable[[Any, Place], Iterator[Edit]]

_DELTA = ("conv1d", "dt_bias", "A_log", "norm", "out_proj")
_KIMI = ("conv1d", "forget_gate", "b_proj", "g_a_proj", "g_b_proj", "o_norm", "o_proj")
_MAMBA = ("in_proj", "conv1d", "x_proj", "dt_proj", "A_log", "D", "out_proj")
# By all the submodules and weights that a block holds.
MIXERS: dict[tuple[str, ...], MixerPlan] = {
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", *_DELTA): _delta_net,
    ("in_proj_qkvz", "in_proj_ba", *_DELTA): _delta_net,
    ("q_proj", "k_proj", "v_proj", *_KIMI): _delta_attention,
    ("in_proj", "conv1d", "dt_bias", "A_log", "D", "norm", "out_proj"): _mamba2,
    _MAMBA: _mamba,
    (*_MAMBA, "dt_layernorm", "b_layernorm", "c_layernorm"): _mamba,
    ("in_proj", "conv", "out_proj"): _gated_convolution,
}
_BY_NAMES = {frozenset(names): plan for names, plan in MIXERS.items()}


def mixer_plan(block: nn.Module) -> MixerPlan | None:
    if not (hasattr(block, "conv1d") or hasattr(block, "conv")):
        return None
    tensors = (*block.named_parameters(), *block.named_buffers())
    layers = (child for name, child in block.named_children() if "proj" in name)
    plan = _BY_NAMES.get(frozenset(name.partition(".")[0] for name, _ in tensors))
    return plan if all(type(layer) is nn.Linear for layer in layers) else None
