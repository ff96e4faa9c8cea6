"""Progress and messages go to standard error; standard output holds only the result."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import TextIO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from specfx.errors import SpecfxError

Line = tuple[str, str]  # and its style

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _inert(text: str) -> str:
    """Text from a model or a file must not steer the terminal."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else repr(found[0])[1:-1], text)


def say(message: str) -> None:
    try:
        print(_inert(message), file=sys.stderr, flush=True)
    except OSError:  # the work goes on when nobody reads of its progress
        _discard(sys.stderr)


def write(text: str) -> None:
    text = _inert(text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        _discard(sys.stdout)
        raise SpecfxError(f"cannot write to standard output: {error.strerror}") from None


def _discard(stream: TextIO) -> None:
    """Or what is left in its buffer would fail again as Python exits."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def show(lines: Iterable[Line]) -> None:
    """A result. Lines are never wrapped, and styled only on a terminal that wants colour."""
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    for text, style in lines:
        if console.is_terminal and not console.no_color:
            console.print(_inert(text), style=style)
        else:
            write(text + "\n")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@contextmanager
def warnings_as_lines(where: str = "") -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning{where}: {message}")
        yield


class Activity:
    """Says what is going on: with a spinner and a clock on a terminal, else line by line."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._spinner: Progress | None = None

    def __call__(self, description: str) -> None:
        self.close()
        # Downloads draw progress bars of their own, which a spinner would overwrite.
        if not self._console.is_terminal or description.startswith("Loading"):
            say(f"{description}...")
            return
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
        )
        self._spinner = Progress(*columns, console=self._console, redirect_stdout=False)
        self._spinner.add_task(description)
        self._spinner.start()

    def close(self) -> None:
        if self._spinner:
            self._spinner.stop()
            self._spinner = None
