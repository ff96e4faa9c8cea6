"""Rounds as one recording, on a stand-in for a device's graphs."""

from unittest import mock

import pytest
import torch

import specfx
from specfx.decode.verdicts import Judge
from specfx.decode.whole_rounds import MAX_ROWS, WholeRounds
from tests.support.graphs import graphs_on_the_cpu
from tests.support.heads import Eagle3
from tests.support.models import noisy_copy, random_prompt, tiny

PROMPTS = [random_prompt(9), random_prompt(3)]
SAMPLED = {"temperature": [0.8, 1.2], "top_k": [20, 0], "top_p": 0.9, "seed": [1, 2**63 + 5]}


@pytest.fixture
def graphs():
    with graphs_on_the_cpu() as graphs:
        yield graphs


def replays_in_each_round(graphs, speculator, *arguments, **settings):
    """And the result. Each round ends with its one transfer to the host."""
    counts, read = [graphs.replays], Judge.read

    def counting(*given):
        counts.append(graphs.replays)
        return read(*given)

    with mock.patch.object(Judge, "read", counting):
        result = speculator.generate(*arguments, **settings)
    return torch.tensor(counts).diff().tolist(), result


def pair_of(kind, folder):
    target = tiny("qwen3_next" if kind == "hybrid" else "llama")
    if kind == "head":
        return target, Eagle3("speculators").reduce_vocabulary(range(0, 97, 2)).save(folder)
    return target, "ngram" if kind == "ngram" else noisy_copy(target)


@pytest.mark.parametrize(
    "kind", ["model", "head", "ngram", pytest.param("hybrid", marks=pytest.mark.slow)]
)
def test_a_round_is_one_replay_and_drafts_as_the_steps_do(graphs, kind, tmp_path, new_reports):
    models = pair_of(kind, tmp_path)
    ours = specfx.Speculator(*models, 3, lowering="reference", reuse=False)
    eager = specfx.Speculator(*models, 3, eager=True)
    for settings in ({}, SAMPLED):
        replays, result = replays_in_each_round(graphs, ours, PROMPTS, 60, **settings)
        expected = eager.generate(PROMPTS, 60, **settings)
        assert result.tokens == expected.tokens
        assert result.stats.num_accepted_by_position == expected.stats.num_accepted_by_position
        assert replays.count(1) > len(replays) / 3, replays
    replayed = {each.role for each in new_reports() if each.replays.get("replayed", 0) > 20}
    assert replayed == {"target"} | ({"draft"} if kind != "ngram" else set())


def test_a_weight_that_has_moved_is_read_where_it_lies(graphs):
    target = tiny()
    ours = specfx.Speculator(target, draft := noisy_copy(target), 2, lowering="reference")
    for model in (target, draft, target):
        result, expected = (
            each.generate(PROMPTS[:1], 30)
            for each in (ours, specfx.Speculator(target, draft, 2, eager=True))
        )
        assert result.tokens == expected.tokens
        assert result.stats.num_accepted_by_position == expected.stats.num_accepted_by_position
        model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.3},
        {"logit_bias": {3: 2.0}},
        {"logprobs": 1},
        {"logits_processors": [lambda _, logits: -logits]},
        {"prompts": [PROMPTS[1]] * (MAX_ROWS + 1)},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_round_that_needs_the_host_replays_step_by_step(graphs, settings):
    target, settings = tiny(), {"prompts": PROMPTS, "max_new_tokens": 9} | settings
    ours = specfx.Speculator(target, "ngram", 2, lowering="reference")
    with mock.patch.object(WholeRounds, "run", side_effect=AssertionError):
        result = ours.generate(**settings)
    assert result.tokens == specfx.Speculator(target, eager=True).generate(**settings).tokens
