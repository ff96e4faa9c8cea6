"""transformers' view of a call: a rectangle of ids that grows by one column at a time."""

from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput


class Transcript:
    """It shows each column to the stopping criteria and to the streamer, as transformers does."""

    def __init__(self, input_ids: Tensor, config: Any, criteria: Any, streamer: Any) -> None:
        self.ids, self._criteria, self._streamer = input_ids, criteria, streamer
        self._is_a_dict = bool(config.return_dict_in_generate)
        self._scores: Any = () if self._is_a_dict and config.output_scores else None
        self._logits: Any = () if self._is_a_dict and config.output_logits else None
        self._is_finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        ends = [each.eos_token_id for each in criteria if type(each) is EosTokenCriteria]
        self.stop_tokens = frozenset(torch.cat(ends).tolist() if ends else ())
        # Without an end token, a finished row goes on as long as any other does.
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self.pad = _pad_of(config) if pads else None
        self.finished = [False] * len(input_ids)

    @property
    def records_scores(self) -> bool:
        return self._scores is not None or self._logits is not None

    def needs(self, row: int) -> bool:
        """Whether the next column needs this row's logits."""
        goes_on = not self.finished[row] or self.pad is None or self.records_scores
        return goes_on and not all(self.finished)

    def begin(self) -> None:
        if self._streamer is not None:
            self._streamer.put(self.ids.cpu())

    def record(self, logits: Tensor, scores: Tensor) -> None:
        self._logits = None if self._logits is None else (*self._logits, logits)
        self._scores = None if self._scores is None else (*self._scores, scores)

    def append(self, tokens: list[int]) -> list[int]:
        """Returns the column as it was written, with padding for the finished rows."""
        if self.pad is not None:
            tokens = [
                self.pad if done else t for t, done in zip(tokens, self.finished, strict=True)
            ]
        column = self.ids.new_tensor(tokens)
        self.ids = torch.cat([self.ids, column[:, None]], -1)
        self._is_finished = self._is_finished | self._criteria(self.ids, self._scores)
        self.finished = self._is_finished.tolist()
        if self._streamer is not None:
            self._streamer.put(column.cpu())
        return tokens

    def end(self) -> Any:
        """What `generate` returns."""
        if self._streamer is not None:
            self._streamer.end()
        ids: Any = self.ids.clone()
        if not self._is_a_dict:
            return ids
        return GenerateDecoderOnlyOutput(sequences=ids, scores=self._scores, logits=self._logits)


def _pad_of(config: Any) -> int | None:
    pad = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    return None if pad is None else int(torch.as_tensor(pad).flatten()[0])
