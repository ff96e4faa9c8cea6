"""How a vLLM config selects specfx, and carries its options. Looking costs no import."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from specfx.errors import ArgumentError

if TYPE_CHECKING:
    from specfx.options import Options

KEY = "specfx"  # in `inductor_compile_config`, which is the config's one free-form field
BACKEND_NAME, PASS_NAME = "specfx.vllm.backend", "specfx.vllm_passes"
PASS_KEY = "post_grad_custom_post_pass"
SP_MIN_TOKENS = 1001  # by default

_NOT_HERE = {
    "role": "vLLM says which model is the drafter",
    "replay": "vLLM captures the CUDA graphs; set its cudagraph_mode",
}


def parse(given: Any) -> dict[str, "Options"]:
    """By role. The drafter has the target's options, but for `moe` and its own."""
    from specfx.options import split_options

    own = given.get("draft_options", {}) if isinstance(given, Mapping) else None
    if not isinstance(own, Mapping):
        raise ArgumentError(f"specfx's options and draft_options must be dicts, not {given!r}")
    target = {name: value for name, value in given.items() if name != "draft_options"}
    for name, reason in _NOT_HERE.items():
        if name in target or name in own:
            raise ArgumentError(f"{name} cannot be set under vLLM: {reason}")
    if target.get("eager"):
        raise ArgumentError(
            "for an eager target, set vLLM's enforce_eager; for an eager drafter, "
            'draft_options={"eager": True}'
        )
    both = split_options({**target, "replay": False}, own, False, ("draft_options", "passes_only"))
    return {options.role: _with_threshold(options) for options in both}


def _with_threshold(options: "Options") -> "Options":
    """vLLM wants its ranges of token counts before there is a graph whose cost could be known."""
    is_open = options.sequence_parallel == "auto" and options.sp_min_tokens is None
    return replace(options, sp_min_tokens=SP_MIN_TOKENS) if is_open else options


def selects_backend(compilation: Any) -> bool:
    return compilation.backend in ("specfx", BACKEND_NAME)


def selects_passes(compilation: Any) -> bool:
    passes = compilation.inductor_passes.values()
    return any(each == PASS_NAME or hasattr(each, "specfx_options") for each in passes)


def is_selected(compilation: Any) -> bool:
    return selects_backend(compilation) or selects_passes(compilation)


def given_in(compilation: Any) -> Any:
    """Inductor refuses keys that it does not know, so the pass takes the options over."""
    for each in compilation.inductor_passes.values():
        if hasattr(each, "specfx_options"):
            return each.specfx_options
    return compilation.inductor_compile_config.get(KEY, {})


def refuse_without_plugin() -> NoReturn:
    raise ArgumentError(
        "specfx is selected, but vLLM did not load its plugin: add specfx to VLLM_PLUGINS, or "
        "unset that, and install specfx with pip so that its entry point is found"
    )
