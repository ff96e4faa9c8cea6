"""Decide which weights are held packed, and read one rank's part of each."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from specfx.decode.loading.stored_weights import Source, StoredWeights
from specfx.decode.packed.blocks import from_blocks, rounded
from specfx.decode.packed.layers import Packed
from specfx.errors import ArgumentError, SpecfxWarning
from specfx.ir.formats import FORMATS, GROUP
from specfx.parallel.edits import Cut, cut_from
from specfx.parallel.layers import is_stacked_experts

_ROUTER = re.compile(r"(^|\.)(gate|router)(\.|$)")  # small, and its errors change the experts
_MOST_LEFT = 0.05  # of the weights, before it is worth a warning


def formats_for(model: nn.Module, asked: str) -> dict[Tensor, str]:
    """The format to which each weight is rounded, unless its checkpoint has it packed already."""
    if asked == "stored":
        return {}
    ends = [getattr(model, f"get_{end}_embeddings")() for end in ("input", "output")]
    formats: dict[Tensor, str] = {}
    for name, module in model.named_modules():
        is_experts = is_stacked_experts(module) and not getattr(module, "is_transposed", True)
        is_layer = type(module) is nn.Linear and not _ROUTER.search(name)
        for weight in module.parameters(False) if is_experts or is_layer or module in ends else ():
            if weight.ndim == 2 + is_experts and weight.shape[-1] % GROUP == 0:
                # The vocabulary's two ends lose the most by rounding.
                formats[weight] = "q8_0" if module in ends else asked
    left = {name: w.numel() for name, w in model.named_parameters() if w not in formats}
    if (share := sum(left.values()) / sum(w.numel() for w in model.parameters())) > _MOST_LEFT:
        warnings.warn(
            f"specfx cannot round {max(left, key=left.__getitem__)} and its like to {asked}, so "
            f"{share:.0%} of {type(model).__name__} stays as it is stored",
            SpecfxWarning,
            stacklevel=2,
        )
    return formats


@dataclass(frozen=True)
class Packer:
    stored: StoredWeights
    formats: dict[Tensor, str]

    def __call__(
        self, like: Tensor, source: Source, cut: Cut | None, read: Callable[[torch.dtype], Tensor]
    ) -> Packed | None:
        """None for a weight that stays plain. `read` gives this rank's part of such a one."""
        name = source.keys[0]
        if found := self.stored.blocks(name):
            blocks, format = found
            own = cut and _in_blocks(cut, like, name, format)
            return from_blocks(cut_from(blocks, own) if own else blocks, format, like.dtype)
        if like not in self.formats:
            return None
        if cut:
            _in_blocks(cut, like, name, self.formats[like])
        return rounded(read(self.stored.mapped(name).dtype), self.formats[like], like.dtype)


def _in_blocks(cut: Cut, weight: Tensor, name: str, format: str) -> Cut:
    """A cut along the inputs, counted in blocks. Features can be cut anywhere."""
    if cut.dim != weight.ndim - 1:
        return cut
    block = FORMATS[format].scaling.block
    if any(span.start % block or span.stop % block for span in cut.ranges):
        raise ArgumentError(
            f"{name} is {format.upper()}, whose blocks of {block} inputs do not divide its "
            f"{weight.shape[-1]} inputs over the ranks; use fewer ranks, or smaller blocks"
        )
    return Cut(cut.dim, tuple(range(s.start // block, s.stop // block) for s in cut.ranges))
