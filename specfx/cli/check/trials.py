"""Try other settings of a drafter on answers that are known, so that the target runs only once.

A draft starts at every position, under every setting, so two settings are compared in pairs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from specfx.cli.check.findings import Text
from specfx.decode.drafters import parts
from specfx.decode.drafters.base import Drafter
from specfx.decode.drafters.head_files.checkpoint import HeadCheckpoint
from specfx.decode.pair import Pair, PairConfig
from specfx.decode.sequence import SeqState
from specfx.decode.steps.runner import ModelRunner
from specfx.decode.steps.taps import FINAL, Tap
from specfx.errors import ArgumentError

_DEPTH = 3  # some flags only show from the second draft token on
FEWEST_GAINED = 8  # tokens; in a few samples, a change may help everywhere by chance


@dataclass(frozen=True)
class Setting:
    taps: tuple[Tap, ...] = ()
    flags: Mapping[str, bool] = field(default_factory=dict)
    borrowed: tuple[str, ...] = ()  # the target's, in place of the drafter's own


@dataclass(frozen=True)
class Score:
    accepted: Tensor  # at each position
    drafted: list[int]  # the first draft token there
    wanted: list[int]

    @property
    def length(self) -> float:
        return 1 + float(self.accepted.mean())

    def beats(self, other: "Score") -> bool:
        """By more than the best of a dozen equal settings would by chance."""
        gains = self.accepted - other.accepted
        by_chance = 3.5 * float(gains.std()) / len(gains) ** 0.5
        return bool(gains.mean() > max(0.1, by_chance, FEWEST_GAINED / len(gains)))


class Trials:
    """Scores settings of a drafter. It runs eagerly, since none is used for long."""

    def __init__(self, config: PairConfig, texts: list[Text]) -> None:
        target, draft = (
            replace(o, eager=True) for o in (config.target_options, config.draft_options)
        )
        self._config = replace(
            config, target_options=target, draft_options=draft, progress=lambda _: None
        )
        self._texts, self._model = texts, config.target.load()
        self._head = config.draft if isinstance(config.draft, HeadCheckpoint) else None
        self.given = Setting()
        self._all_taps: tuple[Tap, ...] = ()
        self._states: list[Any] = []
        if self._head:
            self.given = Setting(self._head.spec.taps, self._head.spec.flags)
            layers = self._model.config.get_text_config().num_hidden_layers
            self._all_taps = (*range(layers + 1), FINAL)
            runner = ModelRunner(self._model, target, self._all_taps)
            self._states = [runner.states_of(prompt + answer) for prompt, answer in self._texts]

    def neighbours(self, setting: Setting) -> Iterator[Setting]:
        """What one mistake in a config or a conversion would have changed."""
        if not self._head:
            return
        places = [self._all_taps.index(tap) for tap in setting.taps]
        shifts = [[step] * len(places) for step in (1, -1)]
        for at, step in product(range(len(places)), (1, -1)):
            shifts.append([step if i == at else 0 for i in range(len(places))])
        for shift in dict.fromkeys(map(tuple, shifts)):
            moved = [place + step for place, step in zip(places, shift, strict=True)]
            if all(0 <= place < len(self._all_taps) for place in moved):
                yield replace(setting, taps=tuple(self._all_taps[place] for place in moved))
        for name, value in setting.flags.items():
            yield replace(setting, flags={**setting.flags, name: not value})
        for role in (parts.EMBEDDING, parts.HEAD):
            if role not in setting.borrowed:
                yield replace(setting, borrowed=(*setting.borrowed, role))

    def score(self, setting: Setting) -> Score | None:
        """None if the checkpoint's tensors rule the setting out, or if it changes nothing."""
        try:
            draft = self._head.with_settings(setting.taps, setting.flags) if self._head else None
        except ArgumentError:
            return None
        pair = Pair(replace(self._config, draft=draft or self._config.draft))
        assert pair.drafter is not None
        for head, role in product(modules_of(pair), setting.borrowed):
            own, theirs = parts.find(head, role), parts.find(self._model, role)
            if own.value.weight is theirs.value.weight or not own.fits(theirs):
                return None
            own.borrow(theirs)
        columns = [self._all_taps.index(tap) for tap in setting.taps]
        return self._follow(
            pair.target, pair.drafter, [states[:, columns] for states in self._states]
        )

    @torch.inference_mode()
    def _follow(self, target: ModelRunner, drafter: Drafter, states: list[Tensor]) -> Score | None:
        depth = min(_DEPTH, drafter.block or _DEPTH)
        wholes = [(prompt + answer)[: drafter.max_length] for prompt, answer in self._texts]
        active = [
            SeqState(prompt + answer[:1], len(prompt) + len(answer) + depth, row=row)
            for row, (prompt, answer) in enumerate(self._texts)
        ]
        drafter.start(cache := target.new_cache([]), depth)
        for sequence in active:
            drafter.admit(sequence)
        drafter.observe(active, [states[s.row][: len(s.tokens) - 1] for s in active if states])
        accepted, drafted, wanted = [], [], []
        while active := [s for s in active if len(s.tokens) + depth <= len(wholes[s.row])]:
            if drafter.reads_targets_cache:
                target.read_on(cache, {s.row: s.tokens[:-1] for s in active})
            proposal = drafter.propose(active, [depth] * len(active))
            for sequence, own in zip(active, proposal.tokens.tolist(), strict=True):
                right = wholes[sequence.row][len(sequence.tokens) :][:depth]
                accepted.append(sum(takewhile(bool, map(int.__eq__, own, right))))
                drafted.append(own[0])
                wanted += sequence.extend(right[:1])
            drafter.observe(
                active, [states[s.row][len(s.tokens) - 2][None] for s in active if states]
            )
        if len(accepted) < 2:
            return None
        return Score(torch.tensor(self._config.ranks.broadcast(accepted)).double(), drafted, wanted)


def modules_of(pair: Pair) -> list[Any]:
    """The drafter's. Only MTP has several."""
    drafter = pair.draft_model
    return list(drafter) if isinstance(drafter, nn.ModuleList) else [drafter]


def climb(trials: Trials, score: Score) -> Iterator[tuple[Setting, Score]]:
    """Each change that is accepted more than the last, since mistakes come together."""
    setting = trials.given
    while True:
        scored = [(each, own) for each in trials.neighbours(setting) if (own := trials.score(each))]
        if not (better := [pair for pair in scored if pair[1].beats(score)]):
            return
        setting, score = max(better, key=lambda pair: pair[1].length)
        yield setting, score
