"""A decoding step's time by the cache's filled length and by its capacity."""

import argparse

import torch
from transformers import AutoModelForCausalLM

from specfx.cli.bench.steps import our_step
from specfx.cli.bench.timing import median_milliseconds
from specfx.decode.steps.runner import ModelRunner
from specfx.options import parse_options

CASES = [(64, 128), (64, 1_000_000), (2048, 2100), (2048, 1_000_000)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = AutoModelForCausalLM.from_pretrained(parser.parse_args().model, dtype=torch.bfloat16)
    runner = ModelRunner(model, parse_options({}))
    runner.warm_up()

    steps = [our_step(runner, [*range(filled)], [1], capacity) for filled, capacity in CASES]
    print("| Filled | Capacity | Step, ms |\n|---|---|---|")
    for (filled, capacity), ms in zip(CASES, median_milliseconds(steps, repeats=200), strict=True):
        print(f"| {filled:,} | {capacity:,} | {ms:.1f} |")


if __name__ == "__main__":
    main()
