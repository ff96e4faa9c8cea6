"""What `specfx check` looks at, and what it finds."""

from dataclasses import dataclass, field
from typing import Literal

Text = tuple[list[int], list[int]]  # a prompt and its answer


@dataclass(frozen=True)
class Finding:
    topic: str
    verdict: Literal["ok", "note", "fault"]
    text: str


@dataclass
class CheckResults:
    """The findings, and the figures behind them. A spread is a figure's low and high end.

    `speed_ups` has, for each draft length, the speed to expect over plain decoding.
    """

    correctness: list[Finding] = field(default_factory=list)
    acceptance: list[Finding] = field(default_factory=list)
    acceptance_by_position: list[float] = field(default_factory=list)
    mean_acceptance_length: float | None = None
    speed_ups: dict[int, float] = field(default_factory=dict)
    auto_speed_up: float | None = None
    num_drafts: int = 0
    acceptance_spreads: list[tuple[float, float]] = field(default_factory=list)
    speed_up_spreads: dict[int | str, tuple[float, float]] = field(default_factory=dict)

    @property
    def faults(self) -> list[Finding]:
        return [each for each in (*self.correctness, *self.acceptance) if each.verdict == "fault"]
