"""The backend's options, checked."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from specfx.errors import ArgumentError, SpecfxWarning, suggest

DENSE_SP_MIN_TOKENS = 1001


@dataclass(frozen=True)
class Options:
    role: str = "target"
    lowering: str = "auto"
    npu_chip: str = "auto"
    sequence_parallel: bool | Literal["auto"] = "auto"
    sp_min_tokens: int | None = None
    moe_comm: str = "auto"
    replicated: tuple[str, ...] = ()
    moe: bool | None = None
    replay: bool | Literal["auto"] = "auto"
    draft_weights: str = "stored"
    eager: bool = False
    on_error: str = "raise"
    dump_dir: str | None = None

    @property
    def rounds_weights(self) -> bool:
        return self.role == "draft" and self.draft_weights == "int8"

    def sp_threshold(self, is_moe: bool) -> int | None:
        """The fewest tokens that run sequence parallel, or None for never."""
        if self.sequence_parallel != "auto":
            return 0 if self.sequence_parallel else None
        if self.sp_min_tokens is not None:
            return self.sp_min_tokens
        return 1 if is_moe else DENSE_SP_MIN_TOKENS


Check = Callable[[str, Any], Any]


def _one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise ArgumentError(f"{name} cannot be {value!r}; {suggest(value, choices)}")
        return value

    return check


def _token_count(name: str, value: Any) -> int | None:
    if value is not None and (type(value) is not int or value < 0):
        raise ArgumentError(f"{name} must be None or a number of tokens, not {value!r}")
    return value


def _globs(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set) or not all(isinstance(g, str) for g in value):
        raise ArgumentError(f'{name} must be a list of names such as ["*norm*"], not {value!r}')
    return tuple(sorted(value))


def _path(name: str, value: Any) -> str | None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if path is not None and not (isinstance(path, str) and path and "\0" not in path):
        raise ArgumentError(f"{name} must be None or a folder's path, not {value!r}")
    return path


CHECKS: dict[str, Check] = {
    "role": _one_of("target", "draft"),
    "lowering": _one_of("auto", "cpu", "triton", "npu", "reference"),
    "npu_chip": _one_of("auto", "A2", "A3", "A5", "310P"),
    "sequence_parallel": _one_of("auto", True, False),
    "sp_min_tokens": _token_count,
    "moe_comm": _one_of("auto", "all_gather", "all_to_all", "all_to_all_fixed", "mc2"),
    "replicated": _globs,
    "moe": _one_of(None, True, False),
    "replay": _one_of("auto", True, False),
    "draft_weights": _one_of("stored", "int8"),
    "eager": _one_of(False, True),
    "on_error": _one_of("raise", "eager"),
    "dump_dir": _path,
}


def parse_options(given: Mapping[str, Any], other_names: tuple[str, ...] = ()) -> Options:
    """`other_names` are the caller's own arguments, which a misspelt option may have meant."""
    checked: dict[str, Any] = {"on_error": "eager"} if given.get("role") == "draft" else {}
    for name, value in given.items():
        if name not in CHECKS:
            raise ArgumentError(
                f"unknown option {name!r}; {suggest(name, (*CHECKS, *other_names))}"
            )
        checked[name] = CHECKS[name](name, value)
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
