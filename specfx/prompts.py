"""Check prompts, and turn them into token ids."""

import operator
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from specfx.ir.errors import ArgumentError, summarise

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


@dataclass
class PromptEncoder:
    tokenizer: Any
    vocabulary: int
    context: int
    context_words: str

    def encode_all(self, prompts: Any, chat: bool | None) -> list[list[int]]:
        chat = self._has_template if chat is None else chat
        prompts = [prompts] if isinstance(prompts, str) else as_list(prompts)
        if not isinstance(prompts, list):
            raise ArgumentError(f"prompts must be a list, each entry {_FORMS}")
        if not prompts:
            raise ArgumentError("there are no prompts")
        encoded = []
        for index, prompt in enumerate(prompts):
            try:
                encoded.append(self._encode(as_list(prompt), chat))
            except ArgumentError as error:
                which = (
                    "the prompt" if len(prompts) == 1 else f"prompt {index + 1} of {len(prompts)}"
                )
                raise ArgumentError(f"{which} {error}") from None
        return encoded

    def encode_or_samples(self, prompts: Any, chat: bool | None) -> list[list[int]]:
        """Without prompts, the samples: only their ends, if they would fill half of the context."""
        if prompts:
            return self.encode_all(prompts, chat)
        whole = replace(self, context=sys.maxsize).encode_all(SAMPLE_PROMPTS, chat)
        return [prompt[-max(1, self.context // 2) :] for prompt in whole]

    def _encode(self, prompt: Any, chat: bool) -> list[int]:
        if not isinstance(prompt, str | list):
            raise ArgumentError(f"is of type {type(prompt).__name__}; each prompt is {_FORMS}")
        if not prompt:
            raise ArgumentError("is empty")
        if isinstance(prompt, str) and chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt, add_special_tokens=True)
        elif isinstance(prompt[0], Mapping):
            prompt = self._tokenize(self._render(prompt), add_special_tokens=False)
        if len(prompt) >= self.context:
            raise self._too_long(f"{len(prompt)} tokens")
        return [self._token_id(token) for token in prompt]

    def _render(self, messages: list[Any]) -> str:
        if not all(isinstance(m, Mapping) and "role" in m and "content" in m for m in messages):
            raise ArgumentError('has a message without a "role" and a "content"')
        if not any(message["content"] for message in messages):
            raise ArgumentError("is empty")
        if not self._has_template:
            raise ArgumentError("is a chat, but the target has no chat template")
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            raise ArgumentError(f"does not fit the chat template ({summarise(error)})") from error
        return text

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise ArgumentError(
                "is text, but the target has no tokenizer; pass one, or give token ids"
            )
        # Refused unread, since tokenizing a huge text takes long.
        if len(text) > self.context and len(text) > self.context * self._longest_token:
            raise self._too_long(f"{len(text)} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"is not valid Unicode at character {error.start + 1}") from None
        ids: list[int] = self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        if not ids:
            raise ArgumentError("is empty once tokenized")
        return ids

    @property
    def _has_template(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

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


def as_list(value: Any) -> Any:
    """Tensors, arrays and tuples as lists; anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value
