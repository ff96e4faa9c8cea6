"""The ops that choose tokens. Their references are in `specfx.ir.sampling`."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from specfx.ir import sampling
from specfx.ir.ops.definition import DTYPES, INDEX, MISFIT, OpDef, define, like_x, misfit, register

LOGITS_DTYPES = (*DTYPES, torch.float64)
ON_KERNEL_SUFFIX = "_on_kernel"  # marks the twin of an op that runs its kernel without a lowering

_DTYPES = {
    "logits": LOGITS_DTYPES,
    **dict.fromkeys(("temperature", "top_p", "min_p"), (torch.float64,)),
    **dict.fromkeys(("top_k", "seed", "position"), INDEX),
}


def _check(logits: Tensor, **settings: Any) -> str | None:
    columns = (each for each in settings.values() if isinstance(each, Tensor))
    if logits.ndim != 2 or any(misfit(each, logits.shape[0]) for each in columns):
        return MISFIT
    faults = logits.shape[1] == 0, logits.shape[1] > sampling.MAX_VOCABULARY
    fits = not any(map(statically_known_true, faults))
    return None if fits else f"the kernel takes 1 to {sampling.MAX_VOCABULARY} tokens"


def _fake_tokens(logits: Tensor, **_: Any) -> Tensor:
    return logits.new_empty(logits.shape[:1], dtype=torch.int64)


filter_logits = define(
    OpDef(sampling.filter_logits, lambda logits, **_: like_x(logits), _check, _DTYPES)
)
sample = define(OpDef(sampling.sample, _fake_tokens, _check, _DTYPES))
accept_drafts = register(
    sampling.accept_drafts, lambda chosen, drafts, _: chosen.new_empty((drafts.shape[0], 2))
)
