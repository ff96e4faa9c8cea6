"""Process groups, by the names under which graphs refer to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist

from specfx.errors import RankError


class GraphHolder(Protocol):
    def clear(self) -> None: ...


_graph_holders: WeakKeyDictionary[Any, WeakSet[GraphHolder]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Group:
    name: str

    @property
    def handle(self) -> Any:
        name: Any = self.name
        return torch._C._distributed_c10d._resolve_process_group(name)

    @property
    def size(self) -> int:
        return int(self.handle.size())

    @property
    def rank(self) -> int:
        return int(self.handle.rank())

    @property
    def store(self) -> Any:
        return torch._C._distributed_c10d.PrefixStore("specfx", self.handle.get_group_store())

    @property
    def backend(self) -> str:
        """Such as `cpu:gloo,cuda:nccl`."""
        return dist.get_backend_config(self.handle)

    @property
    def is_fake(self) -> bool:
        """Whether the other ranks are only imagined, as when a graph is inspected."""
        return bool(dist.get_backend(self.handle) == "fake")

    @property
    def has_gloo(self) -> bool:
        return "cpu:gloo" in self.backend

    @property
    def has_device_backend(self) -> bool:
        """Such as NCCL, whose collectives run apart from the host."""
        return not all(backend.endswith("gloo") for backend in self.backend.split(","))

    @property
    def timeout(self) -> float:
        """In seconds: what the group was made with."""
        for device in self.handle._device_types:
            if options := getattr(self.handle._get_backend(device), "options", None):
                return float(options._timeout.total_seconds())
        return float(dist.default_pg_timeout.total_seconds())

    def twin(self, backend: str) -> "Group":
        """Another group of the same ranks. Only they take part, when it is first asked for.

        `new_group` would name it by how many groups a rank is in, which need not be alike.
        """
        c10d: Any = dist.distributed_c10d
        name, ranks = f"{self.name}-{backend}-twin", dist.get_process_group_ranks(self.handle)
        if name not in c10d._world.pg_names.values():
            shape, timeout = (self.size, self.rank, ranks), timedelta(seconds=self.timeout)
            with self.waiting(f"the making of a {backend} group"):
                twin, _ = c10d._new_process_group_helper(
                    *shape, dist.Backend(backend), self.store, name, timeout=timeout
                )
            c10d._world.pg_group_ranks[twin] = {rank: place for place, rank in enumerate(ranks)}
        return Group(name)

    def abort(self) -> None:
        """End the collectives that devices are waiting in, before torch's watchdog ends us."""
        if self.has_device_backend:
            self.drop_graphs()
            self.handle.abort()

    def keep_graphs_in(self, holder: GraphHolder) -> None:
        _graph_holders.setdefault(self.handle, WeakSet()).add(holder)

    def drop_graphs(self) -> None:
        """NCCL can neither end nor abort a group while a CUDA graph holds its collectives."""
        for holder in _graph_holders.pop(self.handle, ()) if _graph_holders else ():
            holder.clear()

    @contextmanager
    def waiting(self, during: str, peer: int | None = None) -> Iterator[None]:
        """Turn the transport's errors into one that says who is missing."""
        try:
            yield
        except (RankError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            who, text = "another rank" if peer is None else f"rank {peer}", str(error).lower()
            if "timed out" in text or "wait timeout" in text:
                raise self.stalled(who, during) from error
            if any(word in text for word in ("connection", "broken pipe", "failed to recv")):
                raise self.lost(who, during) from error
            raise

    def lost(self, who: str, during: str) -> RankError:
        return RankError(
            f"rank {self.rank} lost its connection to {who} during {during}; "
            "that process has probably ended"
        )

    def stalled(self, who: str, during: str) -> RankError:
        return RankError(
            f"rank {self.rank} waited {self.timeout:g} s for {who} during {during}; it has "
            "stalled, or runs other code. If it is only slow, raise the group's timeout"
        )
