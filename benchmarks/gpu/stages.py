"""The stages of the report. As a program, it runs one and prints its table."""

import argparse
import os
import subprocess
import sys
from functools import partial
from importlib import import_module

import torch

from benchmarks.gpu.rigs import Gpu, Rehearsal


def tests(rig):
    """A rehearsal only finds them, since `make test` runs them in the interpreter."""
    chosen = ["tests/backend/test_replay.py", "tests/lowering", "-k", "triton or replay"]
    chosen += ["--ignore=tests/lowering/triton/test_targets.py"]  # which compiles for other GPUs
    how = ["--collect-only", "-qq"] if rig.is_rehearsal else ["-v", "-n", "4", "--dist=worksteal"]
    pytest = [sys.executable, "-m", "pytest", "--tb=short", "-m", "not sweep"]
    return subprocess.call([*pytest, *chosen, *how]) == 0


def _in(module, function, *arguments):
    """These import Triton, which must first be told whether to interpret."""
    return getattr(import_module(f"benchmarks.gpu.{module}"), function)(*arguments)


STAGES = {
    "tests": tests,
    "kernels": partial(_in, "operators", "main"),
    "quantised": partial(_in, "quantised", "main"),
    "sampler": partial(_in, "draws", "main"),
    "dense-step": partial(_in, "models", "step", "Llama-3-8B"),
    "dense-round": partial(_in, "models", "draft_round", "Llama-3-8B", "Llama-3.2-1B"),
    "moe-step": partial(_in, "models", "step", "Qwen3-30B-A3B/4"),
    "moe-round": partial(_in, "models", "draft_round", "Qwen3-30B-A3B/4", "Qwen3-0.6B/4"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    if given.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    rig = Rehearsal() if given.rehearse else Gpu()
    print(f"{rig}, torch {torch.__version__}, Triton {import_module('triton').__version__}\n")
    torch.manual_seed(0)
    with torch.no_grad():
        sys.exit(not STAGES[given.stage](rig))


if __name__ == "__main__":
    main()
