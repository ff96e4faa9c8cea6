"""What every vLLM process calls. The hooks only look, until a config selects specfx."""

from collections.abc import Callable
from typing import Any

from specfx.vllm import private, settings


def register() -> None:
    private.around_config(_configure)
    if private.is_supported():
        private.around_compile_setup(_set_up_model)


def _configure(complete: Callable[..., None], config: Any, *rest: Any) -> None:
    if not settings.is_selected(config.compilation_config):
        return complete(config, *rest)
    private.require_supported()
    from specfx.vllm import configuring

    with configuring.around_defaults(config):
        return complete(config, *rest)


def _set_up_model(set_up: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    config = private.current_config()
    if settings.is_selected(config.compilation_config):
        from specfx.vllm import models

        if not models.adopt(model, config).is_compiled:
            return
    set_up(model, *args, **kwargs)
