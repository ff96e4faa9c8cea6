"""Turn a stream of tokens into a stream of text."""

from typing import Any

_CONTEXT_TOKENS = 4
_INCOMPLETE = "\ufffd"


class TextStream:
    """A token's text depends on those before it, and a character may span several tokens."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._context = prompt[-_CONTEXT_TOKENS:]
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
