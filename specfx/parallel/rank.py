"""The program that `launch` starts for each rank."""

import ctypes
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

from specfx.ir.errors import SpecfxError, summarise

_PR_SET_PDEATHSIG = 1


def _end_with_the_launcher() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets it too, and ends all ranks
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ["SPECFX_LAUNCHER"]):
        sys.exit(1)


def _run(folder: Path, timeout: float, device: str) -> int:
    rank = os.environ["RANK"]
    try:
        sys.path[:], task = pickle.loads((folder / "task").read_bytes())
        from specfx.parallel.joining import join  # imports torch, so only once tied to the launcher

        join(device, timeout, (folder / "store").as_uri())
        (folder / f"result{rank}").write_bytes(pickle.dumps(pickle.loads(task)()))
    except Exception as error:
        if not isinstance(error, SpecfxError | BrokenPipeError):
            traceback.print_exc()
            error = SpecfxError(f"rank {rank} failed ({summarise(error)})")
        (folder / f"error{rank}").write_bytes(pickle.dumps(error))
        return 1
    return 0


if __name__ == "__main__":
    _end_with_the_launcher()
    status = _run(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)  # tearing a broken group down can wait for ranks that are gone
