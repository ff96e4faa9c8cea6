"""What a Speculator keeps from one call to the next, and when that stops being valid."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from specfx.decode.fingerprint import MAX_VALUES, Fingerprint, fingerprint_around, fingerprint_of
from specfx.decode.loop import Loop
from specfx.decode.rows import Rows
from specfx.parallel.communicator import Communicator
from specfx.parallel.digests import checksum_of_all

_GLANCE = 256  # bytes of each tensor


@dataclass(frozen=True)
class Keeping:
    reuses: bool
    most_rows: int
    most_bytes: int


class KeptRows:
    """The rows of the last call. Their tokens serve again only while the models are as they were.

    PyTorch does not count every write to a tensor, so each call reads all that the user can reach.
    That leaves out the `private` ones, which specfx has loaded and which it shows to nobody.
    """

    def __init__(self, models: Sequence[Any], private: Set[Tensor], ranks: Communicator) -> None:
        self._models, self._private, self._ranks = models, private, ranks
        self._rows: Rows | None = None
        self._made_for: Any = None
        self._glance: Any = None  # at the models, when this call began
        self._checksum: int | None = None
        self._users_functions: list[Any] = []
        self._has_changed = self._may_have_changed = False  # since this call began

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes() if self._rows else 0

    def forget(self) -> None:
        if self._rows:
            self._rows.close()
        self._rows = self._glance = None

    @contextmanager
    def lent_to(self, loop: Loop, keeping: Keeping) -> Iterator[Rows]:
        """For one call. If that fails, a step may be half done, and nothing is kept."""
        try:
            yield (rows := self._rows_for(loop, keeping.reuses))
            self._end(rows, keeping, loop.stats.notes)
        except BaseException:
            self.forget()
            raise

    def still_hold(self) -> bool:
        """Whether the models are as they were when this call began. Every rank must ask."""
        # A hook may change what it reads itself, as when it counts or collects.
        if not self._has_changed and (self._may_have_changed or self._users_functions):
            self._has_changed = self._glance_at(fingerprint_of(self._models)) != self._glance
            self._may_have_changed = False
        return not self._ranks.any(self._has_changed)

    def note_a_change(self) -> None:
        self._has_changed = True

    @contextmanager
    def around_users_code(self) -> Iterator[None]:
        """For a change that a later callback takes back."""
        functions = [] if self._has_changed else self._users_functions
        before, self._may_have_changed = fingerprint_around(functions), True
        yield
        self._has_changed |= fingerprint_around(functions) != before

    def _rows_for(self, loop: Loop, reuses: bool) -> Rows:
        before = self._made_for, self._glance, self._checksum
        self._made_for = reuses, loop.drafter, loop.lookup, loop.length.most
        found = fingerprint_of(self._models) if reuses else Fingerprint()
        self._users_functions = found.users_functions
        self._has_changed, self._may_have_changed = not found.is_whole, False
        glance, self._checksum = self._glance_at(found), checksum_of_all(self._exposed(found))
        if self._ranks.any(before != (self._made_for, glance, self._checksum)):
            self.forget()
        self._rows, self._glance = self._rows or loop.new_rows(reuses), glance
        return self._rows

    def _end(self, rows: Rows, keeping: Keeping, notes: list[str]) -> None:
        held_a_text = rows.holds_a_text
        if keeping.reuses and not self.still_hold():
            is_watched = len(self._glance[0]) <= MAX_VALUES
            cause = (
                "changed during the call" if is_watched else "can reach too many values to watch"
            )
            notes.append(f"nothing is kept for later prompts: the model, or its hooks, {cause}")
            self.forget()
            return
        if not rows.trim(keeping.most_rows, keeping.most_bytes):
            self.forget()
        if held_a_text and not rows.holds_a_text and keeping.most_bytes:
            notes.append(
                "nothing is kept for later prompts: the last answer alone takes more than "
                f"max_kept_bytes, which is {keeping.most_bytes:,}"
            )

    def _glance_at(self, found: Fingerprint) -> tuple[list[Any], int]:
        return found.values, checksum_of_all(self._exposed(found), _GLANCE)

    def _exposed(self, found: Fingerprint) -> list[Tensor]:
        return [each for each in dict.fromkeys(found.tensors) if each not in self._private]
