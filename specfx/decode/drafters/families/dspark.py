"""DSpark: DFlash, with a bias from the token before each draft, and a confidence in that draft."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from specfx.decode.drafters.families import dflash
from specfx.decode.drafters.family import Family, Hints
from specfx.decode.drafters.head_files.metadata import HeadMetadata
from specfx.decode.drafters.head_files.settings import MAX_RANK, Settings
from specfx.decode.drafters.networks import HeadArgs, Walk, WalkingHead, scaled
from specfx.decode.drafters.walk import WalkingDrafter
from specfx.errors import ArgumentError

_KINDS = ("vanilla", "gated", "rnn")


class MarkovSettings(NamedTuple):
    rank: int  # 0 is no bias
    kind: str
    is_confident: bool
    confidence_reads_token: bool
    confidence_has_bias: bool


class DSparkHead(dflash.DFlashHead, WalkingHead):
    def __init__(self, args: HeadArgs, markov: MarkovSettings, **rest: Any) -> None:
        super().__init__(args, **rest)
        self._markov, self.is_confident = markov, markov.is_confident
        width, rank = args.config.hidden_size, markov.rank
        self.markov_head, self.confidence_head = nn.ModuleDict(), nn.ModuleDict()
        if rank:
            table = nn.Embedding(args.config.vocab_size, rank, dtype=args.dtype)
            self.markov_head["markov_w1"] = table
            self.markov_head["markov_w2"] = self.new_linear(rank, args.draft_vocabulary)
        if rank and markov.kind == "gated":
            self.markov_head["gate_proj"] = self.new_linear(width + rank, rank, bias=True)
        if rank and markov.kind == "rnn":
            self.markov_head["joint_proj"] = self.new_linear(2 * rank + width, 3 * rank, bias=True)
            self.memory_features = rank
        if markov.is_confident:
            inputs = width + rank * markov.confidence_reads_token
            self.confidence_head["proj"] = self.new_linear(inputs, 1, markov.confidence_has_bias)

    def results(self, states: Tensor) -> tuple[Tensor, ...]:
        return self.adjusted(self.lm_head(states)), states

    def walk(self, previous: Tensor, logits: Tensor, states: Tensor, memory: Tensor) -> Walk:
        markov, features = self._markov, states
        if markov.rank:
            token = self.markov_head["markov_w1"](previous)
            both = torch.cat([states, token], -1)
            features = both if markov.confidence_reads_token else states
            if markov.kind == "gated":
                token = token * self.markov_head["gate_proj"](both).sigmoid()
            elif markov.kind == "rnn":
                joint = self.markov_head["joint_proj"](torch.cat([memory, token, states], -1))
                gate, candidate, output = joint.chunk(3, -1)
                memory, token = torch.lerp(candidate.tanh(), memory, gate.sigmoid()), output.tanh()
            logits = logits + scaled(self.markov_head["markov_w2"](token), self.logit_scale)
        confidence = None
        if markov.is_confident:
            confidence = self.confidence_head["proj"](features).float().sigmoid()[:, 0]
        return Walk(self.in_target_ids(logits), memory, confidence)


def _arguments(found: HeadMetadata, own: Settings, _: Any) -> dict[str, Any]:
    """speculators and vLLM differ in what the confidence reads by default."""
    if (kind := own.text("markov_head_type", _KINDS[0])) not in _KINDS:
        raise ArgumentError(f"its markov_head_type is {kind!r:.60}, not one of {', '.join(_KINDS)}")
    markov = MarkovSettings(
        own.integer("markov_rank", 256, least=0, most=MAX_RANK),
        kind,
        own.flag("enable_confidence_head", found.has("confidence_head.")),
        own.flag("confidence_head_with_markov", "speculators_model_type" in own),
        found.has("confidence_head.proj.bias"),
    )
    return {"markov": markov}


def _variant() -> dflash.Variant:
    return dflash.Variant(DSPARK, _arguments, samples_from_anchor=True)


DSPARK: Family = replace(
    dflash.DFLASH,
    name="dspark",
    detect=lambda found: found.has("markov_head.") or found.has("confidence_head."),
    read=lambda found: dflash.read_zlab(found, _variant()),
    network=DSparkHead,
    drafter=WalkingDrafter,
    hints=Hints(("dspark",), tensors=("markov_head.markov_w1.weight",)),
    read_speculators=lambda found: dflash.read_speculators(found, _variant()),
)
