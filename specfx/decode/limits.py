"""The most that specfx takes. docs/decoding.md has the table."""

from collections.abc import Mapping
from typing import Any

from specfx.errors import ArgumentError

MAX_PROMPTS = 1 << 18  # in one call or file
MAX_PROMPT_CHARACTERS = 1 << 23  # a million tokens of prose have half as many
MAX_PROMPT_TOKENS = 1 << 21
MAX_SEQUENCE_TOKENS = 1 << 24
MAX_DRAFT_TOKENS = 64
MAX_VALUES = 1 << 17  # in one chat, with its tools
MAX_NESTING = 64
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024  # of one prompt, and in each
MAX_LOGPROBS = 1024


def check_count(prompts: int) -> None:
    if prompts > MAX_PROMPTS:
        raise ArgumentError(f"there are more prompts than the limit of {MAX_PROMPTS:,}")


def check_characters(count: int) -> None:
    if count > MAX_PROMPT_CHARACTERS:
        raise ArgumentError(f"has {count} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}")


def check_tokens(count: int) -> None:
    if count > MAX_PROMPT_TOKENS:
        raise ArgumentError(f"has more tokens than the limit of {MAX_PROMPT_TOKENS:,}")


def check_nested(value: Any) -> None:
    """Bound the strings, lists and mappings of a chat, before a template walks them."""
    level, values, characters = [value], 0, 0
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for each in level:
            if isinstance(each, str):
                characters += len(each)
            elif isinstance(each, Mapping | list | tuple):
                if (values := values + len(each)) > MAX_VALUES:
                    raise ArgumentError(f"has more values than the limit of {MAX_VALUES:,}")
                below += [*each, *each.values()] if isinstance(each, Mapping) else each
        if not (level := below):
            return check_characters(characters)
    raise ArgumentError(f"is nested more deeply than the limit of {MAX_NESTING} levels")
