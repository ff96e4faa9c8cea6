"""The linear kernel against its roofline and against PyTorch.

The roofline is the larger of the time to read the weights and the time for the multiply-adds,
both measured here, with the kernels' own threads and instructions.
"""

import argparse
from statistics import median

import torch
import torch.nn.functional as F
from roofline import multiply_add

import specfx
from specfx.cli.bench.reading import read
from specfx.cli.bench.timing import in_turns
from specfx.cli.estimates import Estimate

WEIGHT_BYTES = 512 << 20  # over several matrices, so that none stays in the cache


def project(x, weights):
    return [F.linear(x, weight) for weight in weights]


def measure(compiled, weights, rows):
    x = torch.randn(rows, weights[0].shape[1]).to(weights[0].dtype)
    products = rows * sum(w.numel() for w in weights)
    runs = [
        read(weights),
        multiply_add(products, x.dtype),
        lambda: compiled(x, weights),
        lambda: project(x, weights),
    ]
    return [[ms / len(weights) for ms in own] for own in in_turns(runs, 9 if rows < 32 else 3)]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--shape", type=int, nargs=2, default=[8192, 2048], metavar=("OUT", "IN"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 3, 5, 8, 16, 64, 256])
    parser.add_argument("--transposed", action="store_true", help="store weights as GPT-2 does")
    arguments = parser.parse_args()

    weight = torch.randn(arguments.shape).to(getattr(torch, arguments.dtype))
    weight = weight.t().contiguous().t() if arguments.transposed else weight
    weights = [torch.nn.Parameter(weight.clone()) for _ in range(WEIGHT_BYTES // weight.nbytes)]
    compiled = specfx.compile(project)
    print("| Rows | Reading, ms | Multiply-adds, ms | specfx, ms | Of roofline | PyTorch, ms |")
    print("|---|---|---|---|---|---|")
    for rows in arguments.rows:
        reading, arithmetic, ours, theirs = measure(compiled, weights, rows)
        ratio = Estimate.ratio_of(ours, [*map(max, reading, arithmetic)]).shown(unit="x")
        times = " | ".join(f"{median(own):.2f}" for own in (reading, arithmetic, ours))
        print(f"| {rows} | {times} | {ratio} | {median(theirs):.2f} |")


if __name__ == "__main__":
    main()
