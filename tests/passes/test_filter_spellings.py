"""Top-k and top-p in a user's graph reach the kernel, and keep their own ways with ties."""

from functools import partial

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import specfx
from tests.support import warpers

pytestmark = pytest.mark.usefixtures("no_grad")


def warped(*steps):
    def run(logits, *_):
        for step in steps:
            logits = step(None, logits)
        return logits

    return run


def compile_and_compare(function, dtype=torch.float32, dynamic=False, is_stable=False):
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="specfx", fullgraph=True, dynamic=dynamic)
    for rows in (4, 6) if dynamic else (4,):
        logits = 2 * torch.randn(rows, 300)
        logits[1], logits[2, 9:] = logits[1].round(), -torch.inf  # ties, and fewer tokens than k
        settings = torch.randint(1, 301, (rows,), dtype=torch.int32), 0.2 + 0.75 * torch.rand(rows)
        ours, theirs = (logits.to(dtype, copy=True) for _ in range(2))
        results = compiled(ours, *settings), function(theirs, *settings)
        for pair in (results, (ours, theirs)):
            # Which of some tied tokens an unstable sort puts first is not defined.
            assert torch.equal(*(t if is_stable else t[1].sort().values for t in pair))
            assert torch.equal(*(t[torch.arange(rows) != 1] for t in pair))
    return specfx.reports()[-1]


SPELLINGS = {
    "transformers' top-k": warped(TopKLogitsWarper(20)),
    "transformers' top-p": warped(TopPLogitsWarper(0.8)),
    "vLLM's": warpers.per_row,
    "vLLM's, in place": partial(warpers.per_row, restore="in place"),
    "vLLM's top-k": lambda x, k, p: warpers.per_row(x, k, None, "empty"),
    "vLLM's top-p": lambda x, k, p: warpers.per_row(x, None, p),
    "shifted": lambda x, k, p: warpers.shifted(x, 0.8),
    "subtracted": lambda x, k, p: warpers.subtracted(x, p[:, None]),
    "where": lambda x, k, p: warpers.below_the_kth(x, 7),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_becomes_the_kernel(spelling, dynamic):
    report = compile_and_compare(SPELLINGS[spelling], dynamic=dynamic)
    assert (report.kernels, report.declined) == ({"filter_logits": 1}, ())
    assert not {"sort", "topk", "cumsum"} & report.aten_ops.keys()


def test_after_a_stable_sort_the_same_tied_tokens_are_kept():
    def both(x, k, p):
        descending = warpers.subtracted(x, p[:, None], stable=True)
        return torch.cat([warpers.per_row(x, k, p, stable=True), descending], 1)

    assert compile_and_compare(both, dynamic=True, is_stable=True).kernels == {"filter_logits": 2}


def test_assigning_through_masks():
    report = compile_and_compare(lambda x, k, p: warpers.in_place(x, 20, 0.8))
    assert report.kernels == {"filter_logits": 2}


def test_warpers_in_a_row():
    report = compile_and_compare(warped(TopKLogitsWarper(20), TopPLogitsWarper(0.8)), torch.float64)
    assert report.kernels == {"filter_logits": 2}


def test_a_share_that_is_met_exactly_is_cut_as_each_spelling_does():
    for name, count in (("vLLM's top-p", 4), ("subtracted", 5)):
        compiled = torch.compile(SPELLINGS[name], backend="specfx")
        inputs = torch.zeros(2, 8), None, torch.full((2,), 0.5)
        for function in (compiled, SPELLINGS[name]):
            assert function(*inputs)[0].isfinite().sum() == count


NEAR_MISSES = {
    "sums in 16 bits": (warped(TopPLogitsWarper(0.8)), torch.bfloat16),
    "sorted probabilities": (lambda x, *_: x.softmax(-1).sort().values.cumsum(-1), torch.float32),
    "keeps two": (warped(TopPLogitsWarper(0.01, min_tokens_to_keep=2)), torch.float32),
    "another filler": (warped(TopPLogitsWarper(0.8, filter_value=-1e4)), torch.float32),
    "across rows": (lambda x, k, p: warpers.shifted(x, 0.8, dim=0), torch.float32),
    "a share for each token": (lambda x, k, p: warpers.subtracted(x, x.sigmoid()), torch.float32),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_another_meaning_is_left_alone_and_reported(case):
    report = compile_and_compare(*NEAR_MISSES[case])
    assert not report.kernels
    assert [(item.what, bool(item.source)) for item in report.declined] == [("filter_logits", True)]
