"""specfx and llama.cpp on the same GGUF files: answers, steps, prefill, and distance from bf16."""

import argparse
import itertools
import re
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from against_llama import PLAIN, answer, compare_answers, llama_systems
from demo_pair import DRAFT, PROMPT_SETS, TARGET, chat_prompts, chats
from llama_server import gguf

import specfx
from specfx.cli.bench.reading import read, weights_used
from specfx.cli.bench.steps import our_step
from specfx.cli.bench.timing import in_turns
from specfx.cli.estimates import Estimate
from specfx.decode.speculator import current_pair

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
KINDS = ("q8_0", "q4_k_m")
LLAMA_DRAFTS = [("q8_0", 3, 0, False), ("q8_0", 7, 0, False), ("q8_0", 12, 0.5, True)]
CHUNKS, CHUNK = 4, 256


def compare_speeds(source, model, kind, draft, prompt_set, only_answers):
    print(f"\n## {model}, {kind.upper()}\n")
    path = gguf(source, model, kind)
    plain, drafted = (
        specfx.Speculator(path, reuse=False),
        specfx.Speculator(path, draft, reuse=False),
    )
    prompts = [*chat_prompts(plain.tokenizer, prompt_set)][::2]
    with ExitStack() as servers:
        drafts = LLAMA_DRAFTS if draft != "ngram" else ()
        systems = dict(llama_systems(servers, source, path, drafts))
        systems |= {PLAIN[1]: partial(answer, plain), "specfx, drafts": partial(answer, drafted)}
        compare_answers(systems, prompts, 64)
        if only_answers:
            return
        compare_phases([systems[name] for name in PLAIN], [ids for _, ids in prompts])
    compare_steps(plain, prompts[0][1])


def compare_phases(systems, prompts):
    """The systems take turns. Decoding is an answer's time, less that of its first token."""

    def timed(decode, prompt, count):
        started = time.perf_counter()
        return len(decode(prompt, count)), time.perf_counter() - started

    def decoding(decode):
        (count, seconds), (_, first) = (timed(decode, prompts[0], n) for n in (48, 1))
        return (count - 1) / (seconds - first)

    def prefill(length, decode):
        text = itertools.cycle(itertools.chain(*prompts))
        return length / timed(decode, [*itertools.islice(text, length)], 1)[1]

    print("\n| Tokens/s |", " | ".join(PLAIN), "| Ratio |")
    for name, rate, repeats in [
        ("Decoding", decoding, 3),
        ("Prefill of 256", partial(prefill, 256), 3),
        ("Prefill of 2,048", partial(prefill, 2048), 2),
    ]:
        theirs, ours = zip(*([*map(rate, systems)] for _ in range(repeats)), strict=True)
        ratio = Estimate.ratio_of(ours, theirs).shown(unit="x")
        print(f"| {name} | {np.median(theirs):.1f} | {np.median(ours):.1f} | {ratio} |", flush=True)


@torch.no_grad()
def compare_steps(speculator, prompt):
    runner, tokens = current_pair(speculator).target, answer(speculator, prompt, 5)
    print("\n| Tokens | Step, ms | Reading, ms | Ratio |")
    for own in (tokens[:1], tokens):
        used = weights_used(runner.model, prompt, own)
        times = in_turns([our_step(runner, prompt, own), read(used)], 31)
        ratio = Estimate.ratio_of(*times).shown(unit="x")
        print(f"| {len(own)} |", *(f"{x:.1f} |" for x in np.median(times, 1)), ratio, "|")


def compare_divergence(source, dtype):
    """llama.cpp stores its own log-probabilities in bf16, and both systems are held to those."""

    def perplexity(kind, *flags):
        command = [source / "build/bin/llama-perplexity", "-m", gguf(source, TARGET, kind), *flags]
        command += ["-c", CHUNK, "-t", torch.get_num_threads(), "--kl-divergence-base", base]
        return subprocess.run(
            [*map(str, command)], check=True, capture_output=True, text=True
        ).stdout

    print("\n| KL divergence | llama.cpp | specfx | Ratio |")
    with tempfile.TemporaryDirectory() as folder:
        base, text = Path(folder, "base"), Path(folder, "text")
        turns = (turn["content"] for _, chat in chats("tasks") for turn in chat)
        text.write_text("\n\n".join(sorted(turns, key=len, reverse=True)), "utf-8")
        perplexity("bf16", "-f", text, "--chunks", CHUNKS)
        for kind in KINDS:
            theirs = float(re.search(r"Mean +KLD: +(\S+)", perplexity(kind, "--kl-divergence"))[1])
            ours = divergence(
                specfx.Speculator(gguf(source, TARGET, kind), dtype=dtype, reuse=False), base
            )
            print(
                f"| {kind.upper()} | {theirs:.5f} | {ours:.5f} | {ours / theirs:.2f} |", flush=True
            )


def divergence(speculator, base):
    """Over the second half of each chunk. A stored row is a scale, a minimum and 16-bit steps."""
    length, vocabulary, chunks = np.fromfile(base, np.int32, 3, offset=8).tolist()
    ids = torch.from_numpy(np.fromfile(base, np.int32, chunks * length, offset=20)).long()
    keep = [*range(length // 2, length - 1)]
    rows = np.fromfile(base, np.uint16, offset=20 + 4 * len(ids)).reshape(chunks, len(keep), -1)
    scale, least = np.split(rows[..., :4].copy().view(np.float32), 2, -1)
    expected = torch.from_numpy(rows[..., 4 : 4 + vocabulary] * scale + least)
    speculator.warm_up()
    runner = current_pair(speculator).target
    steps = (
        runner.run(runner.new_cache([length]), [0], [length], own, keep)
        for own in ids.split(length)
    )
    actual = torch.stack([step.logits.float().log_softmax(-1) for step in steps])
    return float((expected.exp() * (expected - actual)).where(expected > -16, 0).sum(-1).mean())


def main():
    parts = ("divergence", *KINDS, "mixture")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="llama.cpp's source, with its build in build/")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--dtype", help="of specfx's activations, for the divergence")
    parser.add_argument("--prompts", choices=PROMPT_SETS, default="prompts")
    parser.add_argument("--only-answers", action="store_true", help="leave out steps and prefill")
    source, only, dtype, *settings = vars(parser.parse_args()).values()
    if "divergence" in only:
        compare_divergence(source, dtype)
    for kind in (kind for kind in KINDS if kind in only):
        compare_speeds(source, TARGET, kind, gguf(source, DRAFT, "q8_0"), *settings)
    if "mixture" in only:
        compare_speeds(source, MIXTURE, "q4_k_m", "ngram", *settings)


if __name__ == "__main__":
    main()
