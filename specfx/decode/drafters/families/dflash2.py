"""DFlash2: DFlash, with convolutions along its block and a choice among the best tokens."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from specfx.decode.drafters.families import dflash
from specfx.decode.drafters.family import Family, Hints
from specfx.decode.drafters.head_files.metadata import HeadMetadata
from specfx.decode.drafters.head_files.settings import MAX_BLOCK, MAX_RANK, Settings
from specfx.decode.drafters.networks import HeadArgs, Walk, WalkingHead
from specfx.decode.drafters.walk import WalkingDrafter
from specfx.errors import ArgumentError


class Sizes(NamedTuple):
    taps: int  # of a convolution
    group: int  # channels that share a computed coefficient
    rank: int
    candidates: int


class _Convolutions(nn.Module):
    """One before a part of a layer and one after it. Both see zeros before a block's start.

    A tap's coefficient is a stored one for its channel, plus a computed one for its group.
    """

    def __init__(self, width: int, block: int, sizes: Sizes, dtype: torch.dtype) -> None:
        super().__init__()
        self._block, self._shape = block, (2, sizes.taps, width // sizes.group)
        self.base_kernel = nn.Parameter(torch.zeros(2, sizes.taps, width, dtype=dtype))
        outputs = 2 * sizes.taps * width // sizes.group
        self.kernel_projection = nn.Linear(width, outputs, bias=False, dtype=dtype)

    def forward(self, x: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        computed = self.kernel_projection(x).unflatten(1, self._shape)[..., None]
        stored = self.base_kernel.unflatten(2, (self._shape[2], -1))
        before, after = ((computed[:, side] + stored[side]).flatten(2) for side in (0, 1))
        return self._convolve(before, x), partial(self._convolve, after)

    def _convolve(self, coefficients: Tensor, x: Tensor) -> Tensor:
        coefficients, x = (each.unflatten(0, (-1, self._block)) for each in (coefficients, x))
        out = x * coefficients[:, :, 0]
        for tap in range(1, min(self._shape[1], self._block)):
            later = out[:, tap:] + x[:, :-tap] * coefficients[:, tap:, tap]
            out = torch.cat([out[:, :tap], later], 1)
        return out.flatten(0, 1)


class _Selector(nn.Module):
    def __init__(self, config: Any, rank: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.predecessor_codebook, self.successor_codebook = (
            nn.Parameter(torch.zeros(config.vocab_size, rank, dtype=dtype)) for _ in range(2)
        )
        self.hidden_projection = nn.Linear(config.hidden_size, rank, bias=False, dtype=dtype)

    def forward(self, previous: Tensor, states: Tensor, candidates: Tensor) -> Tensor:
        projected: Tensor = self.hidden_projection(states)
        context = torch.embedding(self.predecessor_codebook, previous) * projected
        return (torch.embedding(self.successor_codebook, candidates) * context[:, None]).sum(-1)


class DFlash2Head(dflash.DFlashHead, WalkingHead):
    def __init__(self, args: HeadArgs, sizes: Sizes, **rest: Any) -> None:
        super().__init__(args, **rest)
        self._candidates, width = sizes.candidates, args.config.hidden_size
        for layer in self.model.layers:
            layer.attention_conv = _Convolutions(width, self.block_size, sizes, args.dtype)
            layer.mlp_conv = _Convolutions(width, self.block_size, sizes, args.dtype)
        self.candidate_selector = _Selector(args.config, sizes.rank, args.dtype)

    def enter(self, layer: Any, part: str, normed: Tensor) -> Any:
        return getattr(layer, f"{part}_conv")(normed)

    def results(self, states: Tensor) -> tuple[Tensor, ...]:
        return self.logits(states), states

    def walk(self, previous: Tensor, logits: Tensor, states: Tensor, memory: Tensor) -> Walk:
        best, candidates = logits.topk(self._candidates)
        scores = best + self.candidate_selector(previous, states, candidates)
        return Walk(torch.full_like(logits, -torch.inf).scatter(1, candidates, scores), memory)


def _arguments(found: HeadMetadata, own: Settings, config: Any) -> dict[str, Any]:
    sizes = Sizes(
        own.integer("conv_kernel_size", 2, most=MAX_BLOCK),
        own.integer("conv_group_size", 16),
        own.integer("selector_rank", 256, most=MAX_RANK),
        own.integer("selector_top_k", 16, most=config.vocab_size),
    )
    if config.hidden_size % sizes.group:
        raise ArgumentError(f"its conv_group_size, {sizes.group}, does not divide its hidden size")
    if found.settings.integer("draft_vocab_size", config.vocab_size) != config.vocab_size:
        raise ArgumentError("its draft_vocab_size is reduced, and DFlash2 needs every token")
    return {"sizes": sizes}


def _variant() -> dflash.Variant:
    return dflash.Variant(DFLASH2, _arguments, slides_both_ways=True)


DFLASH2: Family = replace(
    dflash.DFLASH,
    name="dflash2",
    detect=lambda found: found.has("candidate_selector."),
    read=lambda found: dflash.read_zlab(found, _variant()),
    network=DFlash2Head,
    drafter=WalkingDrafter,
    hints=Hints(("dflash2",), tensors=("candidate_selector.successor_codebook",)),
    read_speculators=lambda found: dflash.read_speculators(found, _variant()),
)
