"""When a graph with collectives first runs, its ranks make sure that they compiled the same."""

import hashlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from specfx.errors import VerificationError
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.parallel.digests import digest_of, digest_on_host, sampled_digest_of
from specfx.parallel.ledger import Rendezvous, next_epoch
from specfx.parallel.openings import Opening
from specfx.passes.outline import Line, Step
from specfx.passes.verify import first_difference


class PeerFailed(Exception):
    """Another rank could not compile. Raised before the graph has done anything."""


@dataclass(frozen=True)
class ShardingRequirements:
    """What a sequence-parallel variant needs to be the same on every rank."""

    choices: list[str]  # of a variant, by the token count
    collectives: list[str]
    program: list[Line]  # how each gathered value is computed
    spelling: str  # the same as the model spells it, which sizes and strides do not change
    inputs: Mapping[str, int]  # by name, their index

    def notes(self, inputs: Sequence[Any]) -> dict[str, str]:
        """For every call. Only the first reads all of a large weight, or waits for a device."""
        values = {name: torch.as_tensor(inputs[index]) for name, index in self.inputs.items()}
        return {
            f"{name}, which should be replicated": (
                sampled_digest_of(value)
                if isinstance(value, nn.Parameter) and value.is_cpu
                else digest_on_host(value)
            )
            for name, value in values.items()
        }


@dataclass(frozen=True)
class GraphSummary:
    """What one rank compiled. After a graph break, a graph is only a part of its call."""

    group: Group
    collectives: list[Step]
    starts_call: bool
    ends_call: bool
    requirements: ShardingRequirements | None
    opening: Opening = field(default_factory=Opening)
    fusions: Sequence[str] = ()

    @cached_property
    def key(self) -> str:
        """The same for a rank's later graphs of the same code."""
        plain, sp = [(step.kind, step.dtype) for step in self.collectives], self.requirements
        sharded = sp and (sp.choices, sp.collectives, sp.spelling, sorted(sp.inputs))
        return repr((plain, sharded, self.fusions))


class Agreement:
    """Compares one model's graphs across ranks. After a difference, all stay with plain graphs."""

    def __init__(self, group: Group | None = None, all_compile: bool = False) -> None:
        self.group = group  # None until some graph or weight has shown it
        self.objection: str | None = None
        self._agreed: set[str] = set()
        self.all_compile = all_compile
        self._meets_eager_ranks = True  # as far as the graphs that have run show

    @property
    def is_settled(self) -> bool:
        return bool(self._agreed)

    @property
    def concerns_others(self) -> bool:
        alone = self.group is None or self.group.size == 1 or self.group.is_fake
        return not alone and self.objection is None

    @contextmanager
    def first_call(
        self, summary: GraphSummary, inputs: Sequence[Any], will_shard: bool
    ) -> Iterator[None]:
        """A call that can also meet eager ranks need not insist that the others come."""
        self.group, opening = summary.group, summary.opening
        # The steps of a Speculator on devices make no offers.
        makes_offers = opening.is_on_channel and not (opening.is_on_device and self.all_compile)
        self._meets_eager_ranks &= makes_offers
        if not self.concerns_others or summary.key in self._agreed:
            yield
            return
        rendezvous = _post(summary, inputs)
        are_all_coming = self.all_compile and not (self.is_settled and makes_offers)
        insists = are_all_coming or (will_shard and not makes_offers)
        if entries := rendezvous.wait() if insists else rendezvous.wait_briefly():
            self._compare(summary, entries)
            yield
            return
        try:
            yield
            # Once the graph's collectives are through, every rank has passed this point.
            if not summary.group.has_gloo:
                torch.accelerator.synchronize()
        finally:
            entries = rendezvous.leave()
        if entries is None:
            self.objection = f"rank {rendezvous.missing[0]} runs this code without specfx"
        else:
            with suppress(PeerFailed):
                self._compare(summary, entries)

    def _compare(self, summary: GraphSummary, entries: list[Any]) -> None:
        is_clean = False
        try:
            self.objection = _objection(entries)
            is_clean = self.objection is None
        except PeerFailed as failure:
            self.objection = str(failure)
            raise
        finally:
            if not is_clean:
                next_epoch(summary.group)
        self._agreed.add(summary.key)

    def tell_of_failure(self, cause: str) -> None:
        """The others do what their `on_error` says."""
        self._withdraw("failure", f"failed to compile ({cause})")

    def tell_of_turning_eager(self, cause: str) -> None:
        """The others stay with plain graphs. If it is too late for that, this changes nothing."""
        if self._meets_eager_ranks or not self.is_settled:
            self._withdraw("eager", f"runs eagerly ({cause})")

    def _withdraw(self, manner: str, words: str) -> None:
        """Wait until the others can know that this rank has no compiled graph."""
        if not (self.group and self.concerns_others):
            return
        objection = f"rank {self.group.rank} {words}"
        if self.is_settled and self._meets_eager_ranks:  # the others notice by its lack of offers
            self.objection = objection
            return
        rendezvous = Rendezvous(self.group, uuid.uuid4().hex, {manner: objection})
        # In a sharded model's own call the others may be eager, and will hear of an error anyway.
        if self.all_compile or not channel_of(self.group).is_in_call:
            entries = rendezvous.wait()
        elif not (entries := rendezvous.wait_briefly() or rendezvous.leave() or []):
            self.objection = objection
        if any("plain" in entry for entry in entries):
            self.objection = objection
            next_epoch(self.group)


