"""`module:factory`: a user's function that makes the model."""

import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from specfx.errors import ArgumentError, summarise


class ExampleCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def names_a_factory(source: str) -> bool:
    return re.fullmatch(r"[\w.]+:[\w.]+", source) is not None and not os.path.exists(source)


def made_by(source: str) -> PreTrainedModel | ExampleCall:
    """Its tensors are on the meta device, unless it names another."""
    sys.path.insert(0, os.getcwd())  # as under `python -m`
    try:
        factory = pkgutil.resolve_name(source)
        with torch.device("meta"):
            made = factory()
    except Exception as error:  # the user's own code
        raise ArgumentError(f"the factory {source!r} failed ({summarise(error)})") from error
    finally:
        with suppress(ValueError):
            sys.path.remove(os.getcwd())
    match made:
        case PreTrainedModel():
            return made.to_empty(device="meta")
        case (function, tuple() | list() as args) if callable(function):
            return ExampleCall(function, tuple(args), {})
        case (function, tuple() | list() as args, Mapping() as kwargs) if callable(function):
            return ExampleCall(function, tuple(args), kwargs)
    raise ArgumentError(
        f"the factory {source!r} must return a transformers model, (module, args) or "
        f"(module, args, kwargs), not this {type(made).__name__}"
    )
