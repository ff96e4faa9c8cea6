"""The backend's options, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from specfx.ir.errors import ArgumentError

# The first value is the default.
CHOICES: dict[str, tuple[Any, ...]] = {
    "role": ("target", "draft"),
    "lowering": ("auto", "cpu", "reference"),
    "eager": (False, True),
    "on_error": ("raise", "eager"),
}


@dataclass(frozen=True)
class Options:
    role: str
    lowering: str
    eager: bool
    on_error: str


def parse_options(given: Mapping[str, Any], other_names: tuple[str, ...] = ()) -> Options:
    """`other_names` are the caller's own arguments, which a misspelt option may have meant."""
    for name, value in given.items():
        if name not in CHOICES:
            raise ArgumentError(
                f"unknown option {name!r}; {suggest(name, (*CHOICES, *other_names))}"
            )
        if not any(type(value) is type(choice) and value == choice for choice in CHOICES[name]):
            raise ArgumentError(f"{name} cannot be {value!r}; {suggest(value, CHOICES[name])}")
    defaults = {name: choices[0] for name, choices in CHOICES.items()}
    if given.get("role") == "draft":
        defaults["on_error"] = "eager"
    return Options(**{**defaults, **given})


def suggest(wrong: Any, choices: tuple[Any, ...]) -> str:
    by_text = {str(choice): choice for choice in choices}
    if nearest := get_close_matches(str(wrong), by_text, n=1):
        return f"did you mean {by_text[nearest[0]]!r}?"
    return "choose from " + ", ".join(map(repr, choices))
