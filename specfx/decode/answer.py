"""Collect one prompt's new tokens, and turn them into text as they come."""

from typing import Any

from specfx.decode.results import Chunk
from specfx.decode.sequence import Sequence
from specfx.decode.settings import Sampling

_CONTEXT_TOKENS = range(4, 8)  # one of these starts between characters, which take up to 4 bytes
_INCOMPLETE = "\ufffd"


class TextStream:
    """A token's text depends on those before it, and a character may span several tokens."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        tails = (prompt[-count:] for count in _CONTEXT_TOKENS)
        self._context = next((tail for tail in tails if _INCOMPLETE not in self._decode(tail)), [])
        self._pending: list[int] = []

    def push(self, tokens: list[int], last: bool) -> str:
        self._pending += tokens
        shown, whole = self._decode(self._context), self._decode(self._context + self._pending)
        if not last and (whole.endswith(_INCOMPLETE) or whole == shown):
            return ""
        text = whole[len(shown) :] if whole.startswith(shown) else self._decode(self._pending)
        self._context, self._pending = self._pending, []
        return text

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text


class Answer:
    """Collects one prompt's tokens and text."""

    def __init__(
        self, index: int, prompt: list[int], max_new_tokens: int, sampling: Sampling, tokenizer: Any
    ) -> None:
        self.sampling = sampling
        self.index, self.prompt, self.wanted = index, prompt, len(prompt) + max_new_tokens
        self.tokens: list[int] = []
        self.text, self.finish_reason = "", "length"
        self._stream = None if tokenizer is None else TextStream(tokenizer, prompt)

    def add(self, sequence: Sequence, tokens: list[int]) -> Chunk:
        last = not sequence.room
        if sequence.stopped:
            self.finish_reason = "stop"
        elif last and sequence.max_length < self.wanted:
            self.finish_reason = "context"
        text = self._stream.push(tokens, last) if self._stream else None
        self.tokens += tokens
        self.text += text or ""
        return Chunk(self.index, tokens, text, self.finish_reason if last else None)
