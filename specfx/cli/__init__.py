"""The `specfx` command. torch is imported only once a command runs, so that --help is quick."""

import gc
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import specfx
from specfx.cli import cache, chat, signals, terminal
from specfx.cli.bench import command as bench
from specfx.cli.check import command as check
from specfx.cli.dump import command as dump
from specfx.cli.generate import command as generate
from specfx.errors import ArgumentError, SpecfxError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _add(command: Callable[..., None], examples: str) -> None:
    app.command(epilog="\n\n".join(["Examples:", *examples.strip().splitlines()]))(command)


_add(generate.generate, generate.EXAMPLES)
_add(chat.chat, chat.EXAMPLES)
_add(dump.dump, dump.EXAMPLES)
_add(check.check, check.EXAMPLES)
_add(bench.bench, bench.EXAMPLES)
_add(cache.cache, cache.EXAMPLES)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"specfx {specfx.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Speculative decoding, compiled."""


def main(arguments: list[str] | None = None) -> None:
    """Exits with 2 on bad input, 1 on any other failure, and 128 plus a signal's number."""
    # Importing and tracing make millions of lasting objects, which each collection would scan.
    gc.set_threshold(100_000)
    if not sys.stderr.isatty():  # transformers would draw its bars into the log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with terminal.warnings_as_lines(), signals.as_exits():
        try:
            app(arguments, prog_name="specfx")
        except SpecfxError as error:
            terminal.say(f"error: {error}")
            sys.exit(2 if isinstance(error, ArgumentError) else 1)
