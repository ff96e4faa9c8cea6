"""`Speculator.stream`'s result."""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack
from itertools import chain
from typing import Any

from specfx.decode.job import Job
from specfx.decode.results import Chunk, Generation
from specfx.errors import SpecfxError


class Stream:
    """An iterator over the `Chunk`s of one call. The models run only while it is being advanced.

    It holds its Speculator until it ends, is closed or is dropped.
    """

    def __init__(
        self, opening: AbstractContextManager[Job], on_resuming: Callable[[], None]
    ) -> None:
        self._outcome: list[Generation] = []
        self._chunks = _chunks(opening, on_resuming, self._outcome)
        self._cancel = next(self._chunks)  # so that a bad argument raises now

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Chunk:
        chunk: Chunk = next(self._chunks)
        return chunk

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def cancel(self, index: int | None = None) -> None:
        """End one answer, or all, after the current round. Any thread, or any rank, may ask."""
        self._cancel(index)

    def close(self) -> None:
        """Cancel whatever is unfinished, and let go of the Speculator."""
        self._chunks.close()

    def result(self) -> Generation:
        """What `generate` would return. It runs whatever is left, without showing the chunks."""
        deque(self, maxlen=0)
        if not self._outcome:
            raise SpecfxError("this stream has failed, so it has no result")
        return self._outcome[0]


def _chunks(
    opening: AbstractContextManager[Job], on_resuming: Callable[[], None], outcome: list[Generation]
) -> Generator[Any, None, None]:
    """First the job's `cancel`. It does not refer to its Stream, so dropping that closes it."""
    with opening as job, ExitStack() as while_shown:
        rounds = job.rounds()
        try:
            for items in chain[list[Any]]([[job.cancel]], rounds):
                while_shown.enter_context(job.pair.users_code())
                for item in items:
                    yield item
                    on_resuming()
                while_shown.close()
        except GeneratorExit:  # an orderly end leaves the ranks in step, and the tokens kept
            while_shown.close()
            job.cancel()
            deque(rounds, maxlen=0)
    outcome.append(job.result())
