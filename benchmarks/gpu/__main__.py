"""Triton's kernels, the sampler and whole steps on a GPU. Needs no network: weights are random."""

import argparse
import sys
from pathlib import Path

import torch
import triton

sys.path.append(str(Path(__file__).parents[1]))  # for the CPU sampler's inputs and peer

import draws
import operators
import steps

PARTS = {"kernels": operators.main, "sampler": draws.main, "steps": steps.main}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument("--models", nargs="+", choices=steps.MODELS, default=list(steps.MODELS))
parser.add_argument("--no-inductor", action="store_true", help="skip its minutes of compiling")
arguments = parser.parse_args()
if not torch.cuda.is_available():
    parser.error("there is no GPU")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
for part in arguments.parts:
    torch.manual_seed(0)
    print()
    with torch.no_grad():
        PARTS[part](arguments)
