"""Labelled messages over gloo, which aborts the process if one is longer than its receiver's room.

In a round, every rank sends one frame to every other. A frame has a label, and never outgrows its
inbox. So the ranks' rounds pair up whatever each is doing, and all of them see the same labels.
"""

import mmap
import struct
import sys
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import chain, repeat
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfx.errors import RankError
from specfx.ir.comm.groups import Group

_FRAMES, _BODIES = 0x5FEC, 0x5FED  # tags, which keep these apart from the program's own messages
_LABEL = struct.Struct("<QB?IIH")  # the size of the data comes first, and the text last
_LABEL_BYTES = 1024
# Data of up to this size travels in the frame. Only on Linux may a frame be shorter than its inbox.
_INLINE_BYTES = 1 << 19 if sys.platform == "linux" else 0


class Kind(IntEnum):
    DATA = 0
    OFFER = 1  # which no other rank has to take up
    FAILURE = 2
    BAD_ARGUMENT = 3


class Label(NamedTuple):
    kind: int
    is_first: bool  # of a call's frames
    notes: int  # a checksum of what else the ranks must have in common
    device_work: int  # launched since the last round
    text: str


class _Messages:
    """Python runs signal handlers only between bytecodes, and `list.extend` runs none.

    So no interrupt can lose a message, and `finish` may be called again after one.
    """

    def __init__(
        self, group: Group, incoming: Mapping[int, Tensor], outgoing: Mapping[int, Tensor], tag: int
    ) -> None:
        handle, self._group, self._peers = group.handle, group, [*incoming, *outgoing]
        self._starts = chain(
            map(handle.recv, [[each] for each in incoming.values()], incoming, repeat(tag)),
            map(handle.send, [[each] for each in outgoing.values()], outgoing, repeat(tag)),
        )
        self._started, self._finished = list[Any](), list[Any]()
        self._waits = map(methodcaller("wait"), self._started)

    def start(self, during: str) -> None:
        self._advance(self._started, self._starts, during)

    def finish(self, during: str) -> None:
        self.start(during)
        self._advance(self._finished, self._waits, during)

    def _advance(self, done: list[Any], steps: Any, during: str) -> None:
        try:
            done.extend(steps)
        except RuntimeError:
            if len(done) == len(self._peers):  # a signal handler's
                raise
            with self._group.waiting(during, self._peers[len(done)]):
                raise


class _Box:
    """Room for one frame."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(self._memory, dtype=torch.uint8)

    def write(self, label: Label, size: int) -> None:
        text = label.text.encode(errors="replace")[: _LABEL_BYTES - _LABEL.size]
        head = _LABEL.pack(size, *label[:-1], len(text)) + text
        self._memory[: len(head)] = head

    def read(self) -> tuple[Label, int]:
        size, kind, is_first, notes, device_work, length = _LABEL.unpack_from(self._memory)
        text = self._memory[_LABEL.size : _LABEL.size + length].decode(errors="replace")
        return Label(kind, is_first, notes, device_work, text), size

    def data(self, like: Tensor) -> Tensor:
        return self.bytes[_LABEL_BYTES : _LABEL_BYTES + like.nbytes].view(like.dtype)


class Wire:
    """The boxes of a gloo group. They serve one round at a time."""

    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.inline_bytes = group, group.rank, _INLINE_BYTES
        peers, size = [r for r in range(group.size) if r != self.rank], _LABEL_BYTES + _INLINE_BYTES
        self.inboxes, self.outboxes = ({peer: _Box(size) for peer in peers} for _ in range(2))


class Round:
    """Data arrives only if all labels agree. `outgoing` and `incoming` are contiguous, by rank.

    Whatever does not fit its place in `incoming` arrives as bytes in `unplaced`.
    """

    def __init__(
        self, wire: Wire, label: Label, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> None:
        self.label, self.labels, self.unplaced = label, list[Label](), dict[int, Tensor]()
        self._wire, self._incoming = wire, incoming
        self._long: dict[int, Tensor] = {}
        self._bodies: _Messages | None = None
        frames = {}
        for peer, box in wire.outboxes.items():
            box.write(label, size := outgoing[peer].nbytes if outgoing else 0)
            if size > wire.inline_bytes:
                self._long[peer], size = outgoing[peer], 0
            elif size:
                box.data(outgoing[peer]).copy_(outgoing[peer].view(-1))
            frames[peer] = box.bytes[: _LABEL_BYTES + size]
        inboxes = {peer: box.bytes for peer, box in wire.inboxes.items()}
        self._frames = _Messages(wire.group, inboxes, frames, _FRAMES)

    @property
    def is_agreed(self) -> bool:
        first = self.labels[0]
        return all(each.kind == first.kind and each.text == first.text for each in self.labels)

    def start(self) -> None:
        self._frames.start(self.label.text)

    def finish(self) -> None:
        """After an interrupt, another call goes on from where this one was."""
        wire = self._wire
        during = self.label.text if self.label.kind < Kind.FAILURE else "the report of an error"
        self._frames.finish(during)
        frames = {peer: box.read() for peer, box in wire.inboxes.items()}
        labels = [label for label, _ in frames.values()]
        self.labels = [*labels[: wire.rank], self.label, *labels[wire.rank :]]
        if self.is_agreed and self._bodies is None:
            long = {}
            for peer, (_, size) in frames.items():
                place = self._place(peer, size)
                if size > wire.inline_bytes:
                    long[peer] = place
                elif size:
                    place.view(-1).copy_(wire.inboxes[peer].data(place))
            if long or self._long:
                self._bodies = _Messages(wire.group, long, self._long, _BODIES)
        if self._bodies:
            self._bodies.finish(during)

    def _place(self, peer: int, size: int) -> Tensor:
        if self._incoming and self._incoming[peer].nbytes == size:
            return self._incoming[peer]
        self.unplaced[peer] = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self.unplaced[peer]

    def check_all_placed(self) -> None:
        for peer, data in self.unplaced.items():
            raise RankError(
                f"during {self.label.text}, rank {peer} sent {len(data)} bytes where rank "
                f"{self._wire.rank} expected {self._incoming[peer].nbytes}"
            )
