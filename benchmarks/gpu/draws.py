"""`specfx.sample` against a sorting sampler, and against FlashInfer's where that is installed."""

import itertools
from functools import partial
from importlib.util import find_spec

import torch
from sampler import TOP_K, TOP_P, by_sorting, flat, peaked
from timing import microseconds

import specfx
from specfx.cli.bench.timing import median_milliseconds

VOCABULARY = 151_936


def by_flashinfer(logits, top_k, top_p):
    from flashinfer import sampling

    if top_k:
        return sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p)
    return sampling.top_p_sampling_from_probs(logits.softmax(-1), top_p)


def by_specfx(logits, top_k, top_p):
    return specfx.sample(logits, 1.0, top_k, top_p, seed=1)


def launched(sampler, logits):
    return median_milliseconds([lambda: sampler(logits).tolist()], repeats=15)[0] * 1000


def main(_):
    peers = {"sorting": by_sorting}
    if find_spec("flashinfer"):
        peers["FlashInfer"] = by_flashinfer
    columns = ["µs", *(f"Over {name}" for name in peers)]
    titles = ["Rows", "Logits", "Filters", *(f"Replayed: {c}" for c in columns)]
    titles += [f"Launched: {c}" for c in columns]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for rows, shape, top_k in itertools.product((1, 8, 256), (peaked, flat), (TOP_K, 0)):
        with torch.device("cuda"):
            logits = shape(rows, VOCABULARY)
        samplers = [partial(f, top_k=top_k, top_p=TOP_P) for f in (by_specfx, *peers.values())]
        cells = [str(rows), shape.__name__, "top-k, top-p" if top_k else "top-p"]
        for measure in (lambda f, x: microseconds(f, [(x,)]), launched):
            ours, *theirs = (measure(sampler, logits) for sampler in samplers)
            cells += [f"{ours:.0f}", *(f"{each / ours:.1f}x" for each in theirs)]
        print(f"| {' | '.join(cells)} |", flush=True)
