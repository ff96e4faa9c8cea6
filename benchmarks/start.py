"""From a new process to its first token, ready for prompts of any length and steps of 1 and 5."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from demo_pair import TARGET

PROMPT = list(range(100, 116))


def with_specfx(name):
    import specfx

    specfx.Speculator(name, dtype="bfloat16").generate([PROMPT], 1)  # one graph serves every size


def with_inductor(name):
    """The fewest graphs that will do: one for several tokens, and one for a single token."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

    AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    config, compiled = model.config, torch.compile(model)
    cache = StaticCache(config=config, max_cache_len=64)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, "cpu")
    prompt = torch.tensor([PROMPT])
    torch._dynamo.maybe_mark_dynamic(prompt, 1)
    with torch.no_grad():
        for ids in (prompt, torch.tensor([[1]])):
            compiled(ids, past_key_values=cache).logits[0, -1].argmax().item()


SYSTEMS = {"specfx": with_specfx, "Inductor": with_inductor}


def seconds_to_start(system, model, caches):
    folders = {"SPECFX_CACHE_DIR": caches, "TORCHINDUCTOR_CACHE_DIR": caches, "TMPDIR": caches}
    command = [sys.executable, __file__, "--model", model, "--only", system]
    started = time.time()
    ready = subprocess.run(command, env=os.environ | folders, stdout=subprocess.PIPE, check=True)
    return float(ready.stdout.split()[-1]) - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--only", choices=SYSTEMS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        SYSTEMS[arguments.only](arguments.model)
        print(time.time())
        return
    print("| System | Cold, s | Warm, s |\n|---|---|---|")
    for system in SYSTEMS:
        with tempfile.TemporaryDirectory() as caches:
            cold, warm = (seconds_to_start(system, arguments.model, caches) for _ in range(2))
        print(f"| {system} | {cold:.1f} | {warm:.1f} |", flush=True)


if __name__ == "__main__":
    main()
