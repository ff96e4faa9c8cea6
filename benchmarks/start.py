"""From a new process to the first token of an answer, with empty and with filled caches."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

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


def commands(llama):
    def generate(target, *flags):
        asked = "--prompt", PROMPT, "--max-new-tokens", "8"
        return ["-m", "specfx", "generate", target, *asked, *flags]

    yield "specfx, bf16, with the drafter", generate(TARGET, "--draft", DRAFT)
    yield "specfx, bf16", generate(TARGET)
    for kind in ("q8_0", "q4_k_m") if llama else ():
        from llama_server import gguf  # which imports torch, and a peer is timed from here

        yield f"specfx, {kind.upper()}", generate(gguf(llama, TARGET, kind))
    yield from ((name, [__file__, "--peer", name]) for name in PEERS)


def start(arguments, caches):
    """The seconds until the process first writes to its standard output, and its peak in GB."""
    folders = dict.fromkeys(["SPECFX_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], caches)
    environment = os.environ | folders | {"HF_HUB_OFFLINE": "1"}
    command, started = [sys.executable, *arguments], time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return seconds, usage.ru_maxrss * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    parser.add_argument("--llama", type=Path, help="llama.cpp's source and build, for GGUF files")
    peer, llama = vars(parser.parse_args()).values()
    if peer:
        print(PEERS[peer](), flush=True)
        return
    from huggingface_hub import snapshot_download

    for name in (TARGET, DRAFT):  # so that no timed process downloads them
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    systems = dict(commands(llama))
    runs = {system: [] for system in systems}
    with tempfile.TemporaryDirectory() as root:
        caches = {system: tempfile.mkdtemp(dir=root) for system in systems}
        for _ in range(1 + WARM_RUNS):
            for system, arguments in systems.items():
                runs[system].append(start(arguments, caches[system]))
    print("| System | Cold, s | Warm, s | Fastest and slowest | Peak when cold and warm, GB |")
    for system, ((cold, cold_peak), *later) in runs.items():
        warm, peaks = zip(*later, strict=True)
        times = f"{cold:.1f} | {statistics.median(warm):.1f} | {min(warm):.1f} to {max(warm):.1f}"
        print(f"| {system} | {times} | {cold_peak:.2f} and {max(peaks):.2f} |")


if __name__ == "__main__":
    main()
