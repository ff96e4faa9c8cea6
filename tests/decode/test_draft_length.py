"""The automatic draft length, on a simulated clock whose unit is one plain step."""

import random
from dataclasses import dataclass

import pytest

from specfx.decode.draft_length import AutoLength, BatchState, FixedLength, Outcome
from specfx.decode.drafters.cached import DrafterConfig
from specfx.decode.drafters.model import ModelDrafter
from specfx.decode.drafters.ngram import Lookup
from specfx.decode.loop import Loop
from specfx.decode.sequence import SeqState
from specfx.decode.steps.runner import ModelRunner
from specfx.options import parse_options
from tests.support.models import VOCAB, plain_decoding, random_prompt, tiny


@dataclass
class World:
    acceptance: float
    draft_cost: float
    cost_per_extra_token: float = 0.04
    is_block: bool = False

    def speed(self, policy, tokens, prompt=40, seed=0):
        """Tokens per plain step, with 10% noise on each measurement and an outlier now and then."""
        chance, done, spent, unread = random.Random(seed), 0, 0.0, prompt

        def measured(seconds):
            return seconds * chance.uniform(0.9, 1.1) * (3 if chance.random() < 0.02 else 1)

        while done < tokens:
            batch = BatchState(1, tokens - done, max(0, unread - 2))
            length, accepted = min(policy.choose(batch), tokens - done - 1), 0
            while accepted < length and chance.random() < self.acceptance:
                accepted += 1
            steps = 1 if self.is_block else length
            drafting = self.draft_cost * (steps + batch.backlog / 16) if length else 0
            verifying = 1 + self.cost_per_extra_token * length
            policy.record(
                batch, Outcome([length], [accepted], measured(drafting), measured(verifying))
            )
            done, spent = done + accepted + 1, spent + drafting + verifying
            unread = 1 if length else unread + 1
        return done / spent

    def mean_speed(self, make_policy, tokens, **settings):
        return (
            sum(self.speed(make_policy(), tokens, seed=seed, **settings) for seed in range(10)) / 10
        )


@pytest.mark.parametrize("tokens", [64, 1000])
@pytest.mark.parametrize(
    "world",
    [World(0, 0.1), World(0, 0.5), World(1, 1), World(0.2, 0.3), World(0.6, 0.1, 0.9), World(0, 0)],
    ids=[
        "useless",
        "useless and slow",
        "perfect but as costly",
        "poor",
        "costly to verify",
        "free",
    ],
)
def test_a_drafter_that_does_not_pay_costs_under_five_percent(world, tokens):
    assert world.mean_speed(lambda: AutoLength(world.draft_cost), tokens) > 0.95


def test_a_drafter_slower_than_its_size_suggests_is_found_out():
    assert World(0.7, 1.5).mean_speed(lambda: AutoLength(0.1), 500) > 0.95


def test_slow_first_rounds_do_not_end_speculation():
    policy, batch = AutoLength(0.1), BatchState(1, 64, 0)
    for drafted, seconds in ((0, 0), (0, 0), (4, 6.0), (4, 6.0), (4, 6.0)):
        policy.record(batch, Outcome([drafted], [drafted], seconds, 1.0))
    assert World(0.9, 0.1).speed(policy, 64, prompt=100) > 2


def test_a_long_prompt_is_not_read_for_a_short_answer():
    policy = AutoLength(0.3)
    assert World(0.8, 0.3).speed(policy, 16, prompt=4000) == 1
    assert "too little to repay reading 4013 tokens" in policy.why_off


@pytest.mark.parametrize(
    "world", [World(0.9, 0.08), World(0.6, 0.1), World(0.5, 0), World(0.8, 0.1, 0.3)]
)
def test_close_to_the_best_fixed_length(world):
    best = max(world.mean_speed(lambda k=k: FixedLength(k), 1000) for k in range(9))
    assert world.mean_speed(lambda: AutoLength(world.draft_cost), 1000) > 0.93 * best > 1


def test_a_block_costs_one_step_however_much_of_it_is_used():
    world = World(0.9, 0.9, 0.02, is_block=True)
    best = world.mean_speed(lambda: FixedLength(15), 1000)
    assert world.mean_speed(lambda: AutoLength(0.9, block=15), 1000) > 0.85 * best > 2


@pytest.mark.parametrize("slowest", [(), (3,)], ids=["prompts wait", "none waits"])
@pytest.mark.parametrize("has_drafts", [True, False])
def test_a_batch_that_ends_with_its_slowest_row_drafts_for_that_row(slowest, has_drafts):
    """Three rows accept every draft, and the fourth none."""
    policy, batch, lengths = AutoLength(0.1), BatchState(4, 999, 0, slowest=slowest), []
    for _ in range(200):
        lengths.append(length := policy.choose(batch))
        outcome = Outcome(
            [length] * 3 + [length * has_drafts], [length] * 3 + [0], 0.1 * length, 1 + 0.1 * length
        )
        policy.record(batch, outcome)
    share = sum(map(bool, lengths[20:])) / 180
    assert share < 0.15 if slowest else share > 0.95  # now and then a plain step is timed


