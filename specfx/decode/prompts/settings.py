"""Check the settings that are one value for all prompts, or one for each."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from specfx.decode.limits import MAX_LOGPROBS, MAX_STOP_CHARACTERS, MAX_STOPS
from specfx.decode.sampler import checked_setting
from specfx.decode.sequence import SAMPLING_NAMES, Sampling
from specfx.errors import ArgumentError

_MOST_BIAS = 1e30  # with any logit added, it stays finite in float32


def checked_integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def parse_sampling(
    given: Mapping[str, Any], prompts: int, vocabulary: int | None
) -> list[Sampling]:
    """Each setting is one value for all prompts, or a list with one for each."""
    columns = {name: _column(name, given[name], prompts, vocabulary) for name in SAMPLING_NAMES}
    return [
        Sampling(**{name: column[index] for name, column in columns.items()})
        for index in range(prompts)
    ]


def _column(name: str, given: Any, prompts: int, vocabulary: int | None) -> list[Any]:
    """A value that several prompts share is checked, and copied, once."""
    values = per_prompt(name, given, prompts)
    checked: dict[int, Any] = {}
    for number, value in enumerate(values, 1):
        if id(value) not in checked:
            try:
                checked[id(value)] = _checked(name, value, vocabulary)
            except ArgumentError as error:
                is_shared = all(each is value for each in values)
                which = "" if is_shared else f" (prompt {number} of {prompts})"
                raise ArgumentError(f"{error}{which}") from None
    return [checked[id(value)] for value in values]


def per_prompt(name: str, value: Any, prompts: int) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | range):
        return [value] * prompts
    if len(value) != prompts:
        raise ArgumentError(
            f"{name} must be one value, or one for each of the {prompts} prompts, "
            f"not {len(value)} values"
        )
    return list(value)


def lists_per_prompt(name: str, given: Any, prompts: int) -> list[list[Any] | None]:
    """A list serves all prompts. A list of such lists has one for each."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is not None and not isinstance(given, list | tuple):
        raise ArgumentError(f"{name} must be a list, not {type(given).__name__}")
    if given and all(each is None or isinstance(each, list | tuple) for each in given):
        return [each and list(each) for each in per_prompt(name, given, prompts)]
    return [list(given) if given else None] * prompts


def parse_stop(given: Any, prompts: int) -> list[tuple[str, ...]]:
    lists = lists_per_prompt("stop", [given] if isinstance(given, str) else given, prompts)
    for own in filter(None, {id(each): each for each in lists}.values()):
        if len(own) > MAX_STOPS:
            raise ArgumentError(f"there are more stop strings than the limit of {MAX_STOPS}")
        for each in own:
            if not isinstance(each, str) or not 0 < len(each) <= MAX_STOP_CHARACTERS:
                raise ArgumentError(
                    f"each stop must be a string of 1 to {MAX_STOP_CHARACTERS:,} characters, "
                    f"not {each!r:.40}"
                )
    return [tuple(own or ()) for own in lists]


def parse_logprobs(given: Any, prompts: int) -> list[int | None]:
    counts = per_prompt("logprobs", given, prompts)
    return [n if n is None else checked_integer("logprobs", n, 0, MAX_LOGPROBS) for n in counts]


def _checked(name: str, value: Any, vocabulary: int | None) -> Any:
    if name == "logit_bias":
        return _logit_bias({} if value is None else value, vocabulary)
    if name == "repetition_penalty":
        if not _is_real(value) or not 0 < value < math.inf:
            raise ArgumentError(f"repetition_penalty must be finite and above 0, not {value!r}")
        return float(value)
    if name == "seed" and value is None:
        return None
    checked = checked_setting(name, value)
    return int(value) if name == "seed" else checked


def _logit_bias(given: Any, vocabulary: int | None) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"logit_bias must map token ids to numbers, not {given!r}")
    biases = {}
    for token, bias in given.items():
        if not _is_real(token, Integral):
            raise ArgumentError(f"logit_bias needs token ids as integers, not {token!r}")
        if not 0 <= token < (vocabulary or math.inf):
            raise ArgumentError(f"logit_bias has {token!r}, which is not one of the target's ids")
        if not _is_real(bias) or not bias <= _MOST_BIAS:
            raise ArgumentError(
                f"the logit_bias of token {token} must be a number from -inf to {_MOST_BIAS:g}, "
                f"not {bias!r}"
            )
        biases[int(token)] = float(bias) if bias >= -_MOST_BIAS else -math.inf
    if sum(bias == -math.inf for bias in biases.values()) == vocabulary:
        raise ArgumentError("logit_bias bans every token")
    return biases


def _is_real(value: Any, kind: Any = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
