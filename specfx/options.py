"""The backend's options, checked."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec

from specfx.errors import ArgumentError, SpecfxWarning, suggest

LOWERING_BY_DEVICE = {"cpu": "cpu", "cuda": "triton", "npu": "npu"}

LoweringName = Literal["auto", "cpu", "triton", "npu", "reference"]
LOWERING_NAMES = get_args(LoweringName)


@dataclass(frozen=True)
class Options:
    """How to compile one model. `parse_options` checks each value against its annotation."""

    role: Literal["target", "draft"] = "target"
    lowering: LoweringName = "auto"
    npu_chip: Literal["auto", "A2", "A3", "A5", "310P"] = "auto"
    sequence_parallel: Literal["auto"] | bool = "auto"
    sp_min_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    moe_comm: Literal["auto", "all_gather", "all_to_all", "all_to_all_fixed", "mc2"] = "auto"
    replicated: tuple[str, ...] = ()
    moe: bool | None = None
    replay: Literal["auto"] | bool = "auto"
    draft_weights: Literal["stored", "int8"] = "stored"
    eager: bool = False
    on_error: Literal["raise", "eager"] = "raise"
    dump_dir: Annotated[str, msgspec.Meta(pattern=r"^[^\0]+$")] | None = None

    @property
    def rounds_weights(self) -> bool:
        return self.role == "draft" and self.draft_weights == "int8"

    @property
    def sp_threshold(self) -> int | None:
        """The fewest tokens that run sequence parallel, or None if the options leave that open."""
        return 0 if self.sequence_parallel is True else self.sp_min_tokens


_TYPES = Options.__annotations__
# For the messages about options whose values cannot be listed.
_EXPECTED = {
    "sp_min_tokens": "None or a number of tokens",
    "replicated": 'a list of names such as ["*norm*"]',
    "dump_dir": "None or a folder's path",
}


def _checked(name: str, value: Any) -> Any:
    is_path = name == "dump_dir" and isinstance(value, os.PathLike)
    try:
        checked = msgspec.convert(os.fspath(value) if is_path else value, _TYPES[name])
    except (msgspec.ValidationError, UnicodeError):
        if name in _EXPECTED:
            raise ArgumentError(f"{name} must be {_EXPECTED[name]}, not {value!r}") from None
        advice = suggest(value, _values_of(_TYPES[name]))
        raise ArgumentError(f"{name} cannot be {value!r}; {advice}") from None
    return tuple(sorted(checked)) if name == "replicated" else checked


def _values_of(kind: Any) -> list[Any]:
    if parts := get_args(kind):
        return [value for part in parts for value in _values_of(part)]
    return [False, True] if kind is bool else [None if kind is type(None) else kind]


def parse_options(given: Mapping[str, Any], other_names: tuple[str, ...] = ()) -> Options:
    """`other_names` are the caller's own arguments, which a misspelt option may have meant."""
    checked: dict[str, Any] = {"on_error": "eager"} if given.get("role") == "draft" else {}
    for name, value in given.items():
        if name not in _TYPES:
            advice = suggest(name, (*_TYPES, *other_names))
            raise ArgumentError(f"unknown option {name!r}; {advice}")
        checked[name] = _checked(name, value)
    options = Options(**checked)
    if options.moe_comm == "mc2" and not _may_be_npu(options.lowering):
        raise ArgumentError(
            "moe_comm cannot be 'mc2', which needs the Ascend lowering; 'all_to_all_fixed' is "
            "the same exchange on other devices"
        )
    return options


def split_options(
    shared: Mapping[str, Any],
    draft_only: Mapping[str, Any],
    draft_eager: bool,
    other_names: tuple[str, ...] = (),
) -> tuple[Options, Options]:
    """The target's and the drafter's."""
    if "role" in shared or "role" in draft_only:
        raise ArgumentError("a Speculator sets each model's role itself")
    target = parse_options(shared, other_names)
    eager = {} if draft_eager is False else {"eager": draft_eager}
    # What the target is says nothing about its drafter.
    draft = parse_options({**shared, "moe": None, **draft_only, **eager, "role": "draft"})
    # A shared option is in use if either model heeds it.
    theirs, own = unused(target), unused(draft)
    in_vain = {name: why for name, why in theirs.items() if name in own or name in draft_only}
    _warn(in_vain | {name: why for name, why in own.items() if name in {*theirs, *draft_only}})
    return target, draft


# The values that ask a compiler for nothing. The others need a compiled model.
_IDLE: dict[str, tuple[Any, ...]] = {
    "lowering": ("auto", "reference"),
    "npu_chip": ("auto",),
    "sequence_parallel": ("auto", False),
    "sp_min_tokens": (None,),
    "moe_comm": ("auto",),
    "replay": ("auto", False),
    "draft_weights": ("stored",),
    "dump_dir": (None,),
}


def unused(options: Options) -> dict[str, str]:
    """Words for each option that another one leaves without effect."""
    lowering, forced = options.lowering, options.sequence_parallel
    causes = {
        "draft_weights": options.role != "draft" and "the model is not a drafter",
        "npu_chip": lowering not in ("auto", "npu") and f"lowering is {lowering!r}",
        "sp_min_tokens": forced != "auto" and f"sequence_parallel is {forced}",
    }
    if options.eager:
        causes = dict.fromkeys(_IDLE, f"the {options.role} model runs eagerly")
    return {
        name: f"{name}={value!r} has no effect, since {cause}"
        for name, cause in causes.items()
        if cause and (value := getattr(options, name)) not in _IDLE[name]
    }


def warn_of_unused(options: Options) -> None:
    _warn(unused(options))


def warn_of_unused_drafter(
    options: Options, draft_only: Mapping[str, Any] | None, draft_tp: int | None
) -> None:
    """For a Speculator whose drafter is "ngram" or None."""
    asked = {
        "draft_weights": options.rounds_weights and not unused(options).get("draft_weights"),
        "draft_options": draft_only,
        "draft_tp": draft_tp not in (None, 1),
    }
    cause = "has no effect, since the drafter is neither a model nor a head"
    _warn({name: f"{name} {cause}" for name, is_asked in asked.items() if is_asked})


def _warn(messages: Mapping[str, str]) -> None:
    for message in messages.values():
        warnings.warn(message, SpecfxWarning, stacklevel=4)


def _may_be_npu(lowering: str) -> bool:
    import torch  # only now, since the command's help must not wait for it

    return lowering == "npu" or (lowering == "auto" and hasattr(torch, "npu"))
