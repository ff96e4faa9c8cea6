"""What a GPU makes of specfx, in stages that each leave a file. Weights are random."""

import argparse
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.gpu.stages import STAGES

STAGE_SECONDS = 570


def run(stage, folder, rehearse, seconds=STAGE_SECONDS):
    """In a process of its own, since a fault on a GPU spoils all that follows in that process."""
    command = [sys.executable, "-u", "-m", "benchmarks.gpu.stages", stage]
    command += ["--rehearse"] * rehearse
    with (folder / f"{stage}.md").open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        try:
            ending = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            ending = f"was stopped after {seconds} s"
        finally:
            with suppress(ProcessLookupError):  # its workers and compilers too
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        file.write(f"\nThis stage {ending}.\n")
    print(f"{stage} {ending}: {file.name}", flush=True)
    return ending == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=[*STAGES])
    parser.add_argument("--out", type=Path, default=Path("gpu-report"))
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes, with no GPU")
    given = parser.parse_args()
    if not (given.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU; --rehearse runs the stages in Triton's interpreter")
    given.out.mkdir(parents=True, exist_ok=True)
    passed = [run(stage, given.out, given.rehearse) for stage in given.stages]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
