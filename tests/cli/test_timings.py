"""The figures of `check` and `bench`, on a clock that only the models' steps move."""

import json
import random
from contextlib import contextmanager
from functools import partial, wraps
from statistics import median
from unittest import mock

import pytest
import torch
from transformers import LlamaForCausalLM

from specfx.cli.check import speed
from specfx.cli.check.checker import Checker
from specfx.cli.check.speed import Rounds
from specfx.cli.estimates import Estimate
from specfx.decode.loop import Loop
from specfx.decode.results import Stats
from specfx.decode.steps.overrides import in_this_thread
from specfx.decode.steps.runner import ModelRunner
from tests.support.models import noisy_copy, random_prompt, tiny

PREFILL = 50  # the cost of a step that reads a prompt, in steps that do not


@contextmanager
def fake_clock(cost_of):
    now, run = [0.0], ModelRunner.run

    def clock():
        return now[0]

    def timed(runner, cache, rows, counts, *arguments, **keywords):
        now[0] += cost_of(runner.model) * (PREFILL if sum(counts) >= 20 else 1)
        return run(runner, cache, rows, counts, *arguments, **keywords)

    with (
        mock.patch("specfx.decode.pair.Loop", partial(Loop, clock=clock)),
        mock.patch("specfx.cli.bench.decoding.perf_counter", clock),
        mock.patch.object(ModelRunner, "run", timed),
    ):
        yield now


def checked(cost):
    """With a drafter that is always accepted."""
    target = tiny(num_hidden_layers=1)
    settings = {"target": target, "draft": noisy_copy(target, 0), "num_draft_tokens": 2}
    target.ballast = torch.nn.Parameter(torch.ones(300_000))  # "auto" first goes by their sizes
    with fake_clock(lambda model: 1 if model is target else cost):
        checker = Checker(lambda _: None)
        return checker.run(settings | {"eager": True}, [random_prompt(30)], None, 25)


def test_no_figure_of_check_has_a_prefill_in_it():
    results = checked(0.1)
    assert results.speed_ups == pytest.approx({1: 2 / 1.1, 2: 3 / 1.2})
    assert results.speed_up_spreads[1] == pytest.approx((2 / 1.1, 2 / 1.1))
    low, high = results.speed_up_spreads["auto"]
    assert low < results.auto_speed_up < high
    assert 3 < high < 10  # 24 tokens would take over 8 seconds with the drafter's prefill
    assert (results.acceptance[-1].topic, results.acceptance[-1].verdict) == ("cost", "ok")


def test_a_drafter_that_is_too_costly():
    found = checked(1.2).acceptance[-1]
    assert (found.topic, found.verdict, "too costly" in found.text) == ("cost", "fault", True)


STATS = Stats(num_rounds=10, num_drafts=10, num_accepted_by_position=[8, 4])


def rounds(draft_cost, jitter=0.0, samples=12, seed=0):
    draws = random.Random(seed)

    def seconds(usual):
        return [usual * draws.lognormvariate(0, jitter) for _ in range(samples)]

    return {n: Rounds(seconds(n * draft_cost), seconds(1 + n / 10)) for n in range(3)}


def test_the_speed_up_follows_from_acceptance_and_cost():
    gains = speed.speed_ups(STATS, rounds(0.1))
    assert {n: each.value for n, each in gains.items()} == pytest.approx(
        {1: 1.8 / 1.2, 2: 2.2 / 1.4}
    )


@pytest.mark.parametrize("jitter", [0.02, 0.1, 0.5])
def test_noise_is_never_a_fault_and_the_spread_holds_the_truth(jitter):
    cost = 1.8 / 1.04 - 1.1  # so one draft token gives 1.04x, just enough
    trials = [rounds(cost, jitter, seed=seed) for seed in range(200)]
    gains = [speed.speed_ups(STATS, times)[1] for times in trials]
    assert sum(each.value < 1.03 for each in gains) > 10
    assert sum(each.low <= 1.04 <= each.high for each in gains) >= 195
    assert "fault" not in {speed.judge_cost(STATS, times, None).verdict for times in trials}


def test_a_fault_needs_enough_samples_and_that_auto_gains_nothing_either():
    assert speed.judge_cost(STATS, rounds(1), Estimate(1, 0.9, 1.1)).verdict == "fault"
    assert speed.judge_cost(STATS, rounds(1, samples=3), None).verdict == "note"
    assert speed.judge_cost(STATS, rounds(1), Estimate(1.2, 1.1, 1.3)).verdict == "ok"


def test_the_intervals_are_the_textbook_ones():
    assert Estimate.median_of(range(1, 13)) == (median(range(1, 13)), 3, 10)
    assert Estimate.median_of(range(1, 101)).spread == (40, 61)
    assert Estimate.median_of([3, 1, 2]) == (2, 1, 3)
    assert Estimate.share_of(81, 263).spread == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_bench_gives_spreads_and_the_speed_without_the_prompt(run):
    arguments = ["--prompt", "x" * 30, "--max-new-tokens", 13, "--num-draft-tokens", 2, "--json"]
    arguments += ["--draft", "target", "--no-inductor", "--option", "eager=true"]
    forward = LlamaForCausalLM.forward

    @wraps(forward)
    def timed(model, *given, **keywords):  # transformers' own steps take two seconds
        now[0] += 2 * (in_this_thread.step is None)
        return forward(model, *given, **keywords)

    with fake_clock(lambda _: 1) as now, mock.patch.object(LlamaForCausalLM, "forward", timed):
        results = json.loads(run("bench", "target", *arguments)[1])
    after = results["tokens_per_second_after_prompt"]
    assert (after["specfx, plain"], after["specfx, speculative"]) == (1, 1)
    assert after["transformers, plain"] == 0.5
    assert results["tokens_per_second"]["specfx, plain"] == pytest.approx(13 / (PREFILL + 12))
    assert results["spreads"]["tokens_per_second_after_prompt"]["specfx, plain"] == [1, 1]
    low, high = results["spreads"]["step_ms"]["eager"]["5"]
    assert low < results["step_ms"]["eager"]["5"] < high
