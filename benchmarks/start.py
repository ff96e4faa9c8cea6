"""From a new process to the first token of an answer, with empty and with filled caches."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from demo_pair import DRAFT, TARGET

PROMPT = "Why is the sky blue?"
WARM_RUNS = 3


def load(dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    chat = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained(TARGET, dtype=dtype), inputs


def with_transformers(dtype):
    model, inputs = load(dtype)
    return model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1].item()


def with_inductor():
    """The fewest graphs that will do: one for several tokens, and one for a single token."""
    import torch
    from transformers import StaticCache

    model, inputs = load("bfloat16")
    config, compiled, prompt = model.config, torch.compile(model), inputs["input_ids"]
    cache = StaticCache(config=config, max_cache_len=64)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, "cpu")
    torch._dynamo.maybe_mark_dynamic(prompt, 1)
    with torch.no_grad():
        for ids in (prompt, torch.tensor([[1]])):
            token = compiled(ids, past_key_values=cache).logits[0, -1].argmax().item()
    return token


PEERS = {
    "transformers, bf16": partial(with_transformers, "bfloat16"),
    "transformers, float32": partial(with_transformers, "float32"),
    "Inductor": with_inductor,
}
_GENERATE = ["-m", "specfx", "generate", TARGET, "--prompt", PROMPT, "--max-new-tokens", "8"]
COMMANDS = {
    "`specfx generate`, with the drafter": [*_GENERATE, "--draft", DRAFT],
    "`specfx generate`": _GENERATE,
    **{name: [__file__, "--peer", name] for name in PEERS},
}


def seconds_to_start(arguments, caches):
    """Until the process first writes to its standard output."""
    folders = dict.fromkeys(["SPECFX_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], caches)
    environment = os.environ | folders | {"HF_HUB_OFFLINE": "1"}
    command, started = [sys.executable, *arguments], time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    if peer := parser.parse_args().peer:
        print(PEERS[peer](), flush=True)
        return
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for name in (TARGET, DRAFT):  # so that no timed process downloads them
        AutoTokenizer.from_pretrained(name)
        AutoModelForCausalLM.from_pretrained(name)
    times = {system: [] for system in COMMANDS}
    with tempfile.TemporaryDirectory() as root:
        caches = {system: tempfile.mkdtemp(dir=root) for system in COMMANDS}
        for _ in range(1 + WARM_RUNS):
            for system, arguments in COMMANDS.items():
                times[system].append(seconds_to_start(arguments, caches[system]))
    print("| System | Cold, s | Warm, s | Fastest and slowest warm start |\n|---|---|---|---|")
    for system, (cold, *warm) in times.items():
        spread = f"{min(warm):.1f} to {max(warm):.1f}"
        print(f"| {system} | {cold:.1f} | {statistics.median(warm):.1f} | {spread} |")


if __name__ == "__main__":
    main()
