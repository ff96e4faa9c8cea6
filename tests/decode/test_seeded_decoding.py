"""A Speculator that samples: the same text for a seed, and every setting at every position."""

import math

import pytest
import torch
import torch.distributed as dist
from transformers import RepetitionPenaltyLogitsProcessor

import specfx
from specfx.decode.steps.runner import ModelRunner
from specfx.options import parse_options
from tests.support.cluster import on_ranks, same_everywhere
from tests.support.models import (
    FAMILIES,
    MIXTURES,
    VOCAB,
    noisy_copy,
    random_prompt,
    sweep_of,
    tiny,
)
from tests.support.statistics_of import UNLIKELY, p_value

pytestmark = pytest.mark.usefixtures("no_grad")

RULES = ("match", "rejection", "block")
PROMPTS = [random_prompt(length) * 2 for length in (4, 1, 9, 2, 6)]
SETTINGS = {
    "temperature": 0.9,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.02,
    "repetition_penalty": 1.3,
    "logit_bias": {3: 2.0, 5: -math.inf},
}


def next_logits(model, tokens, repetition_penalty=1.0, logit_bias=None):
    ids = torch.tensor([tokens])
    logits = model(ids).logits[:, -1]
    for token, bias in (logit_bias or {}).items():
        logits[0, token] += bias
    return RepetitionPenaltyLogitsProcessor(repetition_penalty)(ids, logits)


def one_by_one(model, prompt, count, seed, repetition_penalty=1.0, logit_bias=None, **filters):
    """The oracle: no cache, no drafts, transformers' penalty and the sorting sampler."""
    tokens = list(prompt)
    for _ in range(count):
        logits = next_logits(model, tokens, repetition_penalty, logit_bias)
        drawn = specfx.sample(
            logits, **filters, seed=seed, position=len(tokens), lowering="reference"
        )
        tokens.append(int(drawn))
    return tokens[len(prompt) :]


def test_every_setting_applies_at_every_position_with_any_drafter():
    target, seeds = tiny(dtype=torch.float64), range(3)
    expected = [one_by_one(target, PROMPTS[seed], 16, seed, **SETTINGS) for seed in seeds]
    for draft in (None, "ngram", target, noisy_copy(target)):
        speculator = specfx.Speculator(target, draft, 4, eager=True)
        out = speculator.generate(PROMPTS[:3], 16, seed=seeds, **SETTINGS)
        assert (out.tokens, out.seeds) == (expected, [0, 1, 2])
        if draft is target:  # so the drafter applies them too
            assert out.stats.num_accepted_tokens == out.stats.num_draft_tokens > 0


@pytest.mark.slow
def test_in_bfloat16_a_seed_gives_the_same_tokens_with_any_draft_length_and_batch():
    target = tiny(dtype=torch.bfloat16)
    speculator = specfx.Speculator(target, noisy_copy(target), 0, draft_eager=True)
    alone = [
        speculator.generate([p], 40, seed=s, **SETTINGS).tokens[0] for s, p in enumerate(PROMPTS)
    ]
    for speculator.num_draft_tokens in (0, 1, 3, 8, "auto"):
        out = speculator.generate(PROMPTS, 40, seed=range(5), **SETTINGS)
        assert out.tokens == alone
    speculator.num_draft_tokens = 4
    out = speculator.generate(PROMPTS[::-1], 40, seed=[4, 3, 2, 1, 0], **SETTINGS)
    assert out.tokens == alone[::-1]
    assert 0 < out.stats.num_accepted_tokens < out.stats.num_draft_tokens
    assert speculator.generate(PROMPTS[:1], 40, seed=7, **SETTINGS).tokens[0] != alone[0]


@pytest.mark.parametrize("family", sweep_of(FAMILIES | MIXTURES, "qwen2_moe"))
def test_a_tokens_logits_have_the_same_bits_alone_among_drafts_and_in_a_batch(family):
    runner = ModelRunner(tiny(family, torch.bfloat16, num_hidden_layers=1), parse_options({}))
    runner.warm_up()
    ids, others = torch.tensor(random_prompt(37)), torch.tensor(random_prompt(3))
    cache = runner.new_cache([37])
    alone = torch.cat([runner.run(cache, [0], [1], token, [0]).logits for token in ids.split(1)])
    for count in (2, 5, 37):
        cache, pieces = runner.new_cache([99, 37]), []
        for piece in ids.split(count):
            keep = list(range(3, 3 + len(piece)))
            step = runner.run(cache, [0, 1], [3, len(piece)], torch.cat([others, piece]), keep)
            pieces.append(step.logits)
        assert torch.equal(torch.cat(pieces), alone)


