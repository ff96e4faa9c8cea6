"""A decoding step's time by the cache's filled length and by its capacity."""

import argparse
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from specfx.cli.bench.steps import our_step
from specfx.cli.bench.timing import in_turns
from specfx.cli.estimates import Estimate
from specfx.decode.steps.runner import ModelRunner
from specfx.options import parse_options

SNUG = {64: 128, 2048: 2100}  # the capacity for each filled length
ROOMY = 1_000_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = AutoModelForCausalLM.from_pretrained(parser.parse_args().model, dtype=torch.bfloat16)
    runner = ModelRunner(model, parse_options({}))
    runner.warm_up()

    print(f"| Filled | Step in a cache that just fits, ms | With room for {ROOMY:,}, over that |")
    for filled, snug in SNUG.items():
        steps = [our_step(runner, [*range(filled)], [1], capacity) for capacity in (snug, ROOMY)]
        tight, roomy = in_turns(steps, 200)
        ratio = Estimate.ratio_of(roomy, tight).shown(unit="x")
        print(f"| {filled:,} | {median(tight):.1f} | {ratio} |")


if __name__ == "__main__":
    main()
