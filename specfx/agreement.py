"""Before a graph with collectives first runs, its ranks make sure that they compiled the same."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from torch import nn

from specfx.ir.errors import VerificationError
from specfx.ir.groups import Group
from specfx.parallel.ledger import Ledger
from specfx.parallel.sketches import differ, sketch_of
from specfx.passes.outline import Step
from specfx.passes.verify import first_difference


class PeerFailed(Exception):
    """Another rank could not compile. Raised before the graph has done anything."""


@dataclass(frozen=True)
class Claim:
    """What one rank compiled. All but the first three are about the sequence-parallel variant."""

    group: Group
    plain: list[Step]
    ends_at_break: bool
    threshold: int | None
    sharded: list[Step]
    constants: Mapping[str, str | None]  # the ops that it relies on, and their source lines
    code: list[str]  # the same, as the model spells them
    replicated: Mapping[str, int]  # the inputs that it relies on: by name, their index

    @property
    def key(self) -> str:
        """Leaves out sizes and strides, in which a rank's later graph may differ."""
        sequences = [[(step.kind, step.dtype) for step in s] for s in (self.plain, self.sharded)]
        relied_on = self.code, sorted(self.replicated)
        return repr((sequences, self.threshold, relied_on))


class Agreement:
    """For the graphs of one model. Once its ranks have differed, all stay with plain graphs."""

    def __init__(self, group: Group | None = None) -> None:
        self.group = group  # None until some graph or weight has shown it
        self.objection: str | None = None
        self._agreed: set[str] = set()

    @property
    def is_settled(self) -> bool:
        return bool(self._agreed)

    @property
    def concerns_others(self) -> bool:
        alone = self.group is None or self.group.size == 1 or self.group.is_fake
        return not alone and self.objection is None

    def reach(self, claim: Claim, inputs: Sequence[Any]) -> None:
        self.group = claim.group
        if not self.concerns_others or claim.key in self._agreed:
            return
        tensors = {name: inputs[index] for name, index in claim.replicated.items()}
        sketches = {name: sketch_of(tensor) for name, tensor in tensors.items()}
        # With its weights in the key, another model of the same shape is checked too.
        weights = [sketches[name] for name, t in tensors.items() if isinstance(t, nn.Parameter)]
        entry = {
            "plain": [astuple(step) for step in claim.plain],
            "ends_at_break": claim.ends_at_break,
            "sharded": [claim.threshold, [step.kind for step in claim.sharded]],
            "constants": claim.constants,
            "sketches": sketches,
        }
        ledger = Ledger(claim.group)
        key = hashlib.sha256(repr((claim.key, weights)).encode()).hexdigest()
        entries = ledger.compare(key, entry)
        try:
            self.objection = _objection(entries)
        except PeerFailed as failure:
            self.objection = str(failure)
            raise
        except VerificationError:
            ledger.turn_page()
            raise
        finally:
            if self.objection:
                ledger.turn_page()
        self._agreed.add(claim.key)

    def tell_of_failure(self, cause: str) -> None:
        """Wait until the others know that this rank has no compiled graph."""
        if self.group and self.concerns_others:
            ledger = Ledger(self.group)
            entries = ledger.compare(uuid.uuid4().hex, {"failure": cause})
            if not all("failure" in entry for entry in entries):
                self.objection = f"rank {self.group.rank} failed to compile ({cause})"
                ledger.turn_page()


def _objection(entries: list[Any]) -> str | None:
    """Why sequence parallelism must be off. Every rank finds the same, from the same entries."""
    for rank, entry in enumerate(entries):
        if "failure" in entry:
            raise PeerFailed(f"rank {rank} failed to compile ({entry['failure']})")

    plain = [[Step(*step) for step in entry["plain"]] for entry in entries]
    # After a graph break, more collectives may follow.
    cut_short = [len(s) for s, entry in zip(plain, entries, strict=True) if entry["ends_at_break"]]
    if difference := first_difference([steps[: min(cut_short, default=None)] for steps in plain]):
        raise VerificationError(difference)
    if len(set(map(len, plain))) > 1:
        return "the ranks' graphs break at different places"
    if any(entry["sharded"] != entries[0]["sharded"] for entry in entries):
        return "the ranks would shard differently; give them the same options"

    for entry in entries:
        for op, source in entry["constants"].items():
            if not all(op in other["constants"] for other in entries):
                return f"the ranks would treat tokens differently: only some run {op} ({source})"
    for name in entries[0]["sketches"]:
        if differ([entry["sketches"].get(name, [-1, 0, 0]) for entry in entries]):
            raise VerificationError(
                f"{name} should be replicated, but differs between the ranks; make it equal on "
                "all of them, or do not declare it in `replicated`"
            )
    return None
