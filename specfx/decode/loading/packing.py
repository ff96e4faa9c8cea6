"""Decide which weights are held packed, and read one rank's part of each."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from specfx.decode.loading.stored_weights import Source, StoredWeights
from specfx.decode.packed.layers import PACKING, hold_packed, note_declined, reorder_inputs
from specfx.errors import ArgumentError, SpecfxWarning
from specfx.ir import ops
from specfx.ir.formats import FAMILIES, GROUP, WeightFormat
from specfx.ir.packing import Packed, rounded
from specfx.ir.report import Declined
from specfx.parallel.sharding.edits import Cut
from specfx.parallel.sharding.layers import is_stacked_experts
from specfx.parallel.sharding.plans import CannotShard

Formats = Mapping[Tensor, Sequence[WeightFormat]]  # those that may hold each weight

_ROUTER = re.compile(r"(^|\.)(gate|router)(\.|$)")  # small, and its errors change the experts
# Latent attention multiplies by each head's part of it, and by that part's transpose.
_EXPANSION = "kv_b_proj.weight"
_PAIRS = ("gate_proj.weight", "up_proj.weight"), ("gate_up_proj", "down_proj")
_MOST_LEFT = 0.05  # of the weights, before it is worth a warning


def formats_for(model: nn.Module, asked: str) -> Formats:
    """The format to which each weight is rounded, unless its checkpoint has it packed already."""
    if asked == "stored":
        return {}
    ends = [getattr(model, f"get_{end}_embeddings")() for end in ("input", "output")]
    formats: dict[Tensor, Sequence[WeightFormat]] = {}
    for name, module in model.named_modules():
        is_experts = is_stacked_experts(module) and not getattr(module, "is_transposed", True)
        is_layer = type(module) is nn.Linear and not _ROUTER.search(name)
        for weight in module.parameters(False) if is_experts or is_layer or module in ends else ():
            if weight.ndim == 2 + is_experts and weight.shape[-1] % GROUP == 0:
                # The vocabulary's two ends lose the most by rounding.
                formats[weight] = FAMILIES["q8_0" if module in ends else asked]
    left = {name: w.numel() for name, w in model.named_parameters() if w not in formats}
    if (share := sum(left.values()) / sum(w.numel() for w in model.parameters())) > _MOST_LEFT:
        _decline_loudly(
            model,
            f"specfx cannot round {max(left, key=left.__getitem__)} and its like to {asked}, so "
            f"{share:.0%} of {type(model).__name__} stays as it is stored",
        )
    return formats


def _decline_loudly(model: nn.Module, reason: str) -> None:
    note_declined(model, Declined(PACKING, reason))
    warnings.warn(reason, SpecfxWarning, stacklevel=3)


class Packer:
    """Packs weights as they are read. The model gets them at the end, when it has been sharded."""

    def __init__(self, model: nn.Module, stored: StoredWeights, roundings: Formats) -> None:
        self._transposed = _transposed_stacks(model)
        self._stored, self._roundings = stored, roundings
        self._packed: dict[Tensor, Packed] = {}
        self._orders: dict[Tensor, Tensor] = {}
        self._widened = defaultdict[str, list[str]](list)

    def take(
        self, like: Tensor, source: Source, cut: Cut | None, read: Callable[[torch.dtype], Tensor]
    ) -> bool:
        """False for a weight that stays plain. `read` gives this rank's part of such a one."""
        name, as_stored = source.keys[0], self._stored.formats_of(source)
        narrow_type = self._stored.narrow_type_of(source)
        if name.endswith(_EXPANSION):
            return False
        if not (candidates := as_stored or self._roundings.get(like)):
            if narrow_type:
                self._widened[narrow_type].append(name)
            return False
        along_inputs = cut.ranges if cut and cut.dim == like.ndim - 1 else ()
        format = _fitting(candidates, name, along_inputs)
        if not as_stored:
            plain = read(self._stored.mapped(name).dtype)
            self._packed[like] = rounded(plain, format.name, like.dtype)
            return True
        if (order := self._stored.order_of(source)) is not None:
            if along_inputs:
                raise CannotShard(
                    f"{name} groups its inputs out of order, as desc_act and GGUF's K types of "
                    "Qwen3.5 do, so its groups do not divide over the ranks; use one rank, or a "
                    "checkpoint without that"
                )
            self._orders[like] = order
        features = (cut.shape_of(like.shape) if cut else like.shape)[
            -1 if like in self._transposed else -2
        ]
        data = self._stored.packed(source, format, cut)
        self._packed[like] = Packed(data, format.name, features, like.dtype)
        return True

    def finish(self, model: nn.Module) -> None:
        reordered = {}
        for name, module in model.named_modules():
            self._keep_alike(name, module)
            for weight in filter(self._orders.__contains__, module.parameters(recurse=False)):
                if type(module) is not nn.Linear:
                    raise ArgumentError(
                        f"{name} groups its inputs out of order (desc_act), which specfx can "
                        "apply only to a plain linear layer"
                    )
                reordered[module] = self._orders[weight]
        hold_packed(model, self._packed)
        for module, order in reordered.items():
            reorder_inputs(module, order)
        for kind, names in self._widened.items():
            _decline_loudly(
                model,
                f"specfx has no kernel for {names[0]}, which is {kind}, so it is widened. "
                f"{len(names)} such tensors cost as much as plain weights",
            )

    def _keep_alike(self, name: str, module: nn.Module) -> None:
        """One kernel reads both weights of a pair, and takes both packed or both plain."""
        own = (
            dict(module.named_parameters())
            if hasattr(module, "up_proj") or is_stacked_experts(module)
            else {}
        )
        for pair in (pair for pair in _PAIRS if own.keys() >= {*pair}):
            packed = [key for key in pair if own[key] in self._packed]
            if len(packed) == 1 and (weight := own[packed[0]]) not in self._orders:
                weight.data = ops.widen(*self._packed.pop(weight))
                self._widened["paired with a plain weight"].append(f"{name}.{packed[0]}")


def pack_weightless(model: nn.Module, formats: Formats) -> None:
    """Give a model on the meta device, sharded or not, the packed weights that it would have."""
    weights, transposed = dict[Tensor, Packed](), _transposed_stacks(model)
    for name, weight in model.named_parameters():
        if (candidates := formats.get(weight)) and not name.endswith(_EXPANSION):
            shape = (weight.mT if weight in transposed else weight).shape
            format = _fitting(candidates, name, [range(shape[-1])])
            data = weight.new_empty(format.shape_for(*shape), dtype=torch.uint8)
            weights[weight] = Packed(data, format.name, shape[-2], weight.dtype)
    hold_packed(model, weights)


def _transposed_stacks(model: nn.Module) -> set[Tensor]:
    """The experts that a model has as [experts, inputs, features]. They are packed as usual."""
    modules = (each for each in model.modules() if getattr(each, "is_transposed", False))
    return {weight for module in modules for weight in module.parameters() if weight.ndim == 3}


def _fitting(formats: Sequence[WeightFormat], name: str, inputs: Sequence[range]) -> WeightFormat:
    """Features can be cut anywhere, and inputs only between blocks."""
    for format in formats:
        block = format.scaling.block
        if not any(span.start % block or span.stop % block for span in inputs):
            return format
    raise CannotShard(
        f"{name} is {format.name.upper()}, whose blocks of {block} inputs do not divide over the "
        f"ranks, since one needs {sum(map(len, inputs))} inputs; use fewer ranks, or smaller blocks"
    )
