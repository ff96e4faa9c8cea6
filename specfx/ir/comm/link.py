"""Rounds through shared memory. csrc/link.h has the protocol, which CPU kernels speak too."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_char, c_double, c_int32, c_int64, c_uint32, c_void_p
from enum import IntEnum
from pathlib import Path

from torch import Tensor

from specfx import native
from specfx.errors import RankError
from specfx.ir.comm.groups import Group
from specfx.ir.comm.rounds import Kind, Label, Round, Wire
from specfx.ir.comm.segment import Segment

SOURCES = Path(__file__).parent / "csrc"
MAX_RANKS = 128
_TEXT_BYTES = 1004


class _Phase(IntEnum):
    READY = 0
    POSTED = 1
    MET = 2
    DONE = 3


class _Outcome(IntEnum):
    ALIKE = 0
    UNLIKE = 1
    STALLED = 2
    ENDED = 3


class _Label(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("kind", "is_first", "notes", "device_work", "length")),
        ("text", c_char * _TEXT_BYTES),
    )

    @staticmethod
    def of(label: Label) -> "_Label":
        text = label.text.replace("\0", " ").encode(errors="replace")[:_TEXT_BYTES]
        return _Label(*label[:-1], len(text), text)

    def read(self) -> Label:
        text = self.text[: self.length].decode(errors="replace")
        return Label(self.kind, bool(self.is_first), self.notes, self.device_work, text)


class _Slot(ctypes.Structure):
    _fields_ = (("label", _Label), ("bytes", c_int64 * MAX_RANKS))  # and more, which C++ reads


class _Link(ctypes.Structure):
    _fields_ = (
        ("segment", c_void_p),
        ("timeout", c_double),
        *((name, c_int32) for name in ("rank", "size", "descriptor", "posted")),
        *((name, c_int32) for name in ("phase", "outcome", "peer", "agreed")),
        ("pieces", c_int64),
        ("label", _Label),
        *((name, c_int64 * (2 * MAX_RANKS)) for name in ("outgoing", "incoming")),
    )


def library() -> ctypes.CDLL:
    loaded = native.load([*native.compiler(), *native.FLAGS, "link.cpp"], [SOURCES])
    loaded.specfx_segment_bytes.restype = c_int64
    loaded.specfx_slot.restype = ctypes.POINTER(_Slot)
    return loaded


def _spans(tensors: Sequence[Tensor]) -> list[int]:
    return [number for tensor in tensors for number in (tensor.data_ptr(), tensor.nbytes)]


class SharedWire(Wire):
    """One rank's end of a segment."""

    def __init__(self, group: Group, segment: Segment) -> None:
        super().__init__(group)
        self._segment, self.library = segment, library()
        place = self.rank, self.size, segment.descriptor
        self.link = _Link(segment.address, group.timeout, *place, phase=_Phase.DONE)
        self.pointer = ctypes.pointer(self.link)

    def begin(
        self, label: Label, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], overlaps: bool
    ) -> Round:
        link = self.link
        link.outgoing[: 2 * self.size] = _spans(outgoing) or [0] * (2 * self.size)
        link.label, link.phase = _Label.of(label), _Phase.READY
        return _SharedRound(self, label, outgoing, incoming)

    def lend(self, label: Label) -> None:
        """Let kernels run the next rounds. They give each its text, and stop at an unlike one."""
        link = self.link
        link.label, link.agreed, link.outcome = _Label.of(label), 0, _Outcome.ALIKE

    def take_back(self) -> tuple[bool, Round | None]:
        """Whether the kernels agreed on any round, and the round at which they stopped."""
        link = self.link
        has_stopped = link.outcome != _Outcome.ALIKE
        stopped = _SharedRound(self, link.label.read(), (), ()) if has_stopped else None
        return link.agreed > 0, stopped

    def has_failure_waiting(self) -> bool:
        slots = (self.library.specfx_slot(self.pointer, rank, 1) for rank in range(self.size))
        return any(slot and slot.contents.label.kind >= Kind.FAILURE for slot in slots)


class _SharedRound(Round):
    def __init__(
        self, wire: SharedWire, label: Label, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> None:
        super().__init__(wire, label, incoming)
        self._shared, self._outgoing = wire, outgoing  # which C++ knows only by their addresses

    def start(self) -> None:
        self._shared.library.specfx_post(self._shared.pointer)

    def finish(self, meanwhile: Callable[[], object] | None = None) -> None:
        wire, link = self._shared, self._shared.link
        wire.library.specfx_meet(wire.pointer)
        if link.phase == _Phase.MET and link.outcome <= _Outcome.UNLIKE:
            slots = [wire.library.specfx_slot(wire.pointer, r, 0)[0] for r in range(wire.size)]
            self.labels = [slot.label.read() for slot in slots]
            if link.outcome == _Outcome.ALIKE:
                for peer in wire.peers:
                    place = self._place(peer, slots[peer].bytes[wire.rank])
                    link.incoming[2 * peer : 2 * peer + 2] = _spans([place])
                wire.library.specfx_take(wire.pointer)
        if link.outcome > _Outcome.UNLIKE:
            raise self._loss(link.outcome, link.peer)
        if meanwhile and self.has_moved_data:
            meanwhile()

    def _loss(self, outcome: int, peer: int) -> RankError:
        group = self._wire.group
        if peer == group.rank:
            return RankError(f"the other ranks have given up waiting for rank {peer}")
        return (group.lost if outcome == _Outcome.ENDED else group.stalled)(
            f"rank {peer}", self.during
        )
