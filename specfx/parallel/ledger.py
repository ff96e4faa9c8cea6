"""Where ranks compare what they are about to run: the group's store, not its collectives.

Ranks may compile at different times, and a collective that only one of them joined would be
matched with the others' next real one. So they follow this protocol:

1. Before a graph first runs, a rank stores its entry, a summary of that graph, as `KEY/RANK`. KEY
   is a hash of the summary. It writes KEY to `waiting/RANK`, and polls until it has all entries.
2. Ranks with different graphs wait at different keys. Each sees that in the other's `waiting/`,
   reads the entry there and adds its own. So all get the same entries, and come to one verdict.
3. Entries stay. A rank that recompiles alone comes back to its old key and reads the others' old
   entries, so they need not take part.
4. Old entries would mislead if the others have compiled something else by now. So a rank that is
   back first counts its visit, writes the key to `back/RANK`, and waits up to `_PATIENCE` for all
   to be back too. If one shows up at another key, it takes a new random key, and step 2 applies.
5. Every key starts with the rank's epoch. All ranks advance theirs at the same point of the
   program, as after a disagreement, which leaves all earlier entries behind.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group

_DURING = "the check that all ranks compiled the same collectives"
_PATIENCE = 10.0  # seconds, for ranks that need not come at all
_LONGEST_PAUSE = 0.05


def next_epoch(group: Group) -> None:
    """Leave all entries behind. Every rank does so at the same point of the program."""
    with group.waiting(_DURING):
        group.store.add(f"epoch/{group.rank}", 1)


def try_barrier(group: Group, purpose: str) -> bool:
    """Whether every rank asks at about this time. If not, the group is left as it was."""
    store, key = group.store, f"roll/{purpose}"

    def change(move: Callable[[int, int], tuple[int, int]]) -> int:
        """At once for all: the number of full rolls so far, and that of the ranks who wait."""
        while True:
            old = store.compare_set(key, "", "0 0").decode()
            rolls, waiting, *_ = old.split()
            new = "{} {} {}".format(*move(int(rolls), int(waiting)), uuid.uuid4().hex)
            if store.compare_set(key, old, new).decode() == new:
                return int(rolls)

    with group.waiting(purpose):
        mine = change(lambda rolls, n: (rolls + 1, 0) if n + 1 == group.size else (rolls, n + 1))
        try:
            for _ in _ticks(min(_PATIENCE, group.timeout / 4)):
                if int(store.get(key).split()[0]) != mine:
                    break
        finally:
            latest = change(lambda rolls, n: (rolls, n - (rolls == mine)))
    return latest != mine


class Rendezvous:
    """Stores this rank's entry under a key and collects the others', by the protocol above."""

    def __init__(self, group: Group, key: str, entry: Any) -> None:
        self._group, self._store, self._me = group, group.store, group.rank
        self._patience = min(_PATIENCE, group.timeout / 4)
        self._posts: dict[int, Any] = {}
        with group.waiting(_DURING):
            key = f"{self._store.add(f'epoch/{self._me}', 0)}/{key}"
            self._key = uuid.uuid4().hex if self._is_anyone_elsewhere(key) else key
            self._post = json.dumps({"key": self._key, "entry": entry})
            self._answer(self._key)
            self._store.set(f"waiting/{self._me}", self._key)

    def wait(self) -> list[Any]:
        """Every rank's entry, within the group's timeout."""
        if (entries := self._poll(self._group.timeout)) is None:
            self.leave()
            raise self._group.stalled(f"rank {self.missing[0]}", _DURING)
        return entries

    def wait_briefly(self) -> list[Any] | None:
        return self._poll(self._patience)

    def leave(self) -> list[Any] | None:
        """Stop waiting. The entries, if all have come by now."""
        with self._group.waiting(_DURING):
            self._store.set(f"waiting/{self._me}", "")
            self._collect(also_elsewhere=False)
        return self._entries()

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self._group.size) if rank not in self._posts]

    def _entries(self) -> list[Any] | None:
        return None if self.missing else [self._posts[r]["entry"] for r in sorted(self._posts)]

    def _poll(self, seconds: float) -> list[Any] | None:
        channel = channel_of(self._group)
        with self._group.waiting(_DURING):
            for _ in _ticks(seconds):
                has_failed = channel.has_failure_waiting()  # first, as its entry would be older
                self._collect(also_elsewhere=True)
                if not self.missing:
                    break
                if has_failed:
                    self._store.set(f"waiting/{self._me}", "")
                    channel.offer(_DURING)
                    self._store.set(f"waiting/{self._me}", self._key)
        return self._entries()

    def _collect(self, also_elsewhere: bool) -> None:
        for rank in self.missing:
            # In this order: a rank that has been here may be waiting at its next graph by now.
            elsewhere = self._unanswered(rank) if also_elsewhere else None
            if key := self._key if self._has(self._key, rank) else elsewhere:
                self._posts[rank] = json.loads(self._store.get(f"{key}/{rank}"))
                self._answer(self._posts[rank]["key"])

    def _is_anyone_elsewhere(self, key: str) -> bool:
        """Back at an old key, a rank may be alone, or among others that compiled something new."""
        store, ranks = self._store, range(self._group.size)
        visits = store.add(f"{key}/visits/{self._me}", 1)
        if not self._has(key, self._me):
            return False
        store.set(f"back/{self._me}", key)
        found = are_all_here = False
        for _ in _ticks(self._patience):
            # In this order: a rank that has been here may be back at its next graph by now.
            has_strayed = any(self._is_back_elsewhere(rank, key) for rank in ranks)
            are_all_here = all(store.add(f"{key}/visits/{rank}", 0) >= visits for rank in ranks)
            found = any(map(self._unanswered, ranks)) or (has_strayed and not are_all_here)
            if found or are_all_here:
                break
        store.set(f"back/{self._me}", "")
        if found or not are_all_here:
            store.add(f"{key}/visits/{self._me}", -1)
        return found

    def _is_back_elsewhere(self, rank: int, key: str) -> bool:
        """Each may be back at another key, where the old entries would agree with it."""
        return self._note(f"back/{rank}") not in ("", key)

    def _note(self, name: str) -> str:
        note: str = self._store.get(name).decode() if self._store.check([name]) else ""
        return note

    def _unanswered(self, rank: int) -> str | None:
        """The key at which a rank is waiting for this one."""
        key = self._note(f"waiting/{rank}")
        return key if key and not self._has(key, self._me) else None

    def _has(self, key: str, rank: int) -> bool:
        return bool(self._store.check([f"{key}/{rank}"]))

    def _answer(self, key: str) -> None:
        if not self._has(key, self._me):
            self._store.set(f"{key}/{self._me}", self._post)


def _ticks(seconds: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + seconds, 0.001
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
