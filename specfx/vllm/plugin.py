"""What every vLLM process calls. The hooks only look, until a config selects specfx."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from specfx.errors import SpecfxWarning
from specfx.vllm import backend, private, settings

_NEVER_COMPILED = (
    "specfx is selected, but vLLM will not run it: vLLM's code for this model has no "
    "@support_torch_compile. Take specfx out of the compilation config, which turns vLLM's own "
    "kernels back on"
)


def register() -> None:
    private.around_config(_configure)
    with suppress(ImportError, AttributeError):  # a config that selects specfx is told of that
        private.around_choice_of_backend(_choose_backend)
        private.around_check_of_new_model(_check_new_model)
        private.around_compile_setup(partial(_set_up_model, private.config_getter()))


def _configure(complete: Callable[..., None], config: Any, *rest: Any) -> None:
    if not settings.is_selected(config.compilation_config):
        return complete(config, *rest)
    from specfx.vllm import releases

    releases.require_hooks()
    from specfx.vllm import configuring

    with configuring.around_defaults(config):
        return complete(config, *rest)


def _choose_backend(choose: Callable[..., Any], compilation: Any, *args: Any, **kwargs: Any) -> Any:
    is_ours = settings.selects_backend(compilation)
    return backend if is_ours else choose(compilation, *args, **kwargs)


def _check_new_model(check: Callable[..., None], compilation: Any) -> None:
    check(compilation)
    is_due = settings.is_selected(compilation) and compilation.mode != private.modes().NONE
    if is_due and not private.has_a_compilable_model():
        warnings.warn(_NEVER_COMPILED, SpecfxWarning, 2)


def _set_up_model(
    current_config: Callable[[], Any],
    set_up: Callable[..., None],
    model: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    config = current_config()
    if settings.is_selected(config.compilation_config):
        from specfx.vllm import models

        if not models.adopt(model, config).is_compiled:
            return
    set_up(model, *args, **kwargs)
