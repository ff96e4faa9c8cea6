"""Collect each prompt's new tokens and text, and make the result of them."""

import warnings
from typing import Any

from specfx.decode.loop import BadLogits
from specfx.decode.results import Chunk, Generation, Stats
from specfx.decode.sequence import Request, Sampling, SeqState
from specfx.decode.text import TextStream
from specfx.errors import SpecfxWarning


class Answer:
    """Collects one prompt's tokens and text."""

    def __init__(self, index: int, request: Request, sampling: Sampling, tokenizer: Any) -> None:
        self.index, self.sampling, self._request = index, sampling, request
        self._wanted = len(request.prompt) + request.max_new_tokens
        self.tokens: list[int] = []
        self.text = None if tokenizer is None else ""
        self.finish_reason = "length"
        self.error: str | None = None
        self._tokenizer = tokenizer
        self._stream: TextStream | None = None

    def start(self, row: int, context: int) -> SeqState:
        """The sequence that the loop is to continue, in this row of a batch."""
        prompt, stops = self._request.prompt, self._request.stop_tokens
        if self._tokenizer is not None:
            self._stream = TextStream(self._tokenizer, prompt)
        return SeqState(row, list(prompt), min(self._wanted, context), stops, self.sampling)

    def add(self, sequence: SeqState, tokens: list[int]) -> Chunk:
        last = not sequence.room
        if sequence.stopped:
            self.finish_reason = "stop"
        elif sequence.error:
            self.finish_reason, self.error = "error", sequence.error
        elif last and sequence.max_length < self._wanted:
            self.finish_reason = "context"
        self.tokens += tokens
        text = None
        if self._stream and self.text is not None:
            self.text += (text := self._stream.push(tokens, last))
        reason = self.finish_reason if last else None
        return Chunk(self.index, tokens, text, reason, self.sampling.seed)


def conclude(answers: list[Answer], stats: Stats, context_words: str) -> Generation:
    """The result of `generate`, whose caller is warned of each answer that was cut short."""
    if all(answer.error for answer in answers):
        raise BadLogits(answers[0].error)
    reasons = [answer.finish_reason for answer in answers]
    messages = [
        f"prompt {answer.index + 1} of {len(answers)} ended early: {answer.error}"
        for answer in answers
        if answer.error
    ]
    if "context" in reasons:
        messages.append(f"generation stopped at the target's context of {context_words}")
    for message in messages:
        warnings.warn(message, SpecfxWarning, stacklevel=3)
    if any(answer.sampling.filters_in_vain for answer in answers):
        stats.notes.append("top-k, top-p and min-p need a temperature; at 0 it is greedy")
    texts = [answer.text for answer in answers if answer.text is not None] or None
    seeds = [answer.sampling.seed for answer in answers]
    return Generation([answer.tokens for answer in answers], texts, reasons, stats, seeds)
