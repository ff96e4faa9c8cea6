"""Turn tokens into text as they come, up to a stop string."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_INCOMPLETE = "\ufffd"
_KEPT, _LONGEST = 4, 8  # tokens in the window; a character has up to 4 bytes


def has_vocabulary(tokenizer: Any) -> bool:
    """Without its file, transformers makes up a tokenizer of special tokens and at most a space."""
    return len(tokenizer) - len(tokenizer.get_added_vocab()) > 1


class TextStream:
    """Decodes an answer as it grows, although a character may span several tokens.

    Tokens are read one at a time, so that the text cannot depend on how they fall into rounds.
    """

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        # A tokenizer with byte fallback loses a whole run of bytes to a single bad one.
        self._bytes = codecs.getincrementaldecoder("utf-8")("replace")
        self._window: list[int] = prompt[-_KEPT:]
        self._text: str = self._decode(self._window)
        if self._text.endswith(_INCOMPLETE):
            self._start_afresh()

    def push(self, tokens: list[int], last: bool) -> str:
        text = "".join([self._read(token) for token in tokens])
        return text + self._held_back() if last else text

    def _read(self, token: int) -> str:
        if (byte := self._as_byte(token)) is not None:
            held = self._text[len(_finished(self._text)) :]
            self._start_afresh()
            return held + self._bytes.decode(byte)
        before, text = self._text, self._decode([*self._window, token])
        if text == before and not self._decode([token, token]):  # a special token
            return ""
        self._window, self._text = [*self._window, token], text
        if len(self._window) > _LONGEST:
            self._look_back(self._window[-_KEPT:])
        shown = _finished(before)
        new = _finished(text)[len(shown) :] if text.startswith(shown) else self._decode([token])
        return self._bytes.decode(b"", final=True) + new

    def _held_back(self) -> str:
        return self._text[len(_finished(self._text)) :] + self._bytes.decode(b"", final=True)

    def _as_byte(self, token: int) -> bytes | None:
        name = self._tokenizer.convert_ids_to_tokens(token) or ""
        found = _BYTE_TOKEN.fullmatch(name) if isinstance(name, str) else None
        return bytes.fromhex(found[1]) if found and self._decode([token]) != name else None

    def _start_afresh(self) -> None:
        """After some word, since a tokenizer may strip the space before a first one."""
        self._look_back(self._tokenizer.encode("a", add_special_tokens=False))

    def _look_back(self, tokens: list[int]) -> None:
        self._window, self._text = tokens, self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text


def _finished(text: str) -> str:
    return text.removesuffix(_INCOMPLETE)


class StopStrings:
    """Ends a growing text before the first of some strings, and never shows a part of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = strings, ""
        self._longest = max(map(len, strings), default=0)
        self.is_found = False

    def push(self, new: str) -> str:
        """The text that is now certain to come before any stop."""
        text = "" if self.is_found else self._held + new
        # The first to be complete counts, so the cut does not depend on where tokens end.
        found = [(at + len(each), at) for each in self._strings if (at := text.find(each)) >= 0]
        if found:
            self.is_found, self._held = True, ""
            return text[: min(found)[1]]
        starts = range(max(0, len(text) - self._longest), len(text))
        begun = (at for at in starts if any(s.startswith(text[at:]) for s in self._strings))
        cut = next(begun, len(text))
        self._held = text[cut:]
        return text[:cut]

    def rest(self) -> str:
        return self._held
