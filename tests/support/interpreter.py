"""Spare Triton's interpreter the work that has no effect on a result."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock


@contextmanager
def quick_interpreter():
    from triton.runtime import interpreter  # not before TRITON_INTERPRET is set

    patch_language, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def launch_afresh(*arguments, **named):
        done.clear()
        return launch(*arguments, **named)

    def patch_once(function):
        """It would search all of `triton.language` again at each call of a helper."""
        if function.__module__ in done:
            return None
        done.add(function.__module__)
        return patch_language(function)

    # It tests each integer sum for overflow, and drops the answer unless it is debugging.
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
        mock.patch.object(builder, "options", options),
    ):
        yield
