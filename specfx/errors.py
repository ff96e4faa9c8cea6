"""The errors and the warning that specfx raises."""

import textwrap


class SpecfxError(Exception):
    """The base of every specfx error."""


class ArgumentError(SpecfxError, ValueError):
    """An option, prompt, model or file that specfx cannot use."""


class CompileError(SpecfxError):
    """A model failed to compile, and `on_error` is "raise"."""


class VerificationError(CompileError):
    """A graph would give wrong results, or hang, on several ranks."""


class RankError(SpecfxError, RuntimeError):
    """Another rank failed, ended, did not answer in time, or did something else."""


class MismatchError(RankError, ArgumentError):
    """The ranks were given different things, or another was given one that it cannot use."""


class SpecfxWarning(UserWarning):
    """The result is right, but slower or shorter than was asked for."""


def summarise(error: BaseException) -> str:
    """One line on somebody else's exception, for use inside a message of ours."""
    lines = str(error).strip().splitlines()
    if lines and lines[0].rstrip().endswith(":"):  # the rest is the point
        lines = [textwrap.shorten(str(error), 300)]
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
