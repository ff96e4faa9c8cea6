"""Which of its target's weights a drafter borrows, and the one routine that binds them."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from torch import Tensor, nn

from specfx.backend.compiled import unwrapped
from specfx.decode.drafters import parts
from specfx.decode.drafters.families import FAMILIES
from specfx.decode.drafters.family import Contract
from specfx.decode.drafters.parts import EMBEDDING, HEAD, Part
from specfx.decode.steps.taps import Tap
from specfx.errors import ArgumentError, check_choice, suggest
from specfx.ir.comm.groups import Group
from specfx.parallel.communicator import communicator_for
from specfx.parallel.meshes import group_name
from specfx.parallel.replication import sharding_group

_log = logging.getLogger("specfx")


@dataclass(frozen=True)
class Binding:
    """The decision about the drafter's part of this name."""

    name: str
    action: Literal["borrowed", "kept", "skipped"]
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.action}, since {self.reason}"


@dataclass(frozen=True)
class Wiring:
    """How a head is connected to its target. `guesses` says what its checkpoint left open."""

    kind: str  # its family, such as "eagle3" or "mtp"
    layout: str  # its checkpoint's format
    taps: tuple[Tap, ...]
    flags: Mapping[str, bool]
    guesses: tuple[str, ...]
    bindings: tuple[Binding, ...]

    def __str__(self) -> str:
        flags = ", ".join(name for name, is_on in self.flags.items() if is_on) or "none"
        title = f"{self.kind} head, {self.layout} layout; taps {list(self.taps)}; flags: {flags}"
        return "\n  ".join([title, *self.guesses, *map(str, self.bindings)])


class _Finding(Enum):
    """One rank's view of a part. Where ranks differ, the one that comes later here decides."""

    ABSENT = "borrowed", "the drafter has none of its own"
    IDENTICAL = "borrowed", "the drafter's was identical to the target's"
    BUFFER = "borrowed", "the target fills it, and the drafter reads it"
    NO_BUFFER = "skipped", "the target has none"
    NOT_LAST = "skipped", "a drafter runs on the last pipeline stage"
    OTHER_STAGE = "kept", "the target's is on the first pipeline stage"
    NO_LENDER = "kept", "the target has none that is loaded"
    OTHER_SHAPE = "kept", "its shape differs from the target's"
    OTHER_DTYPE = "kept", "its dtype differs from the target's"
    DISTINCT = "kept", "its values differ from the target's"


@dataclass(frozen=True)
class _Position:
    group: Group | None
    stage: int
    num_stages: int


def bind_weights(
    drafter: nn.Module,
    target: nn.Module,
    contract: str | Contract,
    *,
    missing: Collection[str] = (),
    target_missing: Collection[str] = (),
    mesh: Any = None,
    stage: int = 0,
    num_stages: int = 1,
) -> list[Binding]:
    """Give `drafter` those weights of `target` that it lacks or has a copy of, and say why.

    `contract` is "eagle", "eagle3", "mtp", "dflash" or a `Contract`. `missing` and `target_missing`
    name the weights that the checkpoints did not fill, as `load_state_dict` lists them; one on the
    meta device counts too. Every rank of `mesh` must call this, and all decide alike. After an
    error, nothing has changed. docs/drafters.md has the rules.
    """
    drafter, target = unwrapped(drafter), unwrapped(target)
    group = Group(group_name(mesh)) if mesh is not None else sharding_group(target)
    group = group or sharding_group(drafter)
    ranks = communicator_for(group)
    with ranks.together():
        _check_arguments(drafter, target, stage, num_stages)
        missing = _unfilled("missing", missing, drafter)
        target_missing = _unfilled("target_missing", target_missing, target)
        checked, place = _contract_of(contract), _Position(group, stage, num_stages)
        pairs = list(_pairs(drafter, target, checked, missing, target_missing))
        _check_covered(missing, [part.name for part, _ in pairs])
        own = {part.name: _examine(part, theirs, checked, place) for part, theirs in pairs}
    by_rank = ranks.all_gather_object(own)
    if any(list(each) != list(own) for each in by_rank):
        raise ArgumentError("the ranks' drafters do not have the same parts to bind")
    bindings = [_decide(name, [each[name] for each in by_rank]) for name in own]
    for (part, theirs), binding in zip(pairs, bindings, strict=True):
        if binding.action == "borrowed":
            part.borrow(theirs)
        if group is None or group.rank == 0:
            _log.info("%s", binding)
    return bindings


