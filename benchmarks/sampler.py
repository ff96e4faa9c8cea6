"""`specfx.sample` against a sorting sampler, and against one pass over the logits."""

import argparse
import itertools

import torch

import specfx
from specfx.cli.bench.timing import milliseconds

TOP_K, TOP_P = 50, 0.9


def peaked(rows, vocabulary):
    """Probabilities that fall as 1 / rank^1.5, so that about 60 tokens hold 90%."""
    falling = -1.5 * torch.arange(1, vocabulary + 1).log()
    return torch.stack([falling[torch.randperm(vocabulary)] for _ in range(rows)])


def flat(rows, vocabulary):
    """So even that 90% takes nearly 90% of the tokens."""
    return 0.1 * torch.randn(rows, vocabulary)


def by_sorting(logits, top_k, top_p):
    """The method of vLLM's PyTorch path: one sort for both filters, then an exponential race."""
    ranked, ids = logits.sort()
    if top_k:
        ranked.masked_fill_(ranked < ranked[:, -top_k, None], -torch.inf)
    is_cut = ranked.softmax(-1).cumsum_(-1) <= 1 - top_p
    is_cut[:, -1] = False
    ranked.masked_fill_(is_cut, -torch.inf)
    chances = torch.empty_like(ranked).scatter_(1, ids, ranked).softmax(-1)
    return chances.div_(torch.empty_like(chances).exponential_()).argmax(-1)


def measure(logits, top_k):
    """The fast ones take turns apart from the sort, which would empty the caches for them."""
    ours, one_pass = milliseconds(
        [lambda: specfx.sample(logits, 1.0, top_k, TOP_P), lambda: logits.amax(-1)], repeats=21
    )
    repeats = 7 if logits.numel() < 5e6 else 2
    (sorting,) = milliseconds([lambda: by_sorting(logits, top_k, TOP_P)], repeats)
    ratios = sorting.over(ours).shown(0, "x"), ours.over(one_pass).shown(1, "x")
    return " | ".join([f"{ours.value:.2f}", *ratios])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabularies", type=int, nargs="+", default=[49152, 151936])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    ratios = "Over sorting | Of one pass"
    print(f"| Vocabulary | Rows | Logits | Top-k and top-p, ms | {ratios} | Top-p, ms | {ratios} |")
    print("|---" * 9 + "|")
    for size, rows, shape in itertools.product(
        arguments.vocabularies, arguments.rows, (peaked, flat)
    ):
        logits = shape(rows, size)
        results = " | ".join(measure(logits, top_k) for top_k in (TOP_K, 0))
        print(f"| {size:,} | {rows} | {shape.__name__} | {results} |", flush=True)


if __name__ == "__main__":
    main()
