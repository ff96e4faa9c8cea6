"""What transformers' own forward pass makes of a text, and how far that can be trusted."""

from typing import Any, NamedTuple

from torch import Tensor

from specfx.cli.check import distances
from specfx.cli.check.rounding import InIntegers, Widened
from specfx.decode.steps.attention import AttentionPatch
from specfx.ir.devices import upload


class Reference(NamedTuple):
    logits: Tensor  # for each token of the answer
    noise: float = 0.0  # how far its own rounding moves the usual row, relative to the row
    logit_noise: float = 0.0  # and the most that it moves one logit against another

    @property
    def sound_rows(self) -> Tensor:
        """A logit of minus infinity only bans its token."""
        return self.logits.amax(-1).isfinite().cpu()


def reference_for(
    model: Any, prompt: list[int], answer: list[int], rounding: InIntegers | None = None
) -> Reference:
    """`rounding` is what the kernels do beyond the model's dtype."""
    ids, patch = upload([prompt + answer[:-1]], model.device), AttentionPatch(model)

    def run(attention: str | None = None) -> Tensor:
        with patch.for_a_step(traced=False, attention=attention):
            logits: Tensor = model(ids, use_cache=False, logits_to_keep=len(answer)).logits
        return logits[0, -len(answer) :]

    logits = run()
    with Widened(model.dtype):
        exact = run()
    # Eager attention keeps its scores in the model's dtype, where they may overflow.
    if not Reference(logits).sound_rows.all():
        logits = run(model.get_correct_attn_implementation(None))
    apart = _apart(logits, exact)
    if rounding:
        with rounding:
            apart += _apart(run(), logits)
    return Reference(logits, distances.noise(logits, exact), apart)


def _apart(logits: Tensor, others: Tensor) -> float:
    errors = (logits.cpu().double() - others.cpu()).nan_to_num(0, 0, 0)
    return float((errors.amax(-1) - errors.amin(-1)).max())
