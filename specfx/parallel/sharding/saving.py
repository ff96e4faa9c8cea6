"""A sharded model saves and loads whole weights, so that no file ever holds one rank's slices."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from specfx.errors import ArgumentError, RankError
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.parallel.digests import digest_of_parts
from specfx.parallel.ledger import try_barrier
from specfx.parallel.replication import Slices
from specfx.parallel.sharding.edits import Cut, cut_from
from specfx.parallel.sharding.layers import become
from specfx.parallel.sharding.staging import staged


def keep_weights_whole(module: nn.Module) -> None:
    """For every module of a sharded model, since any of them can be saved by itself."""
    if (slices := Slices.of(module)) and slices.cuts:
        module.register_state_dict_post_hook(_join_slices)
        module.register_load_state_dict_pre_hook(_cut_slices)
    if hasattr(module, "save_pretrained"):
        become(module, SavedWhole)


class SavedWhole(nn.Module):
    def save_pretrained(self, /, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """Only the first rank holds all weights, and the others return once it has written them."""
        group = _slices_of(self).group
        if (given := args[1] if args[1:] else kwargs.get("state_dict")) is not None:
            for path, module in self.named_modules():
                _check_whole(module, given, f"{path}." if path else "")
            _write(self, group, save_directory, *args, **kwargs)
            return
        _require_all(group, "save_pretrained()")
        state, joined = self.state_dict(keep_vars=True), dict[Any, Any]()
        with (channel := channel_of(group)).call():
            for key, tensor in state.items():
                path, _, name = key.rpartition(".")
                slices = Slices.of(self.get_submodule(path))
                # Tied weights stay tied.
                if slices and name in slices.cuts and tensor not in joined:
                    joined[tensor] = _whole(tensor.detach(), slices, name, key, only_first=True)
            if group.rank == 0:
                whole = {key: joined.get(tensor, tensor.detach()) for key, tensor in state.items()}
                _write(self, group, save_directory, *args, **kwargs | {"state_dict": whole})
            channel.barrier("the end of save_pretrained()")

    def should_save_on_this_rank(self, is_main_process: bool) -> bool:
        """transformers would write only on the first rank of all, which a group need not have."""
        return is_main_process and _slices_of(self).group.rank == 0


def _join_slices(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """With `keep_vars`, the caller has asked for the parameters themselves."""
    slices = _slices_of(module)
    names = [name for name in slices.cuts if type(state.get(prefix + name)) is Tensor]
    if names and not slices.group.is_fake and not state[prefix + names[0]].is_meta:
        _require_all(slices.group, "state_dict()")
        with channel_of(slices.group).call():
            for name in names:
                state[prefix + name] = _whole(state[prefix + name], slices, name, prefix + name)


def _write(model: Any, group: Group, folder: Any, /, *args: Any, **kwargs: Any) -> None:
    """Another group may be writing the same model to this folder, or reading what it wrote."""
    may_clash = group.rank == 0 and group.size < dist.get_world_size()
    original: Any = super(SavedWhole, model)
    with staged(Path(folder)) if may_clash else nullcontext(folder) as place:
        original.save_pretrained(place, *args, **kwargs)


def _require_all(group: Group, method: str) -> None:
    if not try_barrier(group, method):
        raise RankError(
            f"every rank must call {method} of a sharded model, since each holds a slice of its "
            f"weights, but not all joined rank {group.rank}. Nothing was saved"
        )


def _whole(part: Tensor, slices: Slices, name: str, key: str, only_first: bool = False) -> Tensor:
    """On the CPU, since it may not fit a device."""
    group, channel, part = slices.group, channel_of(slices.group), part.cpu().contiguous()
    what = f"the joining of {key} of {slices.model}, as {part.dtype}"
    cuts: list[Cut] = channel.all_gather_object(slices.cuts[name], what)
    takers = range(1 if only_first else group.size)
    nothing, shape = part.new_empty(0), slices.shapes[name]
    parts = [
        part.new_empty(cut.shape_of(shape)) if group.rank in takers else nothing for cut in cuts
    ]
    channel.exchange(what, [part if r in takers else nothing for r in range(group.size)], parts)
    if group.rank not in takers:
        return nothing
    parts[group.rank], whole = part, part.new_empty(shape)
    for cut, own in zip(cuts, parts, strict=True):
        for piece, place in cut.pieces(own, whole):
            place.copy_(piece)
    return whole


def _cut_slices(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _check_whole(module, state, prefix)
    slices = _slices_of(module)
    for name, cut in slices.cuts.items():
        if isinstance(whole := state.get(prefix + name), Tensor):
            slices.loaded[name] = digest_of_parts([whole], whole.shape, getattr(module, name).dtype)
            with torch.no_grad():
                state[prefix + name] = cut_from(whole, cut)


def _check_whole(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    for name, shape in slices.shapes.items() if (slices := Slices.of(module)) else ():
        if isinstance(given := state.get(prefix + name), Tensor) and given.shape != shape:
            raise ArgumentError(
                f"a sharded model saves and loads whole weights, but {prefix}{name} is "
                f"{list(given.shape)} and not {list(shape)}; is it one rank's slice?"
            )


def _slices_of(module: nn.Module) -> Slices:
    slices = Slices.of(module)
    assert slices is not None
    return slices
