"""`speculate` in a script, the fifth turn of a chat, and batches of unlike prompts."""

import argparse
import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from demo_pair import DRAFT, TARGET, chat_prompts
from llama_server import gguf, serving
from transformers import AutoModelForCausalLM, AutoTokenizer

import specfx
from specfx.cli.estimates import Estimate

SLOTS = 16


def loaded(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def on_each_case(systems, cases):
    """Each system's seconds on each case. The systems take turns."""
    rows = [[timed(system, case) for system in systems.values()] for case in cases]
    return dict(zip(systems, zip(*rows, strict=True), strict=True))


def over(seconds, ours, theirs):
    return Estimate.rate_of([*zip(seconds[theirs], seconds[ours], strict=True)]).shown(unit="x")


def drop_in(tokenizer, given):
    target, draft, count = loaded(TARGET), loaded(DRAFT), 64
    original, speculator = target.generate, specfx.Speculator(target, draft)
    specfx.speculate(target, draft)

    def through(generate, prompt, **settings):
        ids = torch.tensor([prompt])
        generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings)

    systems = {
        "speculate": partial(through, target.generate, eos_token_id=None),
        "Speculator": lambda prompt: speculator.generate([prompt], count, eos_token_id=None),
        "transformers": partial(through, original, eos_token_id=None),
        "transformers, assisted": partial(
            through, original, eos_token_id=None, assistant_model=draft
        ),
    }
    prompts = [prompt for _, prompt in chat_prompts(tokenizer)]
    on_each_case(dict([*systems.items()][:2]), prompts[1:2])
    seconds = on_each_case(systems, prompts[::2])
    print("| System | Tokens/s | speculate over it |")
    for name, own in seconds.items():
        print(
            f"| {name} | {count * len(own) / sum(own):.1f} | {over(seconds, 'speculate', name)} |"
        )


def fifth_turn(tokenizer, given):
    """A chat of 632 tokens goes on, 17 tokens at a time. Its first two turns are not counted."""
    text = [token for _, prompt in chat_prompts(tokenizer) for token in prompt] * 2
    fresh = specfx.Speculator(TARGET, DRAFT, reuse=False)
    chats = {
        "turn five, loaded by name": specfx.Speculator(TARGET, DRAFT),
        "turn five, given as a model": specfx.Speculator(loaded(TARGET), DRAFT),
    }
    systems = {"its 17 new tokens alone": lambda end: fresh.generate([text[end - 17 : end]], 1)}
    for name, own in chats.items():
        own.generate([text[:598]], 1)
        systems[name] = lambda end, own=own: own.generate([text[:end]], 1)
    seconds = {name: own[2:] for name, own in on_each_case(systems, range(615, 770, 17)).items()}
    seconds["turn five, all read again"] = [timed(fresh.generate, [text[:649]], 1) for _ in "abc"]
    print("\n| First token | ms | Over the new tokens alone |")
    alone = next(iter(seconds.values()))
    for name, own in seconds.items():
        ratio = Estimate.ratio_of(own, alone[: len(own)]).shown(unit="x")
        print(f"| {name} | {1000 * Estimate.median_of(own).value:.0f} | {ratio} |", flush=True)


def unlike_requests(tokenizer, count):
    """Prompts of 16 to 256 tokens and limits of 8 to 256, each spread evenly in its logarithm."""
    text, draws = [t for _, prompt in chat_prompts(tokenizer) for t in prompt], random.Random(0)
    sizes = [
        [round(least * 2 ** draws.uniform(0, n)) for least, n in ((16, 4), (8, 5))]
        for _ in range(count)
    ]
    starts = [draws.randrange(len(text) - length) for length, _ in sizes]
    return [(text[at : at + n], limit) for at, (n, limit) in zip(starts, sizes, strict=True)]


def flow(tokenizer, given):
    requests = unlike_requests(tokenizer, 64)
    plain, drafted = (specfx.Speculator(given.model, d, reuse=False) for d in (None, DRAFT))

    def ours(speculator, requests):
        speculator.generate(*map(list, zip(*requests, strict=True)), eos_token_id=None)

    def in_waves(requests):
        for first in range(0, len(requests), SLOTS):
            ours(plain, requests[first : first + SLOTS])

    file = gguf(given.llama, given.model, "bf16")
    with serving(given.llama, file, [], SLOTS, 512) as decode, ThreadPoolExecutor(SLOTS) as pool:

        def theirs(requests):
            [*pool.map(lambda request: decode(*request, ignore_eos=True), requests)]

        systems = {
            "specfx": partial(ours, plain),
            "specfx, with the drafter": partial(ours, drafted),
            f"specfx, {SLOTS} prompts at a time": in_waves,
            f"llama.cpp's server, {SLOTS} slots": theirs,
        }
        on_each_case(systems, [[(prompt[:8], 4) for prompt, _ in requests[:SLOTS]]])
        seconds = on_each_case(systems, [requests] * given.repeats)
    tokens = sum(limit for _, limit in requests)
    print(f"\n| {len(requests)} prompts, {tokens} new tokens | Tokens/s | specfx over it |")
    for name, own in seconds.items():
        print(f"| {name} | {tokens * len(own) / sum(own):.1f} | {over(seconds, 'specfx', name)} |")


def batch_sizes(tokenizer, given):
    """Two streams take turns, so that both meet the same noise."""
    prompts = [prompt for _, prompt in chat_prompts(tokenizer)]
    pair = [
        specfx.Speculator(given.model, d, max_batch_size=32, reuse=False) for d in (None, DRAFT)
    ]
    for each in pair:
        each.generate(prompts[:2], 8)
    gc.freeze()  # a full collection takes 0.4 s, which would fall on one side alone
    print("\n| Batch | Plain, tokens/s | With the drafter | Ratio |")
    for size in (1, 2, 4, 8, 16, 32):
        runs = []
        for turn in range(max(3, 12 // size)):
            batch = [
                prompts[(turn * size + at) % len(prompts)][at // len(prompts) :]
                for at in range(size)
            ]
            streams = [each.stream(batch, 48, eos_token_id=None) for each in pair]
            done, seconds = [0, 0], [0.0, 0.0]
            while min(done) < 48 * size:
                behind, started = done.index(min(done)), time.perf_counter()
                done[behind] += len(next(streams[behind]).tokens)
                seconds[behind] += time.perf_counter() - started
            runs.append(seconds)
            for stream in streams:
                stream.close()
        rates = (f"{48 * size * len(runs) / sum(own):.1f}" for own in zip(*runs, strict=True))
        print(
            f"| {size} | {' | '.join(rates)} | {Estimate.rate_of(runs).shown(unit='x')} |",
            flush=True,
        )


PARTS = {"drop-in": drop_in, "turn": fifth_turn, "flow": flow, "sizes": batch_sizes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="llama.cpp's source, with its build in build/")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default=TARGET, help="the target of the batches")
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    for name in given.only:
        PARTS[name](AutoTokenizer.from_pretrained(TARGET), given)


if __name__ == "__main__":
    main()
