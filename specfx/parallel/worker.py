"""The program that `launch` starts for each rank."""

import ctypes
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def _end_with_the_launcher() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets it too, and ends all ranks
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ["SPECFX_LAUNCHER"]):
        sys.exit(1)


def _run(folder: Path, timeout: float, device: str) -> None:
    # specfx is looked for where the launcher found it.
    sys.path[:], task = pickle.loads((folder / "task").read_bytes())
    from specfx.errors import SpecfxError, summarise
    from specfx.parallel.joining import join

    rank = os.environ["RANK"]
    try:
        join(device, timeout, f"file://{folder / 'store'}")
        (folder / f"unfinished{rank}").write_bytes(pickle.dumps(pickle.loads(task)()))
        sys.stdout.flush()
    except Exception as error:
        if not isinstance(error, SpecfxError | BrokenPipeError):
            traceback.print_exc()
            error = SpecfxError(f"rank {rank} failed ({summarise(error)})")
        (folder / f"error{rank}").write_bytes(pickle.dumps(error))
    else:
        (folder / f"unfinished{rank}").rename(folder / f"result{rank}")
        time.sleep(2 * timeout)  # the launcher ends it sooner


if __name__ == "__main__":
    _end_with_the_launcher()
    if cpus := sys.argv[4:]:  # before torch starts any thread
        os.sched_setaffinity(0, map(int, cpus))
    _run(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
    os._exit(1)  # tearing a broken group down can wait for ranks that are gone
