"""How many tokens to draft in the next round."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import lt
from statistics import fmean, median_low
from typing import Protocol, TypeVar

from specfx.decode.confidence import Calibration, EarlyStop

MAX_AUTO_LENGTH = 8
MAX_EARLY_STOP_LENGTH = 16

WORTHWHILE = 1.03  # the least predicted speed-up that is not put down to noise
_TRIAL_SHARE = 0.01  # of the running time, spent on finding out whether drafting pays again
_MAX_SAVED_STEPS = 4  # that allowance does not pile up beyond this many plain steps
_MEMORY = 0.95  # how much of the acceptance history survives one more round
_LEAST_HISTORY = 3  # draft tokens; with less, one lucky try would restart speculation
_STALE_AFTER = 100  # rounds; step times drift as contexts grow
_CATCH_UP_SHARE = 1 / 16  # of a draft step: the cost of one token read in bulk

_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class BatchState:
    """What is known before a round."""

    rows: int
    room: int  # the most tokens that any row still needs
    backlog: int  # tokens that the drafter would first have to read
    is_reading: bool = False  # the step reads prompts too, so a draft costs as much as it gains
    # If no prompt waits, the call ends with these rows: what the others gain saves no round.
    slowest: tuple[int, ...] = ()

    def deciding(self, per_row: Sequence[_Entry]) -> list[_Entry]:
        """The entries of the rows whose pace is that of the batch."""
        return [per_row[place] for place in self.slowest] or [*per_row]


@dataclass(frozen=True)
class Outcome:
    """What a round did. The lists have one entry per row."""

    drafted: list[int]
    accepted: list[int]
    draft_seconds: float
    verify_seconds: float
    is_looked_up: bool = False  # then it says nothing about the drafter


class DraftLength(Protocol):
    why_off: str | None  # the reason, if the last choice was not to draft
    early_stop: EarlyStop | None  # may end the drafts short of the last choice

    @property
    def most(self) -> int:
        """No choice is larger."""

    def choose(self, batch: BatchState) -> int: ...

    def reconsider(self, batch: BatchState, chances: Sequence[float]) -> int:
        """How much to take of a draft that is free, in place of the last choice. 0 keeps that.

        `chances[n]` is the share of the deciding rows that would keep more than n of its tokens.
        """

    def record(self, batch: BatchState, outcome: Outcome) -> None: ...


@dataclass
class FixedLength:
    length: int
    why_off: str | None = None
    early_stop: EarlyStop | None = None

    @property
    def most(self) -> int:
        return self.length

    def choose(self, batch: BatchState) -> int:
        return self.length

    def reconsider(self, batch: BatchState, chances: Sequence[float]) -> int:
        return 0

    def record(self, batch: BatchState, outcome: Outcome) -> None:
        pass


class _Timing:
    """The median of the last few samples. The very first one includes set-up, and is dropped."""

    def __init__(self, stale_after: float, guesses: tuple[float, ...] = ()) -> None:
        self._stale_after = stale_after
        self._samples: deque[float] = deque(guesses, maxlen=5)
        self._last_round: int | None = None

    def add(self, seconds: float, now: int, keeps_first: bool = False) -> None:
        if self._last_round is not None or keeps_first:
            if self.read(now) is None:
                self._samples.clear()
            self._samples.append(seconds)
        self._last_round = now

    def read(self, now: int) -> float | None:
        fresh = self._last_round is not None and now - self._last_round <= self._stale_after
        return median_low(self._samples) if fresh and self._samples else None


class AutoLength:
    """Picks the length with the best predicted speed, from measured acceptance and step times.

    Where none beats plain decoding it picks 0, and tries one token again whenever a small share
    of the time since has paid for the try. With a `block`, one draft step gives up to that many.
    If the drafter `stops_early`, it allows long drafts where drafting pays, with an `EarlyStop`.
    If the target `captures` a device graph for each new size, no first step says what one costs.
    """

    def __init__(
        self,
        relative_cost: float,
        block: int | None = None,
        stops_early: bool = False,
        captures: bool = False,
    ) -> None:
        self.why_off: str | None = None
        self.early_stop: EarlyStop | None = None
        self._calibration = Calibration() if stops_early else None
        self._relative_cost, self._block = relative_cost, block
        self.most = block or (MAX_EARLY_STOP_LENGTH if stops_early else MAX_AUTO_LENGTH)
        self._round, self._captures = 0, captures
        self._steps: dict[int, _Timing] = {}  # the target's, by the tokens in the step
        # Of one draft step, in plain steps. A ratio does not drift as times do.
        # The guess outvotes two rounds that plan new sizes, or they could end drafting for good.
        self._draft_cost = _Timing(math.inf, guesses=(relative_cost, relative_cost))
        self._accepted, self._tried = 1.4, 2.0  # hopeful, and soon outweighed
        self._allowance = 0.0  # in seconds
        self._speed_up = 1.0  # that the last choice is expected to give

    def choose(self, batch: BatchState) -> int:
        self.why_off = self.early_stop = None
        times = self._step_times()
        if batch.is_reading or (plain := times.get(batch.rows)) is None:
            return 0
        draft = plain * (self._draft_cost.read(self._round) or self._relative_cost)
        catch_up = batch.backlog * draft * _CATCH_UP_SHARE
        rate = self._accepted / self._tried

        def seconds(length: int) -> float:
            verify = max(plain, _interpolate(times, batch.rows * (length + 1)))
            return self._draft_steps(length) * draft + verify

        def speed_up(length: int, catch_up: float = catch_up) -> float:
            tokens = sum(rate**position for position in range(length + 1))
            return plain / (seconds(length) / tokens + catch_up / batch.room)

        # Step times are taken to be flat beyond those measured, so go only a little beyond.
        longest = min(self._block or MAX_AUTO_LENGTH, max(times) // batch.rows + 1)
        best = max(range(1, longest + 1), key=speed_up)
        self._speed_up = max(1.0, speed_up(best))
        if self._speed_up >= WORTHWHILE:
            if self._calibration is None:
                return best
            most = min(self.most, 2 * longest)
            speed = speed_up(best, catch_up=0) / plain
            # A longer step is never quicker, whatever the noise says.
            prices = accumulate((seconds(length) * speed for length in range(most + 1)), max)
            self.early_stop = EarlyStop(self._calibration, rate, list(prices), batch.rows)
            return most
        if self._allowance >= seconds(1) - plain + catch_up:
            return 1
        steady = max(speed_up(length, catch_up=0) for length in range(1, longest + 1))
        costing = "a block costing" if self._block else "each costing"
        self.why_off = (
            f"with about {rate:.0%} of draft tokens accepted, {costing} {draft / plain:.0%} "
            f"of a target step, it would run at {steady:.2f}x plain speed"
        )
        if steady >= WORTHWHILE:
            self.why_off += f", too little to repay reading {batch.backlog} tokens first"
        return 0

    def reconsider(self, batch: BatchState, chances: Sequence[float]) -> int:
        times = self._step_times()
        if batch.is_reading or (plain := times.get(batch.rows)) is None:
            return 0
        speed_ups = {
            length: (1 + gain) * plain / max(plain, _interpolate(times, batch.rows * (length + 1)))
            for length, gain in enumerate(accumulate(chances[: 2 * max(times) // batch.rows]), 1)
        }
        best = max(speed_ups, key=speed_ups.__getitem__)
        return best if speed_ups[best] >= WORTHWHILE * self._speed_up else 0

    def record(self, batch: BatchState, outcome: Outcome) -> None:
        if batch.is_reading:
            return
        self._round += 1
        tokens = batch.rows + sum(outcome.drafted)
        # The size of a ragged step seldom comes again, so its set-up is part of its price.
        is_ragged = len({*outcome.drafted}) > 1
        timing = self._steps.setdefault(tokens, _Timing(_STALE_AFTER))
        timing.add(
            outcome.verify_seconds, self._round, keeps_first=is_ragged and not self._captures
        )
        if outcome.is_looked_up:
            return
        spent = outcome.draft_seconds + outcome.verify_seconds
        self._allowance += _TRIAL_SHARE * spent
        plain = self._step_times().get(batch.rows, outcome.verify_seconds)
        if self._tried > _LEAST_HISTORY:
            self._accepted, self._tried = self._accepted * _MEMORY, self._tried * _MEMORY
        if any(outcome.drafted):
            self._record_drafts(batch, outcome, plain)
            self._allowance += plain * (1 + fmean(batch.deciding(outcome.accepted))) - spent
        self._allowance = min(self._allowance, _MAX_SAVED_STEPS * plain)

    def _record_drafts(self, batch: BatchState, outcome: Outcome, plain: float) -> None:
        steps = self._draft_steps(max(outcome.drafted)) + batch.backlog * _CATCH_UP_SHARE
        self._draft_cost.add(outcome.draft_seconds / steps / plain, self._round)
        # Tokens after a rejected one were never put to the test.
        accepted, drafted = batch.deciding(outcome.accepted), batch.deciding(outcome.drafted)
        if batch.slowest:  # one for which the drafter found nothing holds the others up too
            drafted = [max(count, 1) for count in drafted]
        self._accepted += sum(accepted)
        self._tried += sum(accepted) + sum(map(lt, accepted, drafted))
        if self.early_stop:
            self.early_stop.learn(outcome.accepted)

    def _draft_steps(self, length: int) -> int:
        return 1 if self._block else length

    def _step_times(self) -> dict[int, float]:
        readings = {tokens: timing.read(self._round) for tokens, timing in self._steps.items()}
        return {tokens: seconds for tokens, seconds in readings.items() if seconds}


def _interpolate(times: dict[int, float], tokens: int) -> float:
    below = max(known for known in times if known <= tokens)
    above = min((known for known in times if known >= tokens), default=below)
    if above == below:
        return times[below]
    return times[below] + (times[above] - times[below]) * (tokens - below) / (above - below)
