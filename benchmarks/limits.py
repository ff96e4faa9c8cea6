"""How near the demo pair comes to this machine's limits, and what Python costs it.

A step's limit is the longer of two times, both measured in turns with it: reading its weights and
its cache once, and doing its multiply-adds in registers.
"""

import argparse
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from statistics import median
from time import perf_counter
from typing import Any
from unittest import mock

import torch
from demo_pair import DRAFT, TARGET, chat_prompts
from roofline import multiply_add

import specfx
from specfx.cli.bench.reading import read
from specfx.cli.bench.steps import repeatable_step
from specfx.cli.bench.timing import in_turns
from specfx.cli.estimates import Estimate
from specfx.decode.speculator import current_pair
from specfx.decode.steps.cache import BatchCache
from specfx.decode.steps.runner import ModelRunner
from specfx.lowering.cpu.program import Program

SHORT, LONG = 64, 8000
# The model, the format of its weights, and for each step its new tokens and those before them.
STEPS = {
    "target": [(TARGET, "stored", [(1, SHORT), (5, SHORT), (9, SHORT), (1, LONG), (5, LONG)])],
    "drafter": [
        (DRAFT, "stored", [(1, SHORT), (1, LONG)]),
        (DRAFT, "q8_0", [(1, SHORT)]),
        (DRAFT, "q4_0", [(1, SHORT)]),
    ],
}


def filled_cache(runner: ModelRunner, length: int, room: int) -> BatchCache:
    """With random keys and values, which take as long to attend to as a prompt's."""
    cache = runner.new_cache([length + room], drafts=room)
    cache.append([0], [length])
    for tensor in chain.from_iterable(cache.memory):
        tensor.copy_(torch.randn(tensor.shape[1:]))
    return cache


@torch.inference_mode()
def against_its_limit(runner: ModelRunner, count: int, length: int, is_packed: bool) -> str:
    cache = filled_cache(runner, length, count)
    step = repeatable_step(runner, cache, [*range(count)])
    weights, held = [*runner.model.parameters()], [*chain.from_iterable(cache.memory)]

    config = runner.model.config
    group = config.num_attention_heads // config.num_key_value_heads
    products = count * (sum(map(torch.numel, weights)) + group * sum(map(torch.numel, held)))
    arithmetic = multiply_add(0 if is_packed else products, runner.model.dtype)
    times = in_turns([step, read([*weights, *held]), arithmetic], 15 if count > 1 else 31)
    ratios = [ours / max(limits) for ours, *limits in zip(*times, strict=True)]
    ours, reading, adding = (f"{median(own):.1f}" for own in times)
    cells = ours, reading, "" if is_packed else adding, Estimate.median_of(ratios).shown(unit="x")
    return " | ".join(cells)


def compare_steps(role: str) -> None:
    print("\n| Model | Weights | Tokens | After | Step, ms | Reading, ms | Adding, ms | Ratio |")
    for name, weights, steps in STEPS[role]:
        speculator = specfx.Speculator(name, weights=weights)
        speculator.warm_up()
        for count, length in steps:
            row = against_its_limit(
                current_pair(speculator).target, count, length, weights != "stored"
            )
            print(f"| {role} | {weights} | {count} | {length:,} | {row} |", flush=True)


@contextmanager
def timing_native_calls() -> Iterator[list[float]]:
    seconds, run = list[float](), Program._run

    def timed(*arguments: Any) -> int:
        started = perf_counter()
        status = run(*arguments)
        seconds.append(perf_counter() - started)
        return status

    with mock.patch.object(Program, "_run", timed):
        yield seconds


def pythons_share(speculator: specfx.Speculator) -> Estimate:
    """Of whole rounds, those that read the prompt included."""
    runs = []
    for _, prompt in [*chat_prompts(speculator.tokenizer)][::2]:
        with timing_native_calls() as native:
            stats = speculator.generate([prompt], 64).stats
        seconds = stats.prefill_seconds + stats.decode_seconds
        runs.append((100 * (seconds - sum(native)), seconds))
    return Estimate.rate_of(runs)


def compare_python() -> None:
    print("\n| Drafter's weights | Python's share | For the same prompts again |")
    for weights in ("stored", "int8"):
        speculator = specfx.Speculator(TARGET, DRAFT, draft_weights=weights, reuse=False)
        speculator.generate(["Count to thirty in words."], 96, chat=True)
        gc.collect()
        gc.freeze()
        shares = [pythons_share(speculator) for _ in range(2)]  # the first pass plans new sizes
        print(f"| {weights} |", *(f"{share.shown(1, '%')} |" for share in shares), flush=True)


def main() -> None:
    parts = (*STEPS, "python")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for part in parser.parse_args().only:
        compare_python() if part == "python" else compare_steps(part)


if __name__ == "__main__":
    main()
