"""Every acceptance rule gives the target's distribution. Each check fails on a planted bias."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from specfx.decode.acceptance import RULES, Match
from specfx.decode.choices import Choices, Slot, Stream
from specfx.decode.drafters.base import Proposal
from specfx.decode.sequence import Sampling, SeqState
from tests.support.statistics_of import UNLIKELY, p_value


def chain(vocabulary, seed):
    """A model in which the next token's probabilities follow from the last. Some are 0."""
    weights = torch.rand(vocabulary, vocabulary, generator=torch.Generator().manual_seed(seed))
    weights = weights.double() ** 2
    weights[seed % vocabulary, -1] = 0
    return weights / weights.sum(1, keepdim=True)


def always(*probabilities):
    return torch.tensor([probabilities] * len(probabilities), dtype=torch.float64)


def continuations(model, last, length):
    for tokens in itertools.product(range(len(model)), repeat=length):
        if chance := math.prod(float(model[a, b]) for a, b in itertools.pairwise((last, *tokens))):
            yield tokens, chance


def one_round(rule, target, draft, length, cut=lambda drafts: drafts):
    """The exact chance of each thing that a round can gain."""
    gains = Counter()
    for drafts, chance in continuations(draft, 0, length):
        drafts = cut(drafts)
        before = [0, *drafts]
        drafted = F.pad(draft[before[:-1]], (0, 0, 0, 1))
        chances, residuals = rule.weigh(target[before], drafted, torch.tensor(drafts))
        for passes in map(torch.tensor, itertools.product([False, True], repeat=len(drafts))):
            if share := float(chances.where(passes, 1 - chances).prod()):
                kept = int(rule.count(passes))
                for token, weight in enumerate(residuals[kept] / residuals[kept].sum()):
                    gains[(*drafts[:kept], token)] += chance * share * float(weight)
    return gains


def distance_from_the_target(rule, target, draft, length, **cut):
    """Plain decoding fills up what a round gains to k + 1 tokens."""
    texts = Counter({tokens: -chance for tokens, chance in continuations(target, 0, length + 1)})
    for gained, chance in one_round(rule, target, draft, length, **cut).items():
        for rest, share in continuations(target, gained[-1], length + 1 - len(gained)):
            texts[gained + rest] += chance * share
    return sum(map(abs, texts.values()))


def mean_accepted(*arguments):
    return sum((len(gained) - 1) * chance for gained, chance in one_round(*arguments).items())


def resampling_from_the_target(rule):
    return replace(rule, weigh=lambda target, *rest: (rule.weigh(target, *rest)[0], target))


PAIRS = [
    (chain(3, 0), chain(3, 1)),
    (chain(3, 2), chain(3, 2)),
    (always(0.3, 0.7), always(1, 0)),  # a drafter that is certain
    (always(0.1, 0.6, 0.3), always(0.6, 0.39, 0.01)),
]


@pytest.mark.parametrize("length", [1, 2, 3])
@pytest.mark.parametrize("name", ["rejection", "block"])
def test_a_rule_is_lossless_by_enumeration(name, length):
    for pair in PAIRS:
        assert distance_from_the_target(RULES[name], *pair, length) < 1e-12
    assert (
        distance_from_the_target(resampling_from_the_target(RULES[name]), *PAIRS[0], length) > 0.01
    )


@pytest.mark.parametrize("name", ["rejection", "block"])
def test_a_draft_may_end_at_a_doubtful_token_but_not_take_it_back(name):
    def through_a_one(drafts):
        return drafts[: (*drafts, 1).index(1) + 1]

    def before_a_later_one(drafts):
        return drafts[: (*drafts, 1).index(1, 1)]

    for pair in PAIRS:
        assert distance_from_the_target(RULES[name], *pair, 3, cut=through_a_one) < 1e-12
    assert distance_from_the_target(RULES[name], *PAIRS[3], 3, cut=before_a_later_one) > 0.01


def test_block_verification_needs_its_own_chances():
    planted = replace(RULES["rejection"], count=RULES["block"].count)
    assert distance_from_the_target(planted, *PAIRS[0], 2) > 0.01


def test_block_verification_accepts_more():
    pair = always(1 / 3, 2 / 3), always(2 / 3, 1 / 3)
    assert mean_accepted(RULES["rejection"], *pair, 2) == pytest.approx(10 / 9)
    assert mean_accepted(RULES["block"], *pair, 2) == pytest.approx(11 / 9)
    assert mean_accepted(RULES["block"], *PAIRS[0], 3) > mean_accepted(
        RULES["rejection"], *PAIRS[0], 3
    )


