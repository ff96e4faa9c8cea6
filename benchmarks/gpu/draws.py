"""`specfx.sample` against a sorting sampler, and against FlashInfer's where that is installed."""

import itertools
from functools import partial
from importlib.util import find_spec

import torch

import specfx
from benchmarks.gpu.table import print_table
from benchmarks.sampler import TOP_K, TOP_P, by_sorting, flat, peaked
from specfx.cli.bench.timing import in_turns
from specfx.cli.estimates import Estimate


def by_flashinfer(logits, top_k, top_p):
    from flashinfer import sampling

    if top_k:
        return sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p)
    return sampling.top_p_sampling_from_probs(logits.softmax(-1), top_p)


def by_specfx(logits, top_k, top_p):
    return specfx.sample(logits, 1.0, top_k, top_p, seed=1, lowering="triton")


def main(rig):
    peers = {"sorting": by_sorting}
    if find_spec("flashinfer") and not rig.is_rehearsal:
        peers["FlashInfer"] = by_flashinfer

    def replayed(sampler, logits):
        return rig.microseconds(sampler, [(logits,)])

    def launched(sampler, logits):
        (times,) = in_turns([lambda: sampler(logits).tolist()], rig.repeats)
        return Estimate.median_of([1000 * each for each in times])

    def over(ours, timed, sampler, logits):
        return timed(sampler, logits).over(ours).shown(1, "x")

    def measure(rows, shape, top_k):
        with torch.device(rig.device):
            logits, cells = shape(rows, rig.size(151_936, 64)), []
        samplers = [partial(f, top_k=top_k, top_p=TOP_P) for f in (by_specfx, *peers.values())]
        for timed in (replayed, launched):
            ours = timed(samplers[0], logits)
            cells.append(f"{ours.value:.0f}")
            cells += [partial(over, ours, timed, peer, logits) for peer in samplers[1:]]
        return cells

    columns = ["µs", *(f"over {name}" for name in peers)]
    titles = ["Logits", *(f"{way}: {c}" for way in ("Replayed", "Launched") for c in columns)]
    cases = itertools.product(
        rig.size((1, 8, 256), (1,)), rig.size((peaked, flat), (flat,)), (TOP_K, 0)
    )
    rows = {
        f"{n} x {shape.__name__}, {'top-k and ' * bool(k)}top-p": partial(measure, n, shape, k)
        for n, shape, k in cases
    }
    return print_table(titles, rows)
