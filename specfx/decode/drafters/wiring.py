"""How a head is connected to its target."""

from collections.abc import Mapping
from dataclasses import dataclass

from specfx.decode.drafters.contracts import Binding
from specfx.decode.steps.taps import Tap


@dataclass(frozen=True)
class Wiring:
    """`guesses` has a sentence for each tap or flag that the checkpoint left open."""

    kind: str  # "eagle", "eagle3", "mtp" or "dflash"
    layout: str
    taps: tuple[Tap, ...]
    flags: Mapping[str, bool]
    guesses: tuple[str, ...]
    bindings: tuple[Binding, ...]

    def __str__(self) -> str:
        flags = ", ".join(name for name, is_on in self.flags.items() if is_on) or "none"
        title = f"{self.kind} head, {self.layout} layout; taps {list(self.taps)}; flags: {flags}"
        return "\n  ".join([title, *self.guesses, *map(str, self.bindings)])