def decode(rule, target, draft, seeds, new_tokens, length, is_certain=False):
    """Rounds of the real rule with its real noise, on models that are tables."""
    sequences = [SeqState([0], 99, sampling=Sampling(1.0, seed=seed)) for seed in range(seeds)]

    def choices(model, slots):
        last = [int(s.drafts[-1]) if len(s.drafts) else s.sequence.tokens[-1] for s in slots]
        return Choices(model[last].log(), slots)

    while active := [sequence for sequence in sequences if len(sequence.tokens) <= new_tokens]:
        drafts, probabilities = torch.zeros(len(active), length, dtype=torch.int64), []
        for place in range(length):
            slots = [Slot(s, row[:place]) for s, row in zip(active, drafts, strict=True)]
            drafts[:, place], chances = rule.draft(choices(draft, slots))
            probabilities.append(chances)
        known = None if is_certain or chances is None else torch.stack(probabilities, 1)
        slots = [
            Slot(s, row[:n])
            for s, row in zip(active, drafts, strict=True)
            for n in range(length + 1)
        ]
        verdicts = rule.verify(
            choices(target, slots), Proposal([length] * len(active), drafts, known)
        )
        for sequence, row, (kept, token) in zip(
            active, drafts.tolist(), verdicts.tolist(), strict=True
        ):
            sequence.extend([*row[:kept], token])
    return Counter(tuple(sequence.tokens[1 : 1 + new_tokens]) for sequence in sequences)


def fit(rule, target, draft, seeds=2000, new_tokens=3, length=2, **settings):
    counts = decode(rule, target, draft, seeds, new_tokens, length, **settings)
    expected = dict(continuations(target, 0, new_tokens))
    assert counts.keys() <= expected.keys()
    return p_value(
        torch.tensor([counts[text] for text in expected]), torch.tensor([*expected.values()])
    )


@pytest.mark.parametrize("name", RULES)
def test_seeded_texts_follow_the_target(name):
    assert fit(RULES[name], *PAIRS[0]) > UNLIKELY
    assert fit(RULES[name], *PAIRS[2], new_tokens=1, length=1, is_certain=True) > UNLIKELY


@pytest.mark.sweep
@pytest.mark.parametrize("name", RULES)
def test_with_many_more_seeds(name):
    assert fit(RULES[name], *PAIRS[3], seeds=20_000, new_tokens=2) > UNLIKELY


def test_a_greedy_draft_that_is_taken_for_a_sampled_one_would_show():
    class Greedy(type(RULES["rejection"])):
        def draft(self, choices):
            probabilities = choices.probabilities()
            return probabilities.argmax(-1), probabilities

    planted = Greedy(RULES["rejection"].weigh, RULES["rejection"].count)
    assert fit(planted, always(0.3, 0.7), always(0.6, 0.4), new_tokens=1, length=1) < UNLIKELY


def test_noise_that_draft_and_residual_share_would_show(monkeypatch):
    monkeypatch.setattr(Stream.RESIDUAL, "_value_", Stream.DRAFT.value)
    assert fit(RULES["rejection"], *PAIRS[3], seeds=4000, new_tokens=1, length=1) < UNLIKELY


def test_noise_that_a_later_round_uses_again_would_show(monkeypatch):
    monkeypatch.setattr(Slot, "noise_position", lambda s, _: len(s.sequence.tokens) + len(s.drafts))
    pair = always(1 / 3, 2 / 3), always(2 / 3, 1 / 3)
    assert fit(RULES["block"], *pair, seeds=3000, new_tokens=2) < UNLIKELY


def test_prompts_with_one_seed_share_only_the_noise_that_cannot_steer_a_drafts_length():
    sequences = [SeqState([first], 9, sampling=Sampling(1.0, seed=5)) for first in (1, 1, 2)]
    choices = Choices(torch.zeros(3, 9999), [Slot(each, torch.zeros(0)) for each in sequences])
    for stream in Stream:
        first, again, other = choices.tokens(stream).tolist()
        assert first == again
        assert (first == other) == (stream is Stream.SHARED)


def test_a_match_that_keeps_a_wrong_draft_would_show():
    class Lenient(Match):
        def verify(self, choices, proposal):
            verdicts = super().verify(choices, proposal)
            verdicts[::5, 0] = 1
            return verdicts

    assert fit(Lenient(), *PAIRS[3], new_tokens=1, length=1) < UNLIKELY


@pytest.mark.parametrize("name", ["rejection", "block"])
def test_a_drafter_that_overflows_does_not_bias_the_text(name):
    target, draft = always(0.25, 0.25, 0.25, 0.25), always(0, math.inf, 0, 0)
    assert fit(RULES[name], target, draft, seeds=400, new_tokens=1, length=1) > UNLIKELY


@pytest.mark.parametrize("name", ["rejection", "block"])
def test_a_nan_after_a_draft_counts_as_often_as_the_target_takes_that_draft(name):
    target = always(0.7, 0.3)
    target[1] = math.nan
    texts = decode(RULES[name], target, always(0, 1), 400, 1, 2)
    assert texts.keys() == {(0,), (1,)}
    assert texts[1,] == pytest.approx(0.3 * 400, abs=4 * math.sqrt(0.3 * 0.7 * 400))
    assert decode(RULES[name], always(math.nan, 0.5), always(0, 1), 5, 1, 2).keys() == {(-1,)}
