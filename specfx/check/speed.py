"""The speed-up to expect at each draft length, from the acceptance and the time of a round."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

from specfx.check.findings import Finding
from specfx.decode.confidence import Judge
from specfx.decode.draft_length import WORTHWHILE, Outcome, Outlook
from specfx.decode.results import Stats
from specfx.decode.sequence import Sequence
from specfx.pair import Pair

_MOST_PROMPTS, _TURNS = 4, 2


@dataclass
class _InTurn:
    """Every length in turn, so that all share the machine's noise."""

    longest: int
    why_off: str | None = None
    judge: Judge | None = None
    outcomes: list[Outcome] = field(default_factory=list)

    def choose(self, outlook: Outlook) -> int:
        return len(self.outcomes) % (self.longest + 1)

    def record(self, outlook: Outlook, outcome: Outcome) -> None:
        self.outcomes.append(outcome)


def time_rounds(
    pair: Pair, prompts: list[list[int]], longest: int
) -> dict[int, tuple[float, float]]:
    """By the number of draft tokens, the usual seconds of drafting and of the target's step."""
    loop, turns = pair.new_loop(longest), _InTurn(longest)
    loop.length, rounds = turns, _TURNS * (longest + 1)
    for prompt in (sorted(prompts, key=len) * _MOST_PROMPTS)[:_MOST_PROMPTS]:
        length = min(len(prompt) + (rounds + 1) * (longest + 1), pair.encoder.context)
        for _ in zip(range(rounds + 1), loop.run([Sequence(0, [*prompt], length)]), strict=False):
            pass
    by_count = defaultdict(list)
    for outcome in turns.outcomes:
        by_count[outcome.drafted[0]].append(outcome)
    return {
        count: (median(o.draft_seconds for o in own), median(o.verify_seconds for o in own))
        for count, own in sorted(by_count.items())
    }


def speed_ups(stats: Stats, times: Mapping[int, tuple[float, float]]) -> dict[int, float]:
    """A round without a draft runs at plain speed, and none is faster than that."""
    rates, share = stats.acceptance_by_position, stats.num_drafts / stats.num_rounds

    def speed_up(count: int) -> float:
        drafting, verifying = (seconds / times[0][1] for seconds in times[count])
        return (1 + share * sum(rates[:count])) / (1 + share * (drafting + max(0, verifying - 1)))

    return {count: speed_up(count) for count in times if 0 in times and 0 < count <= len(rates)}


def judge_cost(stats: Stats, times: Mapping[int, tuple[float, float]]) -> Finding:
    if not (gains := speed_ups(stats, times)):
        return Finding("cost", "note", "there were too few drafts to time")
    best = max(gains, key=gains.__getitem__)
    drafting, verifying = (seconds / times[0][1] for seconds in times[best])
    text = (
        f"expect {gains[best]:.2f}x at best, with {best} draft token{'s' * (best > 1)}: drafting "
        f"takes {drafting:.2f} and verifying {verifying:.2f} of a plain step"
    )
    if gains[best] >= WORTHWHILE:
        return Finding("cost", "ok", text)
    if_free = speed_ups(stats, {count: (0.0, seconds[1]) for count, seconds in times.items()})
    if (free := max(if_free.values())) >= 1.25:
        return Finding(
            "cost", "fault", f"the drafter is too costly; {text}; a free one would give {free:.2f}x"
        )
    return Finding("cost", "note", f"{text}, so even a free drafter would gain little")
