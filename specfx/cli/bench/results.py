"""What `specfx bench` measures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specfx.cli.estimates import Estimate

_TIMED = ("step_ms", "reading_ms", "tokens_per_second", "tokens_per_second_after_prompt")


@dataclass
class BenchResults:
    """Each comparison fills in its own figures, by system and then by the tokens in a step."""

    machine: str = ""
    mean_acceptance_length: float = 1.0
    lossless: bool = True
    memory: dict[str, int] = field(default_factory=dict)  # specfx's, in bytes
    notes: list[str] = field(default_factory=list)  # on any system that did not run
    step_ms: dict[str, dict[int, Estimate]] = field(default_factory=dict)
    reading_ms: dict[int, Estimate] = field(default_factory=dict)  # only on a CPU
    tokens_per_second: dict[str, Estimate] = field(default_factory=dict)
    # Once the prompt is read, if the answers go on so long.
    tokens_per_second_after_prompt: dict[str, Estimate] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """`spreads` repeats the keys of the timed figures, with the low and high end of each."""
        timed = {name: getattr(self, name) for name in _TIMED}
        return vars(self) | _each(timed, "value") | {"spreads": _each(timed, "spread")}


def _each(figures: Mapping[Any, Any], part: str) -> dict[Any, Any]:
    return {
        key: getattr(own, part) if isinstance(own, Estimate) else _each(own, part)
        for key, own in figures.items()
    }