def _post(summary: GraphSummary, inputs: Sequence[Any]) -> Rendezvous:
    sp = summary.requirements
    values = {name: inputs[index] for name, index in (sp.inputs if sp else {}).items()}
    digests = {name: digest_of(torch.as_tensor(value)) for name, value in values.items()}
    # With its weights in the key, another model of the same shape is checked too.
    weights = [digests[name] for name, value in values.items() if isinstance(value, nn.Parameter)]
    entry = {
        "plain": [astuple(step) for step in summary.collectives],
        "starts_call": summary.starts_call,
        "ends_call": summary.ends_call,
        "sharded": sp and [sp.choices, sp.collectives],
        "fusions": list(summary.fusions),
        "program": sp.program if sp else [],
        "digests": digests,
    }
    key = hashlib.sha256(repr((summary.key, weights)).encode()).hexdigest()
    return Rendezvous(summary.group, key, entry)


def _objection(entries: list[Any]) -> str | None:
    """Why sequence parallelism must be off. Every rank finds the same, from the same entries."""
    for entry in entries:
        if "failure" in entry:
            raise PeerFailed(entry["failure"])
    for entry in entries:
        if "eager" in entry:
            return str(entry["eager"])

    plain = [[Step(*step) for step in entry["plain"]] for entry in entries]
    if all(entry["starts_call"] for entry in entries):
        cut_short = (
            len(s) for s, each in zip(plain, entries, strict=True) if not each["ends_call"]
        )
        end = min(cut_short, default=None)
        if difference := first_difference([steps[:end] for steps in plain]):
            raise VerificationError(difference)
    if first_difference(plain):
        return "the ranks' graphs break at different places"
    if any(entry["sharded"] != entries[0]["sharded"] for entry in entries):
        return "the ranks would shard differently; give them the same options"
    if any(entry["fusions"] != entries[0]["fusions"] for entry in entries):
        return "the ranks' biases or slices differ, where a matmul is fused with its collective"

    for lines in zip_longest(*(entry["program"] for entry in entries)):
        if len({line and line[0] for line in lines}) > 1:
            text, source = next(filter(None, lines))
            return f"the ranks would treat tokens differently: only some run {text} ({source})"
    for name in entries[0]["digests"]:
        if len({entry["digests"].get(name) for entry in entries}) > 1:
            raise VerificationError(
                f"{name} should be replicated, but differs between the ranks; make it equal on "
                "all of them, or do not declare it in `replicated`"
            )
    return None
