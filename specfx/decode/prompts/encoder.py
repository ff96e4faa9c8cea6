"""Check prompts, and turn them into token ids."""

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from specfx.decode import limits
from specfx.decode.prompts.chats import Chat, is_message, render, template_arguments
from specfx.decode.text import has_vocabulary
from specfx.errors import ArgumentError

SAMPLE_PROMPTS = (
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Explain to a child why the sky is blue.",
    "Summarise in two sentences: The bridge was closed on Monday after inspectors found cracks in "
    "two of its supports. Repairs will take six weeks, and until then buses will cross the river "
    "by the old road, which adds twenty minutes to the journey.",
    "A shop sells pens at 3 dollars each. How much do 14 pens cost after a 10% discount? "
    "Work it out step by step.",
)

_FORMS = "a string, a list of token ids or a list of chat messages"
_PIECE = 1 << 16  # characters
_TOKENS_PER_CUT = 16  # more than a cut between two pieces adds


@dataclass
class PromptEncoder:
    tokenizer: Any
    vocabulary: int
    context: int
    context_words: str

    def encode_all(self, prompts: Any, chat: bool | None) -> list[list[int]]:
        prompts, encoded = listed(prompts), []
        for index, prompt in enumerate(prompts):
            with naming(index, len(prompts)):
                encoded.append(self.encode(prompt, chat)[0])
        return encoded

    def encode_or_samples(self, prompts: Any, chat: bool | None) -> list[list[int]]:
        """Without prompts, the samples: only their ends, if they would fill half of the context."""
        if prompts:
            return self.encode_all(prompts, chat)
        whole = replace(self, context=sys.maxsize).encode_all(SAMPLE_PROMPTS, chat)
        return [prompt[-max(1, self.context // 2) :] for prompt in whole]

    def encode(self, prompt: Any, chat: bool | None) -> tuple[list[int], bool]:
        """The ids, and whether they are a chat."""
        limits.check_tokens(_entries(prompt))
        prompt = as_list(prompt)
        if not isinstance(prompt, str | list | Chat):
            raise ArgumentError(f"is of type {type(prompt).__name__}; each prompt is {_FORMS}")
        if not prompt:
            raise ArgumentError("is empty")
        if isinstance(prompt, str):
            is_chat = self._has_template if chat is None else bool(chat)
            if not is_chat or (chat is None and prompt.startswith(self._chat_opening)):
                return self._checked(self._tokenize_text(prompt)), is_chat
        elif isinstance(prompt, list) and not is_message(prompt[0]):
            return self._checked(prompt), False
        whole = prompt if isinstance(prompt, Chat) else Chat(prompt)
        return self._checked(self._tokenize_chat(whole)), True

    def _checked(self, tokens: list[Any]) -> list[int]:
        if not tokens:
            raise ArgumentError("is empty once tokenized")
        if len(tokens) >= self.context:
            raise self._too_long(f"{len(tokens)} tokens")
        limits.check_tokens(len(tokens))
        return [self._token_id(token) for token in tokens]

    def _tokenize_text(self, text: str) -> list[int]:
        self._check_text(text)
        ids, start = self._ids(text, add_special_tokens=True), self._added_start
        # A text that was templated by hand has brought its own.
        return ids[len(start) :] if ids[: 2 * len(start)] == 2 * start else ids

    def _tokenize_chat(self, chat: Chat) -> list[int]:
        arguments = template_arguments(chat, self.tokenizer)
        self._check_text(text := render(self.tokenizer, arguments))
        if getattr(self.tokenizer, "sanitize_control_tokens", False):  # its text cannot show that
            return list(self.tokenizer.apply_chat_template(**arguments, return_dict=False))
        return self._ids(text)

    def _check_text(self, text: str) -> None:
        """Tokenizing takes hundreds of bytes a token, so a huge text is first counted in pieces."""
        if self.tokenizer is None:
            raise ArgumentError(
                "is text, but the target has no tokenizer; pass one, or give token ids"
            )
        if not self._has_vocabulary:
            raise ArgumentError("is text, but the tokenizer is empty; was tokenizer.json missing?")
        limits.check_characters(len(text))
        if len(text) > self.context and len(text) > self.context * self._longest_token:
            raise self._too_long(f"{len(text)} characters")
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise ArgumentError(f"is not valid Unicode at character {error.start + 1}") from None
        if len(text) <= _PIECE or size <= min(self.context, limits.MAX_PROMPT_TOKENS):
            return
        least = 0
        for start in range(0, len(text), _PIECE):
            least += len(self._ids(text[start : start + _PIECE])) - _TOKENS_PER_CUT
            if least >= self.context:
                raise self._too_long(f"over {least} tokens")
            limits.check_tokens(least)

    def _ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids: list[int] = self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return ids

    @property
    def _has_template(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    @cached_property
    def _has_vocabulary(self) -> bool:
        return has_vocabulary(self.tokenizer)

    @cached_property
    def _added_start(self) -> list[int]:
        """What the tokenizer puts before any text: a BOS, or several tokens, or none."""
        bare, whole = self._ids("a"), self._ids("a", add_special_tokens=True)
        return whole[: whole.index(bare[0])] if bare and bare[0] in whole else whole[:1]

    @cached_property
    def _chat_opening(self) -> tuple[str, ...]:
        """The special token with which the template begins, if it does."""
        text = render(self.tokenizer, template_arguments(Chat("a"), self.tokenizer))
        added = self.tokenizer.get_added_vocab()
        return tuple(token for token in added if token.strip() and text.startswith(token))

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _token_id(self, token: Any) -> int:
        if isinstance(token, bool) or not hasattr(token, "__index__"):
            raise ArgumentError(f"holds {token!r:.40}, which is not a token id")
        if not 0 <= (index := operator.index(token)) < self.vocabulary:
            raise ArgumentError(
                f"holds token id {index}, outside the range 0 to {self.vocabulary - 1}"
            )
        return index

    def _too_long(self, size: str) -> ArgumentError:
        return ArgumentError(
            f"has {size}, which leaves no room in the target's context of {self.context_words}"
        )


def listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str):
        return [prompts]
    limits.check_count(_entries(prompts))
    prompts = as_list(prompts)
    if not isinstance(prompts, list):
        raise ArgumentError(f"prompts must be a list, each entry {_FORMS}")
    if not prompts:
        raise ArgumentError("there are no prompts")
    longest = max(range(len(prompts)), key=lambda index: _characters(prompts[index]))
    with naming(longest, len(prompts)):  # before those in front of it are tokenized
        limits.check_characters(_characters(prompts[longest]))
    return prompts


def _entries(value: Any) -> int:
    """Of a list, a range or a tensor, before it is copied."""
    has_entries = isinstance(value, list | tuple | range) or getattr(value, "ndim", None)
    return len(value) if has_entries else 0


def _characters(prompt: Any) -> int:
    return len(prompt) if isinstance(prompt, str) else 0


@contextmanager
def naming(index: int, count: int) -> Iterator[None]:
    """Errors about a prompt are worded without their subject, which this adds."""
    try:
        yield
    except ArgumentError as error:
        which = "the prompt" if count == 1 else f"prompt {index + 1} of {count}"
        raise ArgumentError(f"{which} {error}") from None


def as_list(value: Any) -> Any:
    """Tensors, arrays and tuples as lists; anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value
