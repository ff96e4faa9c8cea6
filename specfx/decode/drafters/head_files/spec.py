"""All that a checkpoint says about a head, in one form for every format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from specfx.decode.drafters.family import Family
from specfx.decode.drafters.head_files.settings import MAX_TAPS, check_count
from specfx.decode.drafters.networks import Head, HeadArgs
from specfx.decode.steps.taps import FINAL, Tap
from specfx.errors import ArgumentError, suggest

NameMap = Mapping[str, str]  # from the start of a name in a `Head` to the checkpoint's


class ModuleSpec(NamedTuple):
    config: Any  # of its layers
    name_map: NameMap


@dataclass(frozen=True)
class HeadSpec:
    family: Family
    format: str
    modules: Sequence[ModuleSpec]  # only MTP has several
    taps: tuple[Tap, ...]
    flags: Mapping[str, bool]  # keywords of the network that the user may override
    arguments: Mapping[str, Any]  # its other keywords
    draft_vocabulary: int
    target_features: int
    logit_scale: float = 1.0
    guesses: Mapping[str, str] = field(default_factory=dict)  # by "taps", or by a flag's name
    scope: str = ""  # a pattern for the start of its tensors' names, if the file has others

    @property
    def config(self) -> Any:
        return self.modules[0].config

    def build(self, dtype: torch.dtype, index: int = 0) -> Head:
        sizes = len(self.taps), self.target_features, self.draft_vocabulary
        args = HeadArgs(self.modules[index].config, dtype, *sizes, self.logit_scale)
        return self.family.network(args, **self.arguments, **self.flags)

    def owns(self, key: str) -> bool:
        return re.match(self.scope, key) is not None

    def overridden(self, taps: Any, flags: Any) -> "HeadSpec":
        """What the user has said is no longer a guess."""
        if not isinstance(flags, Mapping):
            raise ArgumentError(f"draft_flags must be a dict, not {flags!r}")
        for name, value in flags.items():
            if name not in self.flags:
                advice = suggest(name, self.flags)
                raise ArgumentError(f"{self.family.name} heads have no flag {name!r}; {advice}")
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
        if len(self.taps) > 1 and not self.family.network.joins_taps(self.flags):
            raise ArgumentError(f"it reads one tap, not {len(self.taps)}")


def stored_name(name: str, name_map: NameMap) -> str:
    start = max((start for start in name_map if name.startswith(start)), key=len, default="")
    return name_map.get(start, "") + name.removeprefix(start)
