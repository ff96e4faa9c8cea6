"""Keep the ranks of a group in step on their hosts, whatever one of them does alone.

Ranks that send different things all see so in the same round, and all raise. A rank that fails in
a call sends one frame that says so, which takes the place of whatever the others expect next.
Either way every rank has left the call, and the next call starts afresh.

A channel starts on gloo, and moves to shared memory after its first exchange, if it can.
"""

import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from specfx.errors import ArgumentError, MismatchError, RankError, SpecfxError, summarise
from specfx.ir.comm.gloo import GlooWire, has_failed
from specfx.ir.comm.groups import Group
from specfx.ir.comm.link import SharedWire
from specfx.ir.comm.rounds import Kind, Label, Round, Wire
from specfx.ir.comm.sharing import shared_wire

_Result = TypeVar("_Result")

_CHOOSING, _CHOSEN = "the search for shared memory", "the choice of a wire"


class Channel:
    """One group's. It runs on the hosts, and never waits for a device."""

    def __init__(self, group: Group) -> None:
        self._group, self._rank, self._timeout = group, group.rank, group.timeout
        self._wire: Wire | None = None
        self._found: SharedWire | str | None = None  # by the search, until all know its end
        self.why_gloo: str | None = None  # once the search has ended without shared memory
        self._lock = threading.RLock()
        self._round: Round | None = None  # that is not finished
        self._rounds = self._depth = self._device_work = 0
        self._notes: dict[str, str] = {}
        self._floor = 0  # the depth at which the program's own code runs
        self._is_first = False  # nothing has been exchanged in the outermost call
        self._is_opening = False  # nor in the latest that the program made
        self._is_on_device = False  # this call began with a check on the host, so it ends with one
        self._has_ended = False  # every rank knows that this call has failed
        self._breakage: str | None = None
        self._voucher: int | None = None  # the thread whose call has checked what inner ones get

    @contextmanager
    def call(
        self, *, begins: bool = True, vouches: bool = False, always_tells: bool = False
    ) -> Iterator[None]:
        """A block that all ranks run. If it fails here, it fails on those that still need this one.

        Other threads wait. An inner block's error may yet be handled, so as a rule only the
        outermost tells of it. One that resumes a call, as after a graph break, does not begin it.
        """
        with self._turn():
            depth, voucher = self._depth, self._voucher
            is_programs = depth == self._floor
            try:
                if not depth:
                    self._is_first, self._device_work = begins, 0
                if is_programs:
                    self._is_opening, self._is_on_device = begins, False
                self._depth, self._has_ended = depth + 1, False
                if vouches:
                    self._voucher = threading.get_ident()
                yield
                if is_programs and self._is_on_device:
                    self.barrier("the end of a call")
            except BaseException as error:
                if always_tells or not depth:
                    self._tell_of(error)
                raise
            finally:
                self._depth, self._voucher = depth, voucher
                if is_programs:
                    self._is_opening, self._notes = False, {}

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """Within a call, around the program's own code, whose calls are each checked afresh."""
        before = self._floor, self._voucher, self._is_on_device
        try:
            self._floor, self._voucher = self._depth, None
            yield
        finally:
            self._floor, self._voucher, self._is_on_device = before

    @property
    def is_vouched_for(self) -> bool:
        return self._voucher == threading.get_ident()

    @property
    def is_in_call(self) -> bool:
        return self._depth > 0

    @property
    def shares_memory(self) -> bool:
        return isinstance(self._wire, SharedWire)

    def note(self, notes: Mapping[str, str]) -> None:
        """The next exchange fails if another rank has noted another value under the same name."""
        self._notes = self._notes | dict(notes)

    def note_unless_vouched_for(self, notes: Callable[[], Mapping[str, str]]) -> None:
        with self._turn():
            if not self.is_vouched_for:
                self.note(notes())

    def exchange(
        self,
        what: str,
        outgoing: Sequence[Tensor],
        incoming: Sequence[Tensor],
        meanwhile: Callable[[], object] | None = None,
    ) -> None:
        """Send each rank a tensor, and fill one from each. `what` must be the same on all.

        `meanwhile` runs while the tensors are on their way. All ranks give one, or none does.
        """
        self._joint_round(what, outgoing, incoming, meanwhile).check_all_placed()

    def barrier(self, what: str) -> None:
        self._joint_round(what, (), ())

    def all_gather_object(self, value: Any, what: str) -> list[Any]:
        return self._gather_objects(self._joint_round, what, value)

    def offer(self, what: str) -> bool:
        """Whether all ranks offer the same now. Those that offer nothing do not notice."""
        with self._turn():
            return self._attempt(Kind.OFFER, what, (), ()).is_agreed

    def lend(self, run: Callable[[Any], _Result]) -> _Result:
        """Let kernels exchange through shared memory. `run` takes a pointer to this rank's link.

        They stop at a round whose labels differ. Unless that is an error, `run` is called again,
        and must go on with that round.
        """
        with self._turn():
            if not (self.shares_memory or self.why_gloo):  # a new group with an old one's name
                self.barrier("the first call on a group")
            if not isinstance(wire := self._wire, SharedWire):
                raise RankError(f"the model was compiled for shared memory, but {self.why_gloo}")
            while True:
                wire.lend(self._next_label(Kind.DATA, ""))
                try:
                    result = run(wire.pointer)
                finally:
                    has_agreed, self._round = wire.take_back()
                    if has_agreed:
                        self._note_agreement()
                        self._notes = {}
                if not (stopped := self._round):
                    return result
                self._finish()
                self._settle_notes(stopped)

    def can_offer(self, on_device: bool) -> bool:
        """Ranks that compute on devices meet on the host only as a call begins."""
        return self._is_opening or not on_device

    def before_device_work(self) -> None:
        """A device's collectives check nothing, so the hosts compare their notes before them."""
        if self._is_opening:
            self.barrier("the start of a call")
            self.expect_device_work()
        self.count_device_work()

    def expect_device_work(self) -> None:
        self._is_on_device = True

    def count_device_work(self) -> None:
        self._device_work += self.is_in_call

    def has_failure_waiting(self) -> bool:
        """For a rank that is waiting elsewhere. An offer will then raise the failure."""
        return self._wire.has_failure_waiting() if self._wire else has_failed(self._group, 1)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        rounds = self._rounds
        while not self._lock.acquire(timeout=self._timeout):
            if rounds == self._rounds:
                raise self._group.stalled("another of its own threads", "a call on the group")
            rounds = self._rounds
        try:
            yield
        finally:
            self._lock.release()

    def _joint_round(self, what: str, *data: Any) -> Round:
        with self._turn():
            agreed = self._agreed_round(what, *data)
            if not (self.shares_memory or self.why_gloo):  # now all ranks are known to be here
                gather = partial(self._gather_objects, self._agreed_round, _CHOOSING)
                self._found = shared_wire(self._group, gather)
                self._agreed_round(_CHOSEN, (), ())
        return agreed

    def _agreed_round(self, what: str, *data: Any) -> Round:
        """A round is void if it meets an offer, an earlier call's failure, or other notes."""
        while not (attempt := self._attempt(Kind.DATA, what, *data)).has_moved_data:
            pass
        return attempt

    def _gather_objects(self, run: Callable[..., Round], what: str, value: Any) -> list[Any]:
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        theirs, ranks = run(what, [own] * self._group.size, ()).unplaced, range(self._group.size)
        return [pickle.loads(theirs[r].numpy().data) if r in theirs else value for r in ranks]

    def _attempt(
        self,
        kind: Kind,
        what: str,
        outgoing: Sequence[Tensor],
        incoming: Sequence[Tensor],
        meanwhile: Callable[[], object] | None = None,
    ) -> Round:
        try:
            attempt = self._begin(kind, what, outgoing, incoming, meanwhile is not None)
            self._finish(meanwhile)
        except BaseException:
            with suppress(RankError):
                self._finish()  # after an interrupt, since the others are in the middle of it
            raise
        self._settle_notes(attempt)
        return attempt

    def _settle_notes(self, finished: Round) -> None:
        if finished.is_agreed:
            notes, self._notes = self._notes, {}
            if not finished.has_moved_data:
                what = "a comparison of inputs"
                self._compare(self._gather_objects(self._agreed_round, what, notes))

    def _next_label(self, kind: Kind, what: str) -> Label:
        self._finish()
        if self._breakage:
            raise RankError(f"{self._breakage}. The group cannot be used any more")
        notes = zlib.crc32(repr(self._notes).encode()) if self._notes else 0
        is_first = self._is_first or not self._depth  # outside any call, an exchange is its own
        self._rounds, self._has_ended = self._rounds + 1, kind >= Kind.FAILURE
        return Label(kind, is_first, notes, self._device_work, what)

    def _begin(self, kind: Kind, what: str, *data: Any) -> Round:
        label = self._next_label(kind, what)
        self._wire = self._wire or GlooWire(self._group)
        self._round = self._wire.begin(label, *data)
        return self._round

    def _finish(self, meanwhile: Callable[[], object] | None = None) -> None:
        if not (current := self._round):
            return
        try:
            current.finish(meanwhile)
        except RankError as lost:
            self._round, self._breakage = None, str(lost)
            raise
        error = _verdict(current, self._rank)
        if current.label.kind < Kind.FAILURE and current.is_agreed:
            self._note_agreement()
            if current.label.text == _CHOSEN:  # here, so that no interrupt leaves a rank behind
                self._take_up(self._found)
        elif _devices_are_out_of_step(current):
            self._breakage = "a call ended on some ranks while others had launched collectives"
            self._group.abort()  # or a device would wait for ever
        self._round, self._has_ended = None, self._has_ended or error is not None
        if error:
            raise error

    def _note_agreement(self) -> None:
        self._is_first, self._is_opening, self._device_work = False, False, 0

    def _take_up(self, found: SharedWire | str | None) -> None:
        if isinstance(found, SharedWire):
            self._wire = found
        else:
            self.why_gloo = found

    def _compare(self, notes: list[dict[str, str]]) -> None:
        first: dict[str, tuple[int, str]] = {}
        for rank, own in enumerate(notes):
            for name, value in own.items():
                other, theirs = first.setdefault(name, (rank, value))
                if theirs != value:
                    self._has_ended = True
                    raise MismatchError(
                        f"every rank needs the same {name}, but rank {other} has {theirs} and "
                        f"rank {rank} has {value}"
                    )

    def _tell_of(self, error: BaseException) -> None:
        """Without waiting: the others may have finished the call, and never look."""
        kind = Kind.BAD_ARGUMENT if isinstance(error, ArgumentError) else Kind.FAILURE
        cause = str(error) if isinstance(error, SpecfxError) else summarise(error)
        with suppress(RuntimeError):  # a lost connection says as much
            if not self._has_ended:
                self._finish()
            if not self._has_ended:
                self._begin(kind, cause, (), (), False).start()


