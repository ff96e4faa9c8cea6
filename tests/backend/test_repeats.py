"""A layer that is traced once gives the passes the graph that a whole trace would."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import specfx
from specfx.backend.dynamo import aot
from specfx.backend.repeats import folding
from specfx.ir import ops
from specfx.ir.graph import is_number, source_line
from tests.support.aten_work import declined_unexpectedly
from tests.support.models import FAMILIES, MIXTURES, plain_decoding, random_prompt, sweep_of, tiny

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def folds(monkeypatch):
    """The number of folded stretches in each graph that had any, but for single writes."""
    counts, expand = [], folding._expand

    def counted(graph, folded):
        counts.append(sum(len(fold.stretch.nodes) > 1 for fold in folded))
        expand(graph, folded)

    monkeypatch.setattr(folding, "_expand", counted)
    return counts


def traced(function, through_aten, *inputs, **options):
    """The result, and each ATen op with its result's kind, its line and its module."""
    found = Counter()

    def keep(module):
        for node in module.graph.nodes:
            if node.op == "call_function" and not is_number(node):
                modules = tuple(path for path, _ in node.meta.get("nn_module_stack", {}).values())
                found[node.target, repr(node.meta["val"]), source_line(node), modules] += 1
        return module.forward

    torch.compiler.reset()
    compiled = torch.compile(
        function, backend=lambda *graph: through_aten(*graph, keep), fullgraph=True, **options
    )
    return compiled(*inputs), found


def with_views_unplaced(found):
    """A router divides in place, and torch then makes the views anew on the line that uses them."""
    return Counter(op[:2] if getattr(op[0], "is_view", False) else op for op in found.elements())


@pytest.mark.parametrize("family", sweep_of(FAMILIES | MIXTURES, "llama"))
def test_the_ops_their_lines_and_their_modules_are_a_whole_traces(family, folds):
    model, ids = tiny(family, num_hidden_layers=7), torch.tensor([random_prompt(5)])

    def logits(ids):
        return model(ids, use_cache=False).logits

    (ours, folded), (theirs, whole) = (
        traced(logits, way.through_aten, ids) for way in (folding, aot)
    )
    assert folds[0] >= 6
    if family in MIXTURES:
        folded, whole = map(with_views_unplaced, (folded, whole))
    assert folded == whole
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("family", sweep_of(FAMILIES | MIXTURES, "gemma2"))
def test_a_deep_model_decodes_as_transformers_does(family, folds, new_reports):
    model, prompts = tiny(family, num_hidden_layers=7), [random_prompt(2), random_prompt(9)]
    result = specfx.Speculator(model, "ngram", 3).generate(prompts, 8)
    assert result.tokens == [plain_decoding(model, prompt, 8) for prompt in prompts]
    assert folds[0] >= 6
    for report in new_reports():
        assert report.kernels[f"{'latent' if family == 'deepseek_v3' else 'cached'}_attention"] == 7
        assert not declined_unexpectedly(report, family)


def chain(x, weight):
    for _ in range(4):
        x = torch.tanh(x @ weight)
    return x


def in_autocast(x, weight, _):
    with torch.autocast("cpu", torch.bfloat16):
        x = chain(x, weight)
    return x.float()


def writes_to_an_input(x, weight, total):
    total.add_(x)
    return chain(x, weight)


def writes_to_a_view_of_its_result(x, weight, _):
    x = chain(x, weight)
    first = x[0]
    kept = nn.functional.softmax(x, -1)
    first.mul_(2)
    return nn.functional.softmax(x, -1) + kept


def transposes_in_place(x, weight, _):
    x = nn.functional.softmax(x.t().contiguous(), -1)
    return chain(x.transpose_(0, 1), weight)


def draws(x, weight, _):
    return chain(x + torch.rand_like(x), weight)


@pytest.mark.parametrize(
    ("layer", "is_folded"),
    [
        (lambda x, weight, _: chain(x, weight), True),
        (draws, True),
        (in_autocast, False),
        (writes_to_an_input, False),
        (transposes_in_place, False),
        (writes_to_a_view_of_its_result, False),
    ],
)
def test_only_functions_of_their_inputs_are_folded(layer, is_folded, folds):
    def model(x, weights, total):
        for weight in weights:
            x = nn.functional.softmax(layer(x, weight, total), -1)
        return x

    x, weights, results = torch.randn(3, 8), [torch.randn(8, 8) for _ in range(4)], []
    for run in (model, lambda *inputs: traced(model, folding.through_aten, *inputs)[0]):
        torch.manual_seed(1)
        total = torch.zeros(3, 8)
        results.append((run(x, weights, total), total))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert folds == [4] * is_folded


def test_a_stretch_is_folded_up_to_a_view_of_an_input_that_it_would_give(folds):
    def model(x, weights):
        rows = []
        for weight in weights:
            x = chain(x, weight)
            rows.append(weight.t()[0])
            x = nn.functional.softmax(x, -1)
        for row in rows:
            row.mul_(2)
        return x

    results = []
    for run in (model, lambda *inputs: traced(model, folding.through_aten, *inputs)[0]):
        torch.manual_seed(1)
        x, weights = torch.randn(3, 8), [torch.randn(8, 8) for _ in range(4)]
        results.append((run(x, weights), weights))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert folds == [4]


def test_layers_that_differ_in_a_constant_are_told_apart(folds):
    def model(x, weight):
        for scale in (1, 1, 2, 1, 1.0, 2, 2):
            x = nn.functional.softmax(chain(x * scale, weight), -1)
        return x

    inputs = torch.randn(3, 8), torch.randn(8, 8)
    assert torch.equal(traced(model, folding.through_aten, *inputs)[0], model(*inputs))
    assert folds == [6]


def attend(x, keys, values):
    places = torch.zeros(1, dtype=torch.int64), torch.ones(1, dtype=torch.int64)
    return ops.cached_attention(x, x + 1, x + 2, keys, values, *places, 0.5, 0, 0.0)


def separate():
    return [torch.randn(2, 5, 4) for _ in range(3)]


def with_a_view():
    keys, values, _ = separate()
    return [keys, values, keys[:, 1:]]


@pytest.mark.parametrize(
    ("step", "make", "is_kept"),
    [
        (lambda x, k, v, other: attend(x, k, v) + other.sum(), separate, True),
        (lambda x, k, v, other: (attend(x, k, v) * 2, other.sum())[1], separate, True),
        (lambda x, k, v, other: attend(x, k, v) + k.sum(), separate, False),
        (lambda x, k, v, other: attend(x, k, v) + other.sum(), with_a_view, False),
    ],
)
def test_a_write_is_functionalized_only_if_something_else_can_see_its_cache(step, make, is_kept):
    results = []
    for run in (lambda *inputs: (step(*inputs), None), partial(traced, step, folding.through_aten)):
        torch.manual_seed(1)
        inputs = torch.randn(1, 2, 4), *make()
        result, found = run(*inputs)
        results.append((result, inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert (ops.cached_attention in [op for op, *_ in found]) == is_kept
