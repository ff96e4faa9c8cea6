"""Let a command clean up, and print what it has, when it is told to stop."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def as_exits() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the stack, as Ctrl-C does. One that is ignored stays so."""
    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    with _handled(fatal, lambda number, _: sys.exit(128 + number)):
        yield


@contextmanager
def deferred() -> Iterator[None]:
    """A signal waits for the block's end, so as not to cut a result in two. A second does not."""
    caught: list[int] = []

    def hold(number: int, _: Any) -> None:
        if caught:
            sys.exit(128 + number)
        caught.append(number)

    with _handled([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], hold):
        yield
    for number in caught:
        signal.raise_signal(number)


@contextmanager
def interrupting(action: Callable[[], object]) -> Iterator[None]:
    """Ctrl-C calls `action`, and the block goes on."""
    with _handled([signal.SIGINT], lambda *_: action()):
        yield


@contextmanager
def _handled(numbers: list[signal.Signals], handler: Callable[[int, Any], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
