"""Rounds over gloo, which aborts the process if a message is longer than its receiver's room.

So a frame never outgrows its inbox, and longer data follows only once the labels agree.
"""

import mmap
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from specfx.ir.comm.groups import Group
from specfx.ir.comm.rounds import Kind, Label, Round, Wire

_FRAMES, _BODIES = 0x5FEC, 0x5FED  # tags, which keep these apart from the program's own messages
_LABEL = struct.Struct("<QB?IIH")  # the size of the data comes first, and the text last
_LABEL_BYTES = 1024
# Data of up to this size travels in the frame. Only on Linux may a frame be shorter than its inbox.
_INLINE_BYTES = 1 << 19 if sys.platform == "linux" else 0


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


class GlooWire(Wire):
    """Beside NCCL or HCCL it runs over a gloo twin of the group."""

    def __init__(self, group: Group) -> None:
        super().__init__(group if group.has_gloo else group.twin("gloo"))
        self.owner = group
        self.inline_bytes, self.rounds, size = _INLINE_BYTES, 0, _LABEL_BYTES + _INLINE_BYTES
        self.inboxes, self.outboxes = ({peer: _Box(size) for peer in self.peers} for _ in range(2))

    def begin(
        self, label: Label, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], overlaps: bool
    ) -> Round:
        # A rank waits for the frames, so only what follows them can move meanwhile.
        begun = _GlooRound(self, label, outgoing, incoming, 0 if overlaps else self.inline_bytes)
        self.rounds += 1
        return begun

    def has_failure_waiting(self) -> bool:
        return has_failed(self.owner, self.rounds + 1)


def has_failed(group: Group, number: int) -> bool:
    """Whether some rank has begun that round with the news of a failure."""
    return bool(group.store.check([f"failed/{number}"]))


class _GlooRound(Round):
    def __init__(
        self,
        wire: GlooWire,
        label: Label,
        outgoing: Sequence[Tensor],
        incoming: Sequence[Tensor],
        inline_bytes: int,
    ) -> None:
        super().__init__(wire, label, incoming)
        self._gloo, self._inline_bytes = wire, inline_bytes
        self._long: dict[int, Tensor] = {}
        self._bodies: _Messages | None = None
        frames = {}
        for peer, box in wire.outboxes.items():
            box.write(label, size := outgoing[peer].nbytes if outgoing else 0)
            if size > inline_bytes:
                self._long[peer], size = outgoing[peer], 0
            elif size:
                box.data(outgoing[peer]).copy_(outgoing[peer].view(-1))
            frames[peer] = box.bytes[: _LABEL_BYTES + size]
        inboxes = {peer: box.bytes for peer, box in wire.inboxes.items()}
        self._frames = _Messages(wire.group, inboxes, frames, _FRAMES)

    def start(self) -> None:
        self._frames.start(self.label.text)
        if self.label.kind >= Kind.FAILURE:  # gloo cannot say whether a message is waiting
            self._gloo.owner.store.set(f"failed/{self._gloo.rounds}", "")

    def finish(self, meanwhile: Callable[[], object] | None = None) -> None:
        wire = self._gloo
        self._frames.finish(self.during)
        frames = {peer: box.read() for peer, box in wire.inboxes.items()}
        labels = [label for label, _ in frames.values()]
        self.labels = [*labels[: wire.rank], self.label, *labels[wire.rank :]]
        if not self.has_moved_data:
            return
        if self._bodies is None:
            long = {}
            for peer, (_, size) in frames.items():
                place = self._place(peer, size)
                if size > self._inline_bytes:
                    long[peer] = place
                elif size:
                    place.view(-1).copy_(wire.inboxes[peer].data(place))
            self._bodies = _Messages(wire.group, long, self._long, _BODIES)
        if meanwhile:
            self._bodies.start(self.during)
            meanwhile()
        self._bodies.finish(self.during)
