"""transformers' own `generate`, with its forward compiled by specfx and by Inductor."""

import argparse
import time

import torch
import transformers
from demo_pair import DRAFT

import specfx
from specfx.cli.estimates import Estimate

PROMPT = "Write a long story about a lighthouse keeper."


def variants(name: str, is_static: bool) -> dict[str, tuple[torch.nn.Module, dict]]:
    settings = {"cache_implementation": "static", "max_cache_len": 2048} if is_static else {}
    found = {}
    for label, backend in {"eager": None, "Inductor": "inductor", "specfx": "specfx"}.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        if backend:
            model.forward = torch.compile(model.forward, backend=backend, isolate_recompiles=True)
        found[label] = model, settings
    if is_static:
        config = transformers.CompileConfig(backend="specfx", mode=None)
        config._compile_all_devices = True  # transformers leaves out CPUs otherwise
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        found["specfx, by CompileConfig"] = model, settings | {"compile_config": config}
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        found["speculate, with no drafter"] = specfx.speculate(model, None, reuse=False), settings
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DRAFT)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--without-inductor", action="store_true")
    given = parser.parse_args()
    inputs = transformers.AutoTokenizer.from_pretrained(given.model)(PROMPT, return_tensors="pt")
    length = {"min_new_tokens": given.tokens, "max_new_tokens": given.tokens}
    print("| Cache | Forward | Tokens/s | Over eager |")
    for cache in ("static, 2,048 slots", "dynamic"):
        runs = variants(given.model, cache != "dynamic")
        if given.without_inductor:
            del runs["Inductor"]
        seconds: dict[str, list[float]] = {label: [] for label in runs}
        for turn in range(7):  # the first two compile
            for label, (model, settings) in runs.items():
                started = time.perf_counter()
                model.generate(**inputs, **length, **settings)
                seconds[label] += [time.perf_counter() - started] * (turn > 1)
        for label, own in seconds.items():
            ratio = Estimate.ratio_of(seconds["eager"], own)
            speed = given.tokens / Estimate.median_of(own).value
            print(f"| {cache} | {label} | {speed:.1f} | {ratio.shown(unit='x')} |", flush=True)


if __name__ == "__main__":
    main()
