"""Collect each prompt's new tokens and text, and make the result of them."""

import warnings
from functools import cached_property
from typing import Any

from specfx.decode.loop import BadLogits
from specfx.decode.results import Chunk, Generation, Logprobs, Stats
from specfx.decode.sequence import Request, SeqState
from specfx.decode.text import StopStrings, TextStream
from specfx.errors import SpecfxWarning


class Answer:
    """Collects the tokens and the text of one prompt, whose `sequence` the loop continues."""

    def __init__(self, index: int, request: Request, context: int, tokenizer: Any) -> None:
        self.index, self.sampling = index, request.sampling
        self._wanted = len(request.prompt) + request.max_new_tokens
        self.sequence = SeqState(
            list(request.prompt),
            min(self._wanted, context),
            request.stop_tokens,
            request.sampling,
            guide=request.guide,
            num_logprobs=request.logprobs,
        )
        self._reader = None if tokenizer is None else _Reader(tokenizer, request)
        self.sequence.ends_text = self._reader.read if self._reader else None
        self.tokens: list[int] = []
        self.text = None if tokenizer is None else ""
        self.finish_reason: str | None = None

    @property
    def logprobs(self) -> list[Logprobs] | None:
        return None if self.sequence.num_logprobs is None else self.sequence.logprobs

    def add(self, tokens: list[int], is_aborted: bool = False) -> Chunk:
        """The sequence has just gained these."""
        self.sequence.stopped |= is_aborted
        is_last, text = not self.sequence.room, None
        if self._reader and self.text is not None:
            self.text += (text := self._reader.take(is_last))
        if is_last:
            self.finish_reason = "abort" if is_aborted else self._why_finished()
        logprobs = None if self.logprobs is None else self.logprobs[len(self.tokens) :]
        self.tokens += tokens
        return Chunk(self.index, tokens, text, self.finish_reason, self.sampling.seed, logprobs)

    def _why_finished(self) -> str:
        if self.sequence.stopped:
            return "stop"
        if self.sequence.error:
            return "error"
        return "context" if self.sequence.max_length < self._wanted else "length"


class _Reader:
    def __init__(self, tokenizer: Any, request: Request) -> None:
        self._tokenizer, self._prompt = tokenizer, request.prompt
        self._stops, self._text = StopStrings(request.stop), ""

    @cached_property
    def _stream(self) -> TextStream:
        return TextStream(self._tokenizer, self._prompt)

    def read(self, token: int) -> bool:
        """Whether the text has come to a stop string."""
        self._text += self._stops.push(self._stream.push([token], last=False))
        return self._stops.is_found

    def take(self, is_last: bool) -> str:
        text, self._text = self._text, ""
        if is_last:
            text += self._stops.push(self._stream.push([], last=True)) + self._stops.rest()
        return text


def conclude(answers: list[Answer], stats: Stats, context_words: str) -> Generation:
    """The result of `generate`, whose caller is warned of each answer that was cut short."""
    errors = [answer.sequence.error for answer in answers]
    if all(errors):
        raise BadLogits(errors[0])
    reasons = [str(answer.finish_reason) for answer in answers]
    messages = [
        f"prompt {number} of {len(answers)} ended early: {error}"
        for number, error in enumerate(errors, 1)
        if error
    ]
    if "context" in reasons:
        messages.append(f"generation stopped at the target's context of {context_words}")
    for message in messages:
        warnings.warn(message, SpecfxWarning, stacklevel=4)
    if any(answer.sampling.filters_in_vain for answer in answers):
        stats.notes.append("top-k, top-p and min-p need a temperature; at 0 it is greedy")
    texts = [answer.text for answer in answers if answer.text is not None] or None
    seeds = [answer.sampling.seed for answer in answers]
    tokens, logprobs = [a.tokens for a in answers], [a.logprobs for a in answers]
    has_logprobs = any(each is not None for each in logprobs)
    return Generation(tokens, texts, reasons, stats, seeds, logprobs if has_logprobs else None)