def _verdict(finished: Round, me: int) -> RankError | None:
    labels = finished.labels
    failures = {rank: label for rank, label in enumerate(labels) if label.kind >= Kind.FAILURE}
    if failures:
        others = [label for label in labels if label.kind < Kind.FAILURE]
        # A rank that failed after a call's last exchange has no bearing on the next call.
        if all(label.is_first for label in others) and any(label.is_first for label in labels):
            failures = {rank: label for rank, label in failures.items() if label.is_first}
        if not failures or me in failures:
            return None
        rank, label = min(failures.items())
        kind = MismatchError if label.kind == Kind.BAD_ARGUMENT else RankError
        return kind(f"on rank {rank}: {label.text}")
    if finished.is_agreed or any(label.kind == Kind.OFFER for label in labels):
        return None
    rank = next(rank for rank, label in enumerate(labels) if label.text != labels[0].text)
    return MismatchError(
        f"the ranks differ: rank 0 came to {labels[0].text}, and rank {rank} to "
        f"{labels[rank].text}. Every rank must make the same calls, in the same order"
    )


def _devices_are_out_of_step(failed: Round) -> bool:
    """Unless none had launched anything, or all failed alike at the same point."""
    counts = {label.device_work for label in failed.labels}
    return counts != {0} and not (len(counts) == 1 and failed.is_agreed)


_channels: WeakKeyDictionary[Any, Channel] = WeakKeyDictionary()


def channel_of(group: Group) -> Channel:
    handle = group.handle
    return _channels.get(handle) or _channels.setdefault(handle, Channel(group))
