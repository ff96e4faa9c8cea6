"""The errors and the warning that specfx raises, and words for their messages."""

import textwrap
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any


class SpecfxError(Exception):
    """The base of every specfx error."""


class ArgumentError(SpecfxError, ValueError):
    """An option, prompt, model or file that specfx cannot use."""


class CompileError(SpecfxError):
    """A model failed to compile, and `on_error` is "raise"."""


class VerificationError(CompileError):
    """A graph would give wrong results, or hang, on several ranks."""


class Unavailable(SpecfxError):
    """Native code, such as a target's kernels, cannot be built or run here."""


class RankError(SpecfxError, RuntimeError):
    """Another rank failed, ended, did not answer in time, or did something else."""


class MismatchError(RankError, ArgumentError):
    """The ranks were given different things, or another was given one that it cannot use."""


class SpecfxWarning(UserWarning):
    """The result is right, but slower or shorter than was asked for."""


def summarise(error: BaseException) -> str:
    """One line on somebody else's exception, for use inside a message of ours."""
    lines = str(error).strip().splitlines()
    if lines and lines[0].rstrip().endswith(":"):  # the rest is the point
        lines = [textwrap.shorten(str(error), 300)]
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def suggest(wrong: Any, choices: Collection[Any]) -> str:
    by_text = {str(choice): choice for choice in choices}
    if nearest := get_close_matches(str(wrong), by_text, n=1):
        return f"did you mean {by_text[nearest[0]]!r}?"
    return "choose from " + ", ".join(map(repr, choices))


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} cannot be {value!r}; {suggest(value, choices)}")
