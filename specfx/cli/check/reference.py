"""What transformers' own forward pass makes of a text, and how far that can be trusted."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfx.cli.check import distances
from specfx.cli.check.rounding import Widened
from specfx.ir.devices import upload


class Reference(NamedTuple):
    logits: Tensor  # for each token of the answer
    noise: float = 0.0  # how far its own rounding moves the usual row, relative to the row
    logit_noise: float = 0.0  # and the most that it moves one logit against another

    @property
    def sound_rows(self) -> Tensor:
        """A logit of minus infinity only bans its token."""
        return self.logits.amax(-1).isfinite().cpu()


def reference_for(model: Any, prompt: list[int], answer: list[int]) -> Reference:
    ids = upload([prompt + answer[:-1]], model.device)

    def run() -> Tensor:
        logits: Tensor = model(ids, use_cache=False, logits_to_keep=len(answer)).logits
        return logits[0, -len(answer) :]

    with _usable_experts(model):
        logits = run()
        with Widened(model.dtype):
            exact = run()
        # Eager attention keeps its scores in the model's dtype, where they may overflow.
        if not Reference(logits).sound_rows.all():
            with _default_attention(model):
                logits = run()
    errors = (logits.cpu().double() - exact.cpu()).nan_to_num(0, 0, 0)
    apart = float((errors.amax(-1) - errors.amin(-1)).max())
    return Reference(logits, distances.noise(logits, exact), apart)


@contextmanager
def _default_attention(model: Any) -> Iterator[None]:
    own = model.config._attn_implementation
    model.set_attn_implementation(model.get_correct_attn_implementation(None))
    try:
        yield
    finally:
        model.set_attn_implementation(own)


@contextmanager
def _usable_experts(model: Any) -> Iterator[None]:
    """Only transformers' loop over experts runs in float64."""
    own = model.config._experts_implementation
    needs_loop = model.dtype == torch.float64 and own in ("auto", "grouped_mm")
    if needs_loop:
        model.set_experts_implementation("eager")
    try:
        yield
    finally:
        if needs_loop:
            model.set_experts_implementation(own)
