"""Bound a config before transformers builds lists, modules and tensors of the sizes in it."""

import json
import re
from pathlib import Path
from typing import Any

from specfx.decode.limits import MAX_NESTING
from specfx.errors import ArgumentError

MAX_CONFIG_BYTES = 8 << 20

# Each family has its own names for a size.
_SIZES = (
    (re.compile(r"(n|num|encoder|decoder)_(\w+_)?(layers?|loops|layers_per_stack)"), 1 << 10),
    (re.compile(r"(\w+_)?(n|num)_(\w+_)?(heads?|experts|labels)|\w+_expert_num"), 1 << 16),
    (re.compile(r"\w*(hidden_size|intermediate_size|_dim|_rank)|d_model|n_embd|n_inner"), 1 << 20),
    (re.compile(r"\w*vocab_size"), 1 << 24),
)
_LONGEST_NAME = 64


def check_config_file(path: Path) -> None:
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise ArgumentError(f"its config is larger than the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        config = json.loads(content.decode())
    except ValueError as error:
        raise ArgumentError(f"its {path.name} is not a valid JSON file: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(config, dict):
        raise ArgumentError("its config is not a JSON object")
    check_sizes(config)


def check_sizes(value: Any, name: str = "", depth: int = 0) -> None:
    """A config's own values, and those of the configs inside it."""
    if depth == MAX_NESTING:
        raise _too_deep()
    if isinstance(value, dict):
        for key, each in value.items():
            check_sizes(each, key, depth + 1)
    elif isinstance(value, list):
        for each in filter(None, value):
            check_sizes(each, name, depth + 1)
    elif isinstance(value, int):
        _check_size(name, value)


def _check_size(name: str, value: int) -> None:
    for pattern, limit in _SIZES:
        if value > limit and len(name) <= _LONGEST_NAME and pattern.fullmatch(name):
            raise ArgumentError(f"its config's {name} is {value}, and the limit is {limit}")


def _too_deep() -> ArgumentError:
    return ArgumentError(f"its config is nested more deeply than the limit of {MAX_NESTING} levels")
