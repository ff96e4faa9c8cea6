"""Progress and messages go to standard error; standard output holds only the result."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _inert(text: str) -> str:
    """Text from a model or a file must not steer the terminal."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else repr(found[0])[1:-1], text)


def say(message: str) -> None:
    print(_inert(message), file=sys.stderr, flush=True)


def write(text: str) -> None:
    text = _inert(text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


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
