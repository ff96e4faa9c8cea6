"""specfx and llama.cpp side by side: whole answers, and prefill."""

import argparse
import itertools
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from demo_pair import DRAFT, TARGET, chat_prompts
from llama_server import gguf, serving
from transformers import AutoModelForCausalLM, AutoTokenizer

import specfx
from specfx.cli.bench.timing import median_milliseconds

# The drafter's weights, the most draft tokens, and the confidence below which a draft ends.
LLAMA_DRAFTS = [("bf16", 3, 0), ("bf16", 5, 0), ("bf16", 8, 0), ("bf16", 12, 0.5)]
LLAMA_DRAFTS += [("q8_0", 7, 0), ("q8_0", 12, 0.5)]
PLAIN = ("llama.cpp, plain", "specfx, plain")


def llama_systems(servers, source):
    def serve(*flags):
        return servers.enter_context(serving(source, gguf(source, TARGET, "bf16"), flags))

    yield PLAIN[0], serve()
    for kind, most, confidence in LLAMA_DRAFTS:
        flags = ["--spec-type", "draft-simple", "-md", gguf(source, DRAFT, kind)]
        flags += ["--spec-draft-n-max", most, "--spec-draft-p-min", confidence]
        length = f"up to {most}, p-min {confidence}" if confidence else f"{most} tokens"
        yield f"llama.cpp, {kind} drafter, {length}", serve(*flags)


def answer(speculator, prompt, count):
    return speculator.generate([prompt], count).tokens[0]


def time_answers(systems, prompts, count):
    """Tokens per second by system and kind of prompt, and each system's answers."""
    seconds, answers = defaultdict(list), defaultdict(list)
    for kind, prompt in prompts:
        for name, decode in systems.items():
            started = time.perf_counter()
            answers[name].append(decode(prompt, count))
            seconds[name].append(time.perf_counter() - started)
        print(f"{kind}, s:", *(f"{each[-1]:.1f}" for each in seconds.values()), file=sys.stderr)

    def rate(name, kind):
        own = [at for at, (each, _) in enumerate(prompts) if kind in (each, "all")]
        return sum(len(answers[name][at]) for at in own) / sum(seconds[name][at] for at in own)

    kinds = ["all", *dict(prompts)]
    return {name: {kind: rate(name, kind) for kind in kinds} for name in systems}, answers


def compare_answers(systems, prompts, count):
    for decode in systems.values():  # on other text, so that each has met most sizes of step
        decode(prompts[0][1][:-5], count // 2)
    rates, answers = time_answers(systems, prompts, count)
    print("| System, tokens/s |", " | ".join(rates[PLAIN[0]]), "| Answers as its plain ones |")
    for name, row in rates.items():
        plain = answers[PLAIN[name.startswith("specfx")]]
        same = sum(a == b for a, b in zip(answers[name], plain, strict=True))
        print(f"| {name} |", *(f"{rate:.1f} |" for rate in row.values()), f"{same} |")
    return {name: row["all"] for name, row in rates.items()}


def compare_prefill(systems, text):
    print("\n| Prefill, tokens/s |", " | ".join(PLAIN), "|")
    for length, repeats in ((256, 7), (2048, 3)):
        prompt = list(itertools.islice(itertools.cycle(text), length))
        times = median_milliseconds([partial(systems[name], prompt, 1) for name in PLAIN], repeats)
        print(f"| {length} |", *(f"{1000 * length / ms:.0f} |" for ms in times))


def plot(rates, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, names = figure.subplots(), sorted(rates, key=rates.get)
    colours = ["tab:blue" if name.startswith("specfx") else "tab:gray" for name in names]
    axes.bar_label(axes.barh(names, list(map(rates.get, names)), color=colours), fmt=" %.1f")
    axes.set_xlabel("Tokens/s, prefill included")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="llama.cpp's source, with its build in build/")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--plot", type=Path, help="a picture of the answers' speeds")
    arguments = parser.parse_args()

    prompts = list(chat_prompts(AutoTokenizer.from_pretrained(TARGET)))
    target, draft = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) for name in (TARGET, DRAFT)
    )
    ours = {
        PLAIN[1]: specfx.Speculator(target, reuse=False),
        "specfx, bf16 drafter": specfx.Speculator(target, draft, reuse=False),
        "specfx, int8 drafter": specfx.Speculator(target, draft, draft_weights="int8", reuse=False),
    }
    with ExitStack() as servers:
        systems = dict(llama_systems(servers, arguments.llama))
        systems |= {name: partial(answer, speculator) for name, speculator in ours.items()}
        rates = compare_answers(systems, prompts, arguments.tokens)
        compare_prefill(systems, [token for _, prompt in prompts for token in prompt])
    if arguments.plot:
        plot(rates, arguments.plot)


if __name__ == "__main__":
    main()
