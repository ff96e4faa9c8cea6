"""The choice of a next token. Drafter and target share it, so their filters cannot drift apart."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.decode.sampler import filter_logits, sample, top_k_with_ties
from specfx.decode.sequence import SeqState
from specfx.ir.devices import upload
from specfx.ir.ops.definition import accumulation_dtype
from specfx.ir.sampling import BAD_ROW

_FILTERS = ("temperature", "top_k", "top_p", "min_p")


class Stream(IntEnum):
    SHARED = 0  # by drafter and target, which is sound only if a draft must match
    DRAFT = 1
    ACCEPT = 2
    RESIDUAL = 3


@dataclass(frozen=True)
class Slot:
    """The place after a sequence's tokens and some drafts, which stay on their device."""

    sequence: SeqState
    drafts: Tensor

    def noise_seed(self, stream: Stream) -> int:
        """Other noise than the shared is a prompt's own, since a row can end another's draft."""
        seed = self.sequence.sampling.seed or 0
        return seed if stream is Stream.SHARED else seed ^ self.sequence.prompt_hash

    def noise_position(self, stream: Stream) -> int:
        """Other noise than the shared is new in each round, since a rejection has looked at it."""
        start, offset = len(self.sequence.tokens), len(self.drafts)
        return start + offset if stream is Stream.SHARED else start | offset << 32


def draw(logits: Tensor, slots: list[Slot], stream: Stream, **filters: Any) -> Tensor:
    """A token for each row, by the noise of its slot."""
    seeds = [slot.noise_seed(stream) for slot in slots]
    positions = [slot.noise_position(stream) for slot in slots]
    return sample(logits, **filters, seed=seeds, position=positions, stream=stream.value)


def best_tokens(logits: Tensor) -> Tensor:
    best, tokens = logits.max(-1)
    return tokens.where(best > -torch.inf, BAD_ROW)


def _best_on_the_host(logits: Tensor) -> Tensor:
    """The same, ten times as fast, since NumPy's search is vectorised and PyTorch's is not."""
    values = logits.to(accumulation_dtype(logits.dtype)).numpy(force=True)
    tokens = values.argmax(-1).tolist()
    pairs = zip(values, tokens, strict=True)
    return upload([at if row[at] > -torch.inf else BAD_ROW for row, at in pairs], logits.device)


def needs_only_the_sampler(sequence: SeqState) -> bool:
    """Whether its `Choices` are those of the sampler on the logits as they are."""
    own = sequence.sampling
    return not (own.logit_bias or own.repetition_penalty != 1 or (own.keeps_ties and own.top_k))


class Choices:
    """A row of logits for each slot, with its sequence's bias and penalty applied.

    Rows are cut or padded to `vocabulary`: models of one family round theirs up differently.
    `process` comes after the penalty, and before the temperature.
    """

    def __init__(
        self,
        logits: Tensor,
        slots: list[Slot],
        vocabulary: int | None = None,
        process: Callable[[Tensor], Tensor] = lambda logits: logits,
    ) -> None:
        if vocabulary and vocabulary != logits.shape[1]:
            logits = F.pad(logits, (0, vocabulary - logits.shape[1]), value=-torch.inf)
        self.slots, self._logits = slots, process(_adjusted(logits, slots))
        self._filters: dict[str, Any] = {
            name: [getattr(slot.sequence.sampling, name) for slot in slots] for name in _FILTERS
        }
        if slots and slots[0].sequence.sampling.keeps_ties and any(self._filters["top_k"]):
            self._logits = top_k_with_ties(self._logits, self._filters.pop("top_k"))

    @property
    def are_greedy(self) -> bool:
        return not any(self._filters["temperature"])

    def tokens(self, stream: Stream) -> Tensor:
        if not self.are_greedy:
            return draw(self._logits, self.slots, stream, **self._filters)
        is_an_array = self._logits.is_cpu and type(self._logits) is Tensor
        return (_best_on_the_host if is_an_array else best_tokens)(self._logits)

    def probabilities(self) -> Tensor:
        """Those with which `tokens` draws, in float64. A bad row has NaN."""
        kept = filter_logits(self._logits, **self._filters).double()
        best = kept.amax(-1, keepdim=True)
        temperatures = upload(
            [[t or 1.0] for t in self._filters["temperature"]], kept.device, kept.dtype
        )
        is_best = (kept == best) & (best > -torch.inf)
        return ((kept - best) / temperatures).masked_fill_(is_best, 0).softmax(-1)


def _adjusted(logits: Tensor, slots: list[Slot]) -> Tensor:
    settings = [slot.sequence.sampling for slot in slots]
    if not any(each.logit_bias or each.repetition_penalty != 1 for each in settings):
        return logits
    logits = logits.to(accumulation_dtype(logits.dtype), copy=True)
    for row, slot, each in zip(logits, slots, settings, strict=True):
        if each.logit_bias:
            ids = upload(list(each.logit_bias), row.device)
            row[ids] += upload(list(each.logit_bias.values()), row.device, row.dtype)
        if (penalty := each.repetition_penalty) != 1:
            seen = torch.cat([upload(slot.sequence.tokens, row.device), slot.drafts])
            before = row[seen]
            row[seen] = torch.where(before < 0, before * penalty, before / penalty)
    return logits
