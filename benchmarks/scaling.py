"""Time and memory at ten times the layers, the context and the batch, each in a new process."""

import multiprocessing
import os
import resource
import time

import torch
from demo_pair import DRAFT
from transformers import AutoConfig, AutoModelForCausalLM

import specfx
from specfx.lowering.cpu.build import libraries_for, load_library

BASE = {"layers": 6, "context": 400, "batch": 2}
NEW_TOKENS = 33


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def measure(layers, context, batch):
    config = AutoConfig.from_pretrained(DRAFT, num_hidden_layers=layers)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    speculator = specfx.Speculator(model, max_batch_size=batch, reuse=False)
    for library in libraries_for([torch.bfloat16], packed=False):
        load_library(library)
    before, started = peak_megabytes(), time.perf_counter()
    speculator.warm_up()
    compiling = time.perf_counter() - started
    prompts = torch.randint(config.vocab_size, (batch, context)).tolist()
    runs = [speculator.generate(prompts, NEW_TOKENS, eos_token_id=None).stats for _ in range(3)]
    prefill = min(1000 * stats.prefill_seconds for stats in runs)
    step = min(1000 * stats.decode_seconds / stats.num_rounds for stats in runs)
    return compiling, prefill, step, peak_megabytes() - before


def main():
    os.environ["TORCH_COMPILE_FORCE_DISABLE_CACHES"] = "1"  # or a case finds another's graphs
    print("| Case | Compiling, s | Prefill, ms | Step, ms | Peak memory beyond the model, MB |")
    cases = [BASE, *(BASE | {name: 10 * size} for name, size in BASE.items())]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in cases:
            figures = pool.apply(measure, kwds=case)
            print(f"| {case} |", *(f"{figure:.1f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
