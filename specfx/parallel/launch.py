"""Run a function on the ranks of a new group on this host. No rank outlives the call."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from specfx.errors import RankError
from specfx.parallel.cores import shares_of

# Run by its path, since `-m` would import from the working directory.
_RANK_PROGRAM = str(Path(__file__).with_name("worker.py"))
_POLL = 0.05
_GRACE = 1.0  # for the rank that caused a failure to say so, after another has noticed it


def launch(
    function: Callable[[], Any], size: int, timeout: float, device: str = "cpu"
) -> list[Any]:
    """Each rank's result. `function` is pickled, and runs once the default group exists.

    The ranks meet through a file and talk over loopback, so nothing listens on the network.
    """
    with tempfile.TemporaryDirectory(prefix="specfx-") as name, ExitStack() as cleanup:
        folder, ranks = Path(name), []
        (folder / "task").write_bytes(pickle.dumps((sys.path, pickle.dumps(function))))
        for rank, cpus in enumerate(pins := _pins(size, device)):
            command = [sys.executable, _RANK_PROGRAM, name, str(timeout), device, *map(str, cpus)]
            environment = _environment(rank, size, min(map(len, pins)))
            ranks.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment))
            cleanup.callback(_end, ranks[-1])
        _watch(ranks, folder, timeout)
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(size)]


def _pins(size: int, device: str) -> list[list[int]]:
    """The CPUs of each rank. None are named where pinning would put two threads on one."""
    is_ours = sys.platform == "linux" and device == "cpu"
    shares = shares_of(os.sched_getaffinity(0), size) if is_ours else None
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if shares is None or (threads.isdecimal() and int(threads) > min(map(len, shares))):
        return [[]] * size
    return shares


def _environment(rank: int, size: int, threads: int) -> dict[str, str]:
    """All ranks get the same number of `threads`, on which the last bits of ATen may depend."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "OMP_NUM_THREADS": str(threads or max(1, cores // size)),
        **os.environ,
        **{f"{library}_SOCKET_IFNAME": loopback for library in ("GLOO", "NCCL", "HCCL")},
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "SPECFX_LAUNCHER": str(os.getpid()),
    }


def _end(rank: "subprocess.Popen[bytes]") -> None:
    rank.kill()
    rank.wait()


def _watch(ranks: list["subprocess.Popen[bytes]"], folder: Path, timeout: float) -> None:
    """Return once all ranks have a result. They stay until then, so none loses a last message."""
    deadline = float("inf")
    while True:
        codes = {index: rank.poll() for index, rank in enumerate(ranks)}
        ended = {index: code for index, code in codes.items() if code is not None}
        busy = [i for i in codes if i not in ended and not (folder / f"result{i}").exists()]
        if not busy or time.monotonic() > deadline:
            break
        if len(busy) < len(ranks):
            deadline = min(deadline, time.monotonic() + (_GRACE if ended else timeout))
        time.sleep(_POLL)
    if errors := [_failure(rank, code, folder) for rank, code in ended.items()]:
        # A rank that only noticed another's end has the less useful story.
        raise min(errors, key=lambda error: error[0])[1]
    if busy:
        raise RankError(f"rank {busy[0]} had not finished {timeout:g} s after another had")


def _failure(rank: int, code: int, folder: Path) -> tuple[bool, BaseException]:
    if (path := folder / f"error{rank}").exists():
        error = pickle.loads(path.read_bytes())
        return isinstance(error, RankError), error
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return False, RankError(f"rank {rank} {how}{hint}; the other ranks were stopped")
