"""Where ranks compare what they are about to run: the group's store, not its collectives.

Ranks may compile at different times, and a collective that only one of them joined would be
matched with the others' next real one. An entry in the store stays, so a rank that comes back to a
key finds the others' entries there, and nobody waits for it.
"""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from specfx.ir.groups import Group

_DURING = "the check that all ranks compiled the same collectives"
_PATIENCE = 10.0  # seconds; only a rank that compiles a model anew on its own waits them out
_LONGEST_PAUSE = 0.05


class Ledger:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._store = dist.PrefixStore("specfx", group.handle.get_group_store())  # type: ignore[attr-defined]

    def turn_page(self) -> None:
        """Leave all entries behind. Every rank must do so at the same point of the program."""
        with self._group.waiting(_DURING):
            self._store.add(f"page/{self._group.rank}", 1)

    def compare(self, key: str, entry: Any) -> list[Any]:
        """Every rank's entry under `key`, or under the other key at which that rank is waiting."""
        group, store = self._group, self._store
        with group.waiting(_DURING):
            key = f"{store.add(f'page/{group.rank}', 0)}/{key}"
            visits = store.add(f"{key}/visits/{group.rank}", 1)
            if self._has(key, group.rank) and self._is_anyone_elsewhere(key, visits):
                key = uuid.uuid4().hex
            post = json.dumps({"key": key, "entry": entry})
            self._post(key, post)
            store.set(f"waiting/{group.rank}", key)
            self._await_all(key, post)
            posts = [json.loads(store.get(f"{key}/{rank}")) for rank in range(group.size)]
            for each in posts:
                self._post(each["key"], post)
        return [each["entry"] for each in posts]

    def _await_all(self, key: str, post: str) -> None:
        missing = list(range(self._group.size))
        for _ in _ticks(self._group.timeout):
            if not (missing := [rank for rank in missing if not self._has(key, rank)]):
                return
            for rank in missing:
                theirs = self._unanswered(rank)
                if theirs and not self._has(key, rank):  # if it has by now, it may have gone on
                    self._post(theirs, post)
        raise self._group.stalled(f"rank {missing[0]}", _DURING)

    def _is_anyone_elsewhere(self, key: str, visits: int) -> bool:
        """Back at an old key, a rank may be alone, or among others that compiled something new."""
        store, ranks = self._store, range(self._group.size)
        for _ in _ticks(min(_PATIENCE, self._group.timeout / 4)):
            if any(map(self._unanswered, ranks)):
                store.add(f"{key}/visits/{self._group.rank}", -1)
                return True
            if all(store.add(f"{key}/visits/{rank}", 0) >= visits for rank in ranks):
                return False
        store.add(f"{key}/visits/{self._group.rank}", -1)
        return False

    def _unanswered(self, rank: int) -> str | None:
        """The key at which a rank is waiting for this one."""
        if not self._store.check([f"waiting/{rank}"]):
            return None
        key: str = self._store.get(f"waiting/{rank}").decode()
        return None if self._has(key, self._group.rank) else key

    def _has(self, key: str, rank: int) -> bool:
        return bool(self._store.check([f"{key}/{rank}"]))

    def _post(self, key: str, post: str) -> None:
        if not self._has(key, self._group.rank):
            self._store.set(f"{key}/{self._group.rank}", post)


def _ticks(seconds: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + seconds, 0.001
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
