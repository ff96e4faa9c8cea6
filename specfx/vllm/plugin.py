"""What every vLLM process calls. The hooks only look, until a config selects specfx."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from specfx.vllm import private, settings


def register() -> None:
    private.around_config(_configure)
    with suppress(ImportError):  # a config that selects specfx is told of that
        private.around_compile_setup(partial(_set_up_model, private.config_getter()))


def _configure(complete: Callable[..., None], config: Any, *rest: Any) -> None:
    if not settings.is_selected(config.compilation_config):
        return complete(config, *rest)
    from specfx.vllm import releases

    releases.require_hooks()
    from specfx.vllm import configuring

    with configuring.around_defaults(config):
        return complete(config, *rest)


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
