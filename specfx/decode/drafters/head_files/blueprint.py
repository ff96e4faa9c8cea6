"""All that a checkpoint says about a head, in one form for every layout."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from specfx.decode.drafters.head_files.limits import MAX_TAPS, check_count
from specfx.decode.drafters.heads.base import Head, Sizes
from specfx.decode.steps.taps import FINAL, Tap
from specfx.errors import ArgumentError
from specfx.options import suggest

Spelling = Mapping[str, str]  # from the start of a name in a `Head` to the checkpoint's


class Network(NamedTuple):
    config: Any  # of its layers
    spelling: Spelling


@dataclass(frozen=True)
class Blueprint:
    kind: str
    layout: str
    head: Callable[..., Head]
    networks: Sequence[Network]  # only MTP has several
    taps: tuple[Tap, ...]
    flags: Mapping[str, bool]
    draft_vocabulary: int
    target_features: int
    guesses: Mapping[str, str] = field(default_factory=dict)  # by "taps", or by a flag's name
    scope: str = ""  # a pattern for the start of its tensors' names, if the file has others

    @property
    def config(self) -> Any:
        return self.networks[0].config

    def build(self, dtype: torch.dtype, index: int = 0) -> Head:
        sizes = Sizes(len(self.taps), self.target_features, self.draft_vocabulary)
        return self.head(self.networks[index].config, sizes, dtype, **self.flags)

    def owns(self, key: str) -> bool:
        return re.match(self.scope, key) is not None

    def overridden(self, taps: Any, flags: Any) -> "Blueprint":
        """What the user has said is no longer a guess."""
        if not isinstance(flags, Mapping):
            raise ArgumentError(f"draft_flags must be a dict, not {flags!r}")
        for name, value in flags.items():
            if name not in self.flags:
                advice = suggest(name, tuple(self.flags))
                raise ArgumentError(f"{self.kind} heads have no flag {name!r}; {advice}")
            if type(value) is not bool:
                raise ArgumentError(f"the flag {name} must be True or False, not {value!r}")
        if taps is not None and not (isinstance(taps, list | tuple) and taps):
            raise ArgumentError(f"draft_taps must be a list such as [2, 16, 29], not {taps!r}")
        settled = {*flags, *(["taps"] if taps else [])}
        guesses = {name: text for name, text in self.guesses.items() if name not in settled}
        return replace(
            self, taps=tuple(taps or self.taps), flags={**self.flags, **flags}, guesses=guesses
        )

    def check_against(self, target: Any) -> None:
        """`target` is the configuration of its text model."""
        for what, ours, theirs in (
            ("a hidden size", self.target_features, target.hidden_size),
            ("a vocabulary", self.config.vocab_size, target.vocab_size),
        ):
            if ours != theirs:
                raise ArgumentError(
                    f"it is for a target with {what} of {ours}, and this target's is {theirs}"
                )
        layers = target.num_hidden_layers
        if not self.taps:
            raise ArgumentError("its config does not say which layers to tap; pass draft_taps")
        check_count(len(self.taps), "taps", MAX_TAPS)
        for tap in self.taps:
            if tap != FINAL and not (type(tap) is int and 0 <= tap <= layers):
                raise ArgumentError(
                    f"the target has no tap {tap!r}, of {list(self.taps)}: draft_taps takes 0 (the "
                    f'embedding) to {layers} (after the last layer), or "final" (after the norm)'
                )
        joins_taps = self.kind == "dflash" or self.flags.get("use_aux_hidden_state")
        if len(self.taps) > 1 and not joins_taps:
            raise ArgumentError(f"it reads one tap, not {len(self.taps)}")


def spelt(name: str, spelling: Spelling) -> str:
    start = max((start for start in spelling if name.startswith(start)), key=len, default="")
    return spelling.get(start, "") + name.removeprefix(start)
