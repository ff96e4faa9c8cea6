"""The speed-up to expect at each draft length, from the acceptance and the time of a round.

No round is timed in which a model reads its prompt.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

from specfx.cli.check.findings import Finding, Text
from specfx.cli.estimates import ENOUGH_SAMPLES, Estimate
from specfx.decode.draft_length import WORTHWHILE, BatchState, FixedLength, Outcome
from specfx.decode.pair import Pair
from specfx.decode.results import Stats
from specfx.decode.sequence import SeqState

_RUNS, _TURNS = 4, 3  # each run has this many rounds of each length
_FEWEST_SAMPLES = 3
_SETTLING_TOKENS = 24  # "auto" first has to measure its steps
_IF_FREE = 1.25


class Rounds(NamedTuple):
    """The seconds of the rounds with one number of draft tokens."""

    drafting: list[float]
    verifying: list[float]


@dataclass
class _InTurn(FixedLength):
    """Picks the length up to its own with the fewest samples, so that all share the noise."""

    has_drafted: bool = False  # in this sequence; the first draft reads its prompt
    rounds: dict[int, Rounds] = field(default_factory=lambda: defaultdict(lambda: Rounds([], [])))

    def choose(self, batch: BatchState) -> int:
        if not self.has_drafted:
            return self.length
        return min(range(self.length + 1), key=lambda count: len(self.rounds[count].drafting))

    def record(self, batch: BatchState, outcome: Outcome) -> None:
        (count,) = outcome.drafted
        if self.has_drafted or not count:
            self.rounds[count].drafting.append(outcome.draft_seconds)
            self.rounds[count].verifying.append(outcome.verify_seconds)
        self.has_drafted |= count > 0


def _shortest(texts: list[Text]) -> list[Text]:
    return list(islice(cycle(sorted(texts, key=lambda text: len(text[0]))), _RUNS))


def time_rounds(pair: Pair, texts: list[Text], longest: int) -> dict[int, Rounds]:
    """By the number of draft tokens."""
    loop, turns = pair.new_loop(longest), _InTurn(longest)
    loop.length, steps = turns, _TURNS * (longest + 1) + 2
    for prompt, _ in _shortest(texts):
        turns.has_drafted = False
        length = min(len(prompt) + steps * (longest + 1), pair.encoder.context)
        for _ in islice(loop.run([SeqState([*prompt], length)]), steps):
            pass
    return {
        count: own
        for count, own in sorted(turns.rounds.items())
        if len(own.drafting) >= _FEWEST_SAMPLES
    }


def time_auto(pair: Pair, texts: list[Text]) -> Estimate | None:
    """The speed-up of `num_draft_tokens="auto"`, between that on its worst text and its best."""
    chosen = _shortest(texts)
    list(_beside_plain_steps(pair, chosen[0][0], _SETTLING_TOKENS))
    runs = []
    for prompt, answer in chosen:
        if rounds := list(_beside_plain_steps(pair, prompt, len(answer))):
            tokens, seconds, plain = map(sum, zip(*rounds, strict=True))
            runs.append((tokens * plain / len(rounds), seconds))
    return Estimate.rate_of(runs) if len(runs) >= _FEWEST_SAMPLES else None


def _beside_plain_steps(
    pair: Pair, prompt: list[int], count: int
) -> Iterator[tuple[float, float, float]]:
    """For each round, its tokens, its seconds, and those of a plain step that ran right after."""
    loops, length = [pair.new_loop("auto"), pair.new_loop(0)], len(prompt) + count
    ours, plain = (loop.stats for loop in loops)
    runs = [loop.run([SeqState([*prompt], min(length, pair.encoder.context))]) for loop in loops]
    drafts, before = 0, (0, 0.0, 0.0)
    for _ in zip(*runs, strict=False):
        now = ours.num_new_tokens, ours.decode_seconds, plain.decode_seconds
        if ours.num_rounds and (drafts or not ours.num_drafts):
            yield now[0] - before[0], now[1] - before[1], now[2] - before[2]
        drafts, before = ours.num_drafts, now


def _costs(times: Mapping[int, Rounds], count: int) -> list[Estimate]:
    """Of drafting and of verifying, in plain steps."""
    plain = Estimate.median_of(times[0].verifying)
    return [Estimate.median_of(seconds).over(plain) for seconds in times[count]]


def speed_ups(stats: Stats, times: Mapping[int, Rounds]) -> dict[int, Estimate]:
    """A round without a draft runs at plain speed, and none is faster than that."""
    rates, share = stats.acceptance_by_position, stats.num_drafts / stats.num_rounds

    def speed_up(count: int) -> Estimate:
        costs = (
            1 + share * (d + max(0, v - 1)) for d, v in zip(*_costs(times, count), strict=True)
        )
        gain = 1 + share * sum(rates[:count])
        return Estimate(gain, gain, gain).over(Estimate(*costs))

    return {count: speed_up(count) for count in times if 0 in times and 0 < count <= len(rates)}


def judge_cost(stats: Stats, times: Mapping[int, Rounds], auto: Estimate | None) -> Finding:
    """A fault needs the whole of each spread on its side."""
    if not (gains := speed_ups(stats, times)):
        return Finding("cost", "note", "there were too few drafts to time")
    best = max(gains, key=gains.__getitem__)
    drafting, verifying = _costs(times, best)
    text = (
        f"the best fixed length is {best}, at {gains[best].shown(unit='x')}: drafting takes "
        f"{drafting.shown()} and verifying {verifying.shown()} of a plain step"
    )
    figures = [*gains.values(), *filter(None, [auto])]
    if any(each.low >= WORTHWHILE for each in figures):
        return Finding("cost", "ok", text)
    is_measured = all(len(each.drafting) >= ENOUGH_SAMPLES for each in times.values())
    may_pay = any(each.high >= WORTHWHILE for each in gains.values())
    if may_pay or not is_measured or (auto and auto.value >= WORTHWHILE):
        return Finding("cost", "note", f"{text}; these timings do not settle whether it pays")
    if_free = {n: Rounds([0.0], each.verifying) for n, each in times.items()}
    free = max(speed_ups(stats, if_free).values())
    text += f"; a free drafter would give {free.shown(unit='x')}"
    if free.low >= _IF_FREE:
        return Finding("cost", "fault", f"the drafter is too costly; {text}")
    return Finding("cost", "note", text)