def test_speculation_comes_back_when_the_text_changes():
    policy = AutoLength(0.1)
    World(0, 0.1).speed(policy, 500)
    assert World(0.9, 0.1).speed(policy, 300, prompt=0) > 2


@pytest.mark.parametrize(
    ("seed", "cost", "why"), [(7, 0.2, "each costing 2"), (0, 1.0, "costing 100%")]
)
def test_the_loop_backs_off_and_says_why(seed, cost, why):
    """A useless drafter, then a perfect but costly one. Each model call moves the clock."""
    target, small, now = tiny(), tiny(seed=seed), [0.0]
    runners = [ModelRunner(model, parse_options({"eager": True})) for model in (target, small)]
    for model, seconds in ((target, 1.0), (small, cost)):
        model.register_forward_hook(lambda *_, seconds=seconds: now.append(now.pop() + seconds))
    drafter = ModelDrafter(runners[1], DrafterConfig(256, VOCAB, cost))
    loop = Loop(runners[0], drafter, AutoLength(cost), clock=lambda: now[0])
    sequence = SeqState(random_prompt(6), 106)
    list(loop.run([sequence]))
    assert loop.stats.tokens_per_second > 0.95
    assert sequence.tokens[6:] == plain_decoding(target, random_prompt(6), 100)
    (note,) = loop.notes()
    assert note.startswith("speculation was off in")
    assert why in note


@pytest.mark.parametrize(
    ("world", "chance", "is_taken"),
    [
        (World(0.5, 0.1), 0.9, True),
        (World(0.9, 0.05), 0.5, False),
        (World(0, 0.1), 0.5, True),
        (World(0, 0.1, 0.9), 0.5, False),
    ],
    ids=["better than the drafter", "worse", "no drafts pay", "too costly to verify"],
)
def test_a_free_draft_is_taken_where_it_is_the_better_bet(world, chance, is_taken):
    policy, batch = AutoLength(world.draft_cost), BatchState(1, 99, 0)
    world.speed(policy, 60)
    policy.choose(batch)
    assert bool(policy.reconsider(batch, [chance**length for length in range(1, 9)])) == is_taken


@pytest.mark.parametrize("captures", [False, True])
def test_one_ragged_step_shows_what_free_drafts_cost_unless_it_was_captured(captures):
    policy, batch, chances = AutoLength(0.5, captures=captures), BatchState(4, 99, 0), [0.3, 0.2]
    for _ in range(2):
        policy.record(batch, Outcome([0] * 4, [0] * 4, 0, 1))
    assert policy.reconsider(batch, chances) == 2
    policy.record(batch, Outcome([2, 0, 1, 0], [1, 0, 1, 0], 0, 1.7, is_looked_up=True))
    assert policy.reconsider(batch, chances) == 2 * captures


def test_lookup_goes_ahead_of_a_drafter_where_the_text_repeats():
    target, now, prompt = tiny(), [0.0], random_prompt(6)
    # Its answer goes round eleven tokens, whatever it reads.
    target.lm_head.register_forward_hook(lambda _, __, logits: 0 * logits)
    runners = [ModelRunner(m, parse_options({"eager": True})) for m in (target, tiny(seed=7))]

    def in_a_cycle(_, __, given, out):
        following = given["position_ids"][:, given["logits_to_keep"]] % 11
        out.logits.scatter_(-1, following[..., None], 1.0)
        now[0] += 1

    target.register_forward_hook(in_a_cycle, with_kwargs=True)
    speeds = []
    for lookup in (None, Lookup()):
        drafter = ModelDrafter(runners[1], DrafterConfig(256, VOCAB, 0.2))
        loop = Loop(runners[0], drafter, AutoLength(0.2), clock=lambda: now[0], lookup=lookup)
        list(loop.run([sequence := SeqState([*prompt], 106)]))
        assert sequence.tokens[6:] == [position % 11 for position in range(5, 105)]
        speeds.append(loop.stats.tokens_per_second)
    assert speeds[0] < 1.3 < 3 < speeds[1]


def test_lookup_learns_without_being_tried():
    """The pair (1, 2) is never followed by the same token twice."""
    lookup, sequence, chances = Lookup(), SeqState([1, 2, 3, 1, 2], 999), []
    lookup.admit(sequence)
    for token in range(10, 40):
        chances.append(lookup.chances([sequence], 8)[0][0])
        sequence.extend([token, 1, 2])
        lookup.learn()
    assert chances[-1] < 0.1 < 0.3 < chances[0]