@pytest.mark.parametrize("rule", RULES)
def test_texts_follow_the_targets_distribution_under_every_setting(rule):
    target, prompt, seeds = tiny(num_hidden_layers=1), PROMPTS[0], 600
    draft = noisy_copy(target, 0.04)
    favourite = int(next_logits(draft, prompt).argmax())
    adjusting = {"repetition_penalty": 1.5, "logit_bias": {favourite: -math.inf}}
    filters = {"temperature": 0.8, "top_k": 3, "min_p": 0.3}

    def chances(model, tokens, count):
        if not count:
            return {(): 1.0}
        logits = specfx.filter_logits(next_logits(model, tokens, **adjusting), **filters)[0]
        return {
            (token, *rest): share * chance
            for token, share in enumerate((logits / 0.8).softmax(0).tolist())
            if share
            for rest, chance in chances(model, [*tokens, token], count - 1).items()
        }

    speculator = specfx.Speculator(
        target, draft, 2, acceptance=rule, eager=True, max_batch_size=200
    )
    out = speculator.generate([prompt] * seeds, 4, seed=range(seeds), **adjusting, **filters)
    assert 0 < out.stats.num_accepted_tokens < out.stats.num_draft_tokens

    def fit(model):
        expected, texts = chances(model, prompt, 3), [tuple(tokens[:3]) for tokens in out.tokens]
        outcomes = list({*expected, *texts})
        counts = torch.tensor([texts.count(outcome) for outcome in outcomes])
        return p_value(counts, torch.tensor([expected.get(outcome, 0) for outcome in outcomes]))

    assert fit(target) > UNLIKELY > fit(draft)


@pytest.mark.parametrize("rule", RULES[1:])
@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_greedy_and_sampled_prompts_share_a_batch_under_any_rule(rule, draft):
    target = tiny(dtype=torch.float64)
    draft = noisy_copy(target) if draft == "model" else draft
    speculator = specfx.Speculator(target, draft, 3, acceptance=rule, eager=True)
    out = speculator.generate(PROMPTS[:3], 20, [0, 1.0, 0], seed=[None, 5, None])
    for index in (0, 2):
        assert out.tokens[index] == one_by_one(target, PROMPTS[index], 20, 0, temperature=0)
    assert out.tokens[1] == speculator.generate(PROMPTS[1:2], 20, 1.0, seed=5).tokens[0]
    assert out.seeds == [None, 5, None]


def test_without_a_seed_each_prompt_draws_one_that_repeats_it():
    speculator = specfx.Speculator(tiny(), eager=True)
    out = speculator.generate([PROMPTS[0]] * 2, 12, 1.0)
    assert out.tokens[0] != out.tokens[1]
    assert speculator.generate([PROMPTS[0]] * 2, 12, 1.0, seed=out.seeds).tokens == out.tokens


@pytest.mark.parametrize("temperature", [0, 1.0])
@pytest.mark.parametrize("rule", RULES)
def test_nan_from_a_drafter_costs_speed_and_from_the_target_is_an_error(rule, temperature):
    target, broken = tiny(), tiny()
    speculator = specfx.Speculator(target, broken, 3, acceptance=rule, eager=True)
    broken.model.norm.weight.fill_(math.nan)
    (tokens,) = speculator.generate(PROMPTS[:1], 8, temperature, top_k=1).tokens
    assert tokens == one_by_one(target, PROMPTS[0], 8, 0, temperature=0)
    target.lm_head.weight[VOCAB - 1].fill_(math.nan)
    with pytest.raises(specfx.SpecfxError, match="logits after 8 tokens have a NaN"):
        speculator.generate(PROMPTS[:1], 8, temperature)


def test_an_unknown_rule_is_refused():
    with pytest.raises(specfx.ArgumentError, match="did you mean 'rejection'"):
        specfx.Speculator(tiny(), acceptance="reject")


@pytest.mark.parametrize("rule", ["match", "block"])
@on_ranks(2)
def test_ranks_sample_as_one_process_whatever_their_own_generators(rule):
    def pair():
        return tiny(dtype=torch.float64), noisy_copy(tiny(dtype=torch.float64))

    alone = specfx.Speculator(*pair(), 3, acceptance=rule, eager=True)
    sharded = specfx.Speculator(*pair(), 3, acceptance=rule, eager=True, mesh=dist.group.WORLD)
    torch.manual_seed(dist.get_rank())
    out = sharded.generate(PROMPTS[:2], 12, **SETTINGS)
    assert same_everywhere((out.tokens, out.seeds))
    assert out.tokens == alone.generate(PROMPTS[:2], 12, seed=out.seeds, **SETTINGS).tokens
    with pytest.raises(specfx.ArgumentError, match="the same seed"):
        sharded.generate(PROMPTS[:2], 12, 1.0, seed=dist.get_rank())
