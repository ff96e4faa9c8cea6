"""Bind a plan to the addresses of a call's inputs, having checked that it fits them."""

from array import array
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor

from specfx.lowering.cpu.int8 import Copies
from specfx.lowering.cpu.plan import Plan, Planner
from specfx.lowering.cpu.signatures import same_kind_as
from specfx.lowering.memory import require_memory
from specfx.lowering.pins import Pins, current_pins

_MAX_PLANS = 64

_shape_and_kind = attrgetter("shape", "dtype", "is_cpu")


class Binding(NamedTuple):
    plan: Plan
    addresses: "array[int]"  # of the inputs
    copies: Copies | None


class Binder:
    """Reads all but pinned addresses at each call, so weights can change and threads share it."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._plans: dict[tuple[Any, ...], Plan] = {}
        # The key of a small model's plan takes a tenth of its step to spell out.
        self._latest: dict[tuple[Any, ...], tuple[Callable[..., bool], Plan]] = {}
        self._copies: Copies | None = None

    def __call__(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Binding:
        if (pins := current_pins()) is None:
            return self._checking_all(tensors, numbers)
        if not ((pinned := pins.notes.get(self)) and pinned.are_among(tensors)):
            pinned = pins.notes[self] = _Pinned(pins, tensors)
        return pinned.bind(tensors, numbers, self._checking_all)

    def _checking_all(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Binding:
        plan, addresses = self._plan_for(tensors, numbers), addresses_of(tensors)
        plan.bounds.check(tensors, addresses)
        if not plan.rounded:
            return Binding(plan, addresses, None)
        copies = self._copies
        if not (copies and copies.are_current(plan.rounded, addresses)):
            copies = self._copies = Copies(plan.rounded, tensors)
        return Binding(plan, addresses, copies)

    def _plan_for(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Plan:
        # Weights too: Dynamo's guards can miss `weight.data = ...`, and some hosts drop guards.
        hint = (*numbers, tensors[0].shape)
        fits, plan = self._latest.get(hint, (None, None))
        if fits and plan and fits(*tensors):
            return plan
        if max(len(self._plans), len(self._latest)) >= _MAX_PLANS:
            self._plans.clear()  # those in use are soon made again
            self._latest.clear()
        if (plan := self._plans.get(key := _key_of(tensors, numbers))) is None:
            plan = self._plans[key] = self._planner(tensors, numbers)
        self._latest[hint] = same_kind_as(tensors), plan
        return plan


class _Pinned:
    """Those of a segment's inputs that are pinned. Only the few others need checking again."""

    def __init__(self, pins: Pins, tensors: Sequence[Tensor]) -> None:
        self._mask = [tensor in pins for tensor in tensors]
        self._tensors = [*compress(tensors, self._mask)]
        # If another thread replaces a weight meanwhile, its old memory is still there to be read.
        self._storages = [*map(Tensor.untyped_storage, self._tensors)]
        self._others = [at for at, is_pinned in enumerate(self._mask) if not is_pinned]
        self._known: dict[tuple[Any, ...], Binding] = {}

    def are_among(self, tensors: Sequence[Tensor]) -> bool:
        return all(map(is_, compress(tensors, self._mask), self._tensors))

    def bind(
        self, tensors: Sequence[Tensor], numbers: Sequence[int], in_full: Callable[..., Binding]
    ) -> Binding:
        others = [tensors[at] for at in self._others]
        if (known := self._known.get(key := _key_of(others, numbers))) is None:
            known = in_full(tensors, numbers)
            if len(self._known) >= _MAX_PLANS:
                self._known.clear()
            if all(self._mask[weight.source] for weight in known.plan.rounded):
                self._known[key] = known
            return known
        require_memory(others)
        addresses = known.addresses[:]
        for at, tensor in zip(self._others, others, strict=True):
            addresses[at] = tensor.data_ptr()
        return Binding(known.plan, addresses, known.copies)


def _key_of(tensors: Sequence[Tensor], numbers: Sequence[int]) -> tuple[Any, ...]:
    return *numbers, *map(_shape_and_kind, tensors), *map(Tensor.stride, tensors)


def addresses_of(tensors: Sequence[Tensor]) -> "array[int]":
    return array("Q", map(Tensor.data_ptr, tensors))
