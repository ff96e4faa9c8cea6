"""specfx and llama.cpp side by side: whole answers, and prefill."""

import argparse
import itertools
import operator
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import torch
from demo_pair import DRAFT, PROMPT_SETS, TARGET, chat_prompts
from llama_server import gguf, serving
from transformers import AutoModelForCausalLM, AutoTokenizer

import specfx
from specfx.cli.bench.timing import in_turns
from specfx.cli.estimates import Estimate

# The drafter's weights, the most draft tokens, the confidence below which a draft ends, and whether
# a copy of earlier text goes ahead of the drafter, as it does in specfx.
LLAMA_DRAFTS = [("bf16", 5, 0, False), ("q8_0", 3, 0, False), ("q8_0", 7, 0, False)]
LLAMA_DRAFTS += [("q8_0", 12, 0.5, False), ("q8_0", 12, 0.5, True)]
PLAIN = ("llama.cpp, plain", "specfx, plain")


def llama_systems(servers, source, target, drafts):
    def serve(*flags):
        return servers.enter_context(serving(source, target, flags))

    yield PLAIN[0], serve()
    for kind, most, confidence, looks_up in drafts:
        flags = ["--spec-type", "ngram-simple," * looks_up + "draft-simple"]
        flags += ["--spec-ngram-simple-size-n", 4, "--spec-ngram-simple-size-m", 8]
        flags += ["-md", gguf(source, DRAFT, kind)]
        flags += ["--spec-draft-n-max", most, "--spec-draft-p-min", confidence]
        length = f"up to {most}, p-min {confidence}" if confidence else f"{most} tokens"
        yield f"llama.cpp, {kind} drafter, {length}" + ", n-grams" * looks_up, serve(*flags)


def answer(speculator, prompt, count):
    return speculator.generate([prompt], count).tokens[0]


def time_answers(systems, prompts, count):
    """Each system's answers, and their seconds. The systems take turns."""
    answers, seconds = defaultdict(list), defaultdict(list)
    for kind, prompt in prompts:
        for name, decode in systems.items():
            started = time.perf_counter()
            answers[name].append(decode(prompt, count))
            seconds[name].append(time.perf_counter() - started)
        print(f"{kind}, s:", *(f"{each[-1]:.1f}" for each in seconds.values()), file=sys.stderr)
    return answers, seconds


def compare_answers(systems, prompts, count):
    """Each system's tokens per second. A ratio's spread runs from the worst prompt to the best."""
    for decode in systems.values():  # on other text, so that each has met most sizes of step
        decode(prompts[0][1][:-5], count // 2)
    answers, seconds = time_answers(systems, prompts, count)

    def rate(name, places):
        tokens = sum(len(answers[name][at]) for at in places)
        return tokens / sum(seconds[name][at] for at in places)

    every = range(len(prompts))
    kinds = {kind: [at for at in every if prompts[at][0] == kind] for kind, _ in prompts}
    rates = {name: rate(name, every) for name in systems}
    best = max((name for name in systems if name.startswith("llama.cpp")), key=rates.get)
    print("\n| Tokens/s | All |", " | ".join(kinds), "| Over llama.cpp's best | Unchanged |")
    for name in systems:
        ratios = [rate(name, [at]) / rate(best, [at]) for at in every]
        ratio = Estimate(rates[name] / rates[best], min(ratios), max(ratios)).shown(unit="x")
        same = sum(map(operator.eq, answers[name], answers[PLAIN[name.startswith("specfx")]]))
        cells = (f"{rate(name, places):.1f} |" for places in (every, *kinds.values()))
        print(f"| {name} |", *cells, f"{ratio} | {same} |", flush=True)
    return rates


def compare_prefill(systems, text):
    print("\n| Prefill, tokens/s |", " | ".join(PLAIN), "| Ratio |")
    for length, repeats in ((256, 7), (2048, 3)):
        prompt = list(itertools.islice(itertools.cycle(text), length))
        times = in_turns([partial(systems[name], prompt, 1) for name in PLAIN], repeats)
        ratio = Estimate.ratio_of(*times).shown(unit="x")
        rates = (f"{1000 * length / median(own):.0f} |" for own in times)
        print(f"| {length} |", *rates, f"{ratio} |", flush=True)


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
    parser.add_argument("--prompts", choices=PROMPT_SETS, default="prompts")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--only-answers", action="store_true", help="leave out the prefill")
    parser.add_argument("--plot", type=Path, help="a picture of the answers' speeds")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    prompts = [*chat_prompts(tokenizer, arguments.prompts)]
    target, draft = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) for name in (TARGET, DRAFT)
    )
    ours = {
        PLAIN[1]: specfx.Speculator(target, reuse=False),
        "specfx, bf16 drafter": specfx.Speculator(target, draft, reuse=False),
        "specfx, int8 drafter": specfx.Speculator(target, draft, draft_weights="int8", reuse=False),
    }
    with ExitStack() as servers:
        path = gguf(arguments.llama, TARGET, "bf16")
        systems = dict(llama_systems(servers, arguments.llama, path, LLAMA_DRAFTS))
        systems |= {name: partial(answer, speculator) for name, speculator in ours.items()}
        rates = compare_answers(systems, prompts, arguments.tokens)
        if not arguments.only_answers:
            compare_prefill(systems, [token for _, prompt in prompts for token in prompt])
    if arguments.plot:
        plot(rates, arguments.plot)


if __name__ == "__main__":
    main()