def _pairs(
    drafter: nn.Module,
    target: nn.Module,
    contract: Contract,
    missing: Collection[str],
    target_missing: Collection[str],
) -> Iterator[tuple[Part, Part]]:
    """Each part that the contract names, with the target's."""
    if contract.embedding:
        yield parts.find(drafter, EMBEDDING, missing), parts.find(target, EMBEDDING, target_missing)
    inner = list(parts.layer_heads(drafter, missing)) if contract.layer_heads else []
    outer = parts.find(drafter, HEAD, missing)
    has_outer = contract.head and (outer.is_declared or not inner)
    for head in [outer, *inner] if has_outer else inner:
        yield head, parts.find(target, HEAD, target_missing)
    if contract.index_buffer:
        theirs = parts.index_buffers(target)
        filled = next((part for part in theirs if isinstance(part.value, Tensor)), theirs[0])
        yield from ((part, filled) for part in parts.index_buffers(drafter))


def _examine(own: Part, theirs: Part, contract: Contract, place: _Position) -> _Finding:
    if place.stage < place.num_stages - 1:
        return _Finding.NOT_LAST
    if own.role == parts.INDEX_BUFFER:
        return _Finding.BUFFER if isinstance(theirs.value, Tensor) else _Finding.NO_BUFFER
    is_staged = place.num_stages > 1
    if is_staged and own.role == EMBEDDING and not contract.needs_replica:
        if own.is_loaded:
            return _Finding.OTHER_STAGE
        raise ArgumentError(
            f"{own.name}.weight is missing: with pipeline stages the target's embedding is on the "
            "first, so the drafter must load its own"
        )
    if own.is_loaded:
        return _compare(own, theirs, place.group) if theirs.is_loaded else _Finding.NO_LENDER

    cause = f"{own.name}.weight is missing, and the target's {own.role}"
    where = " on the last pipeline stage" if is_staged else ""
    if not theirs.has_weight:
        raise ArgumentError(f"{cause} is missing{where} too")
    if not theirs.is_loaded:
        raise ArgumentError(f"{cause}{where}, {theirs.name}.weight, was never loaded")
    if own.has_weight and not own.fits(theirs):
        raise ArgumentError(f"{cause} is {theirs.whole_shape}, not {own.whole_shape}")
    return _Finding.ABSENT


def _compare(own: Part, theirs: Part, group: Group | None) -> _Finding:
    if not own.fits(theirs):
        return _Finding.OTHER_SHAPE
    if own.value.weight.dtype != theirs.value.weight.dtype:
        return _Finding.OTHER_DTYPE
    return _Finding.IDENTICAL if own.equals(theirs, group) else _Finding.DISTINCT


def _decide(name: str, findings: list[_Finding]) -> Binding:
    finding = max(findings, key=list(_Finding).index)
    action: Any = finding.value[0]
    reason, rank = finding.value[1], findings.index(finding)
    if action != "borrowed" and _Finding.ABSENT in findings:
        raise ArgumentError(
            f"{name}.weight is missing on rank {findings.index(_Finding.ABSENT)}, but rank {rank} "
            f"cannot borrow the target's, since {reason}"
        )
    return Binding(name, action, f"{reason} on rank {rank}" if len(set(findings)) > 1 else reason)


def _contract_of(given: Any) -> Contract:
    if isinstance(given, Contract):
        return given
    check_choice("contract", given, sorted(FAMILIES))
    return FAMILIES[given].contract


def _unfilled(argument: str, names: Any, model: nn.Module) -> list[str]:
    """Those of `names` that were not loaded through a weight that they are tied to."""
    if isinstance(names, str) or not isinstance(names, Collection):
        raise ArgumentError(f"{argument} must be a list of names, not {names!r}")
    known = model.state_dict(keep_vars=True) if names else {}
    if unknown := [name for name in names if name not in known]:
        advice = suggest(unknown[0], known)
        raise ArgumentError(f"{argument} names {unknown[0]!r}, which is no weight; {advice:.200}")
    filled = {id(tensor) for name, tensor in known.items() if name not in names}
    return [name for name in names if id(known[name]) not in filled]


def _check_covered(missing: Collection[str], covered: list[str]) -> None:
    for name in missing:
        if not any(f"{name}.".startswith(f"{part}.") for part in covered):
            raise ArgumentError(
                f"{name} is missing, and the contract lends only {', '.join(covered)}"
            )


def _check_arguments(drafter: Any, target: Any, stage: Any, num_stages: Any) -> None:
    for role, model in (("drafter", drafter), ("target", target)):
        if not isinstance(model, nn.Module):
            raise ArgumentError(f"the {role} must be a module, not {type(model).__name__}")
    if type(stage) is not int or type(num_stages) is not int or not 0 <= stage < num_stages:
        raise ArgumentError(f"there is no stage {stage!r} among {num_stages!r}, counting from 0")
