"""Drafts that end where the drafter loses confidence."""

import random

import pytest
import torch

from specfx.decode.confidence import Calibration, EarlyStop
from specfx.decode.draft_length import AutoLength, BatchState, FixedLength, Outcome
from specfx.decode.drafters.cached import DrafterConfig
from specfx.decode.drafters.model import ModelDrafter
from specfx.decode.loop import Loop
from specfx.decode.sequence import SeqState
from specfx.decode.steps.runner import ModelRunner
from specfx.options import parse_options
from tests.support.models import VOCAB, noisy_copy, plain_decoding, random_prompt, tiny

CONFIDENCES = (0.25, 0.55, 0.99, 0.99, 0.99)


def speed(policy, chance_of, tokens=4000):
    """Tokens per plain step, where a draft step costs 0.1 and verifying its token 0.03."""
    chance, done, spent = random.Random(0), 0, 0.0
    while done < tokens:
        batch, passes = BatchState(1, tokens, 0), []
        for _ in range(policy.choose(batch)):
            confidence = chance.choice(CONFIDENCES)
            passes.append(chance.random() < chance_of(confidence))
            if policy.early_stop and not policy.early_stop.wants_more([0], [confidence]):
                break
        accepted, count = [*passes, False].index(False), len(passes)
        policy.record(batch, Outcome([count], [accepted], 0.1 * count, 1 + 0.03 * count))
        done, spent = done + accepted + 1, spent + 1 + 0.13 * count
    return done / spent


@pytest.mark.parametrize(
    ("chance_of", "least"),
    [(lambda c: c, 1.1), (lambda c: min(1, 1.3 - c / 1.5), 0.97), (lambda _: 0.75, 0.97)],
    ids=["honest", "misleading", "meaningless"],
)
def test_against_the_best_fixed_length(chance_of, least):
    best = max(speed(FixedLength(length), chance_of) for length in range(1, 9))
    assert speed(AutoLength(0.1, stops_early=True), chance_of) > least * best


def test_only_drafts_that_were_put_to_the_test_are_learnt_from():
    calibration = Calibration()
    for _ in range(100):
        calibration.learn([0.25, 0.95, 0.65], accepted=1)
    chances = [calibration.chance(confidence) for confidence in (0.25, 0.95, 0.65)]
    assert chances == pytest.approx([1, 0, 0.65], abs=0.1)


@pytest.mark.usefixtures("no_grad")
def test_a_batch_with_drafts_of_many_lengths_gives_the_targets_tokens():
    target, counts = tiny(dtype=torch.float64), set()

    class Judged(FixedLength):
        def choose(self, batch):
            prices = [0.01 * length for length in range(self.length + 1)]
            self.early_stop = EarlyStop(Calibration(), 0.8, prices, batch.rows)
            return self.length

        def record(self, batch, outcome):
            if batch.room > self.length + 1:
                counts.add(max(outcome.drafted))

    runner, small = (
        ModelRunner(model, parse_options({"eager": True})) for model in (target, noisy_copy(target))
    )
    loop = Loop(runner, ModelDrafter(small, DrafterConfig(256, VOCAB, 0.1)), Judged(8))
    prompts = [random_prompt(3), random_prompt(9)]
    sequences = [SeqState([*prompt], 60) for prompt in prompts]
    list(loop.run(sequences))
    for sequence, prompt in zip(sequences, prompts, strict=True):
        assert sequence.tokens == prompt + plain_decoding(target, prompt, 60 - len(prompt))
    assert len(counts) > 1
    assert max(counts) < 8
    assert loop.stats.mean_acceptance_length > 2
