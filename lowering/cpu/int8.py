"""int8 copies of a drafter's weights, for the steps that wait on memory."""

from array import array
from collections import Counter
from collections.abc import Sequence, Set
from ctypes import c_char
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.graph import base_of, name_of, operands_of, source_line
from specfx.ir.report import Declined, StageRecord
from specfx.lowering.cpu.abi import FUNCTIONS, Call
from specfx.lowering.memory import extent_of

# More rows are bound by arithmetic, which takes longer on int8, so they read the stored weights.
MAX_ROWS = 8

_MARK = "specfx_int8"
_ROWS_AT_ONCE = 4096  # of a weight, in float32
_SAMPLE_BYTES = 64

_version = attrgetter("_version")


def mark(kernels: Sequence[Node], weights: Set[Node], record: StageRecord) -> None:
    """Choose the projections by `weights`, which are the graph's inputs that outlast a call."""
    for node in kernels:
        name, matrices = name_of(node), operands_of(node, ops.DEFINITIONS[node.target].weights)
        if any(each.target is ops.widen for each in node.all_input_nodes):
            continue  # it is packed already
        if node.target == ops.moe_experts:
            reason = "experts are read as stored"
        elif f"{name}_int8" not in FUNCTIONS:
            continue
        elif weights >= set(map(base_of, matrices)):
            node.meta[_MARK] = True
            record.changed -= Counter([name])
            record.changed[f"{name}_int8"] += 1
            continue
        else:
            reason = "its weight is computed or passed in at each call"
        record.declined.append(Declined(f"int8 {name}", reason, source_line(node)))


class Weight(NamedTuple):
    """A matrix within one of a segment's inputs."""

    source: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def within(self, tensors: Sequence[Tensor]) -> Tensor:
        whole = tensors[self.source].detach()
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)

    def rounded(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Its values, and a scale for each row."""
        matrix = self.within(tensors)
        values, scales = _room_for(matrix)
        for rows, to, scale in zip(
            *(each.split(_ROWS_AT_ONCE) for each in (matrix, values, scales)), strict=True
        ):
            scale.copy_(rows.abs().amax(1)).div_(127)
            to.copy_((rows / scale[:, None]).nan_to_num_().round_().clamp_(-127, 127))
        return values, scales


def _room_for(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values = matrix.new_empty(matrix.shape, dtype=torch.int8)
    return values, matrix.new_empty(len(matrix), dtype=torch.float32)


class Planner:
    """Turns marked calls to the copies. `stand_ins` has the meta tensors that they then name."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._sources = {tensor.untyped_storage(): place for place, tensor in enumerate(inputs)}
        self.stand_ins: dict[Weight, tuple[Tensor, Tensor]] = {}

    def __call__(self, node: Node, call: Call) -> Call:
        operands = list[Any](call.others)
        if _MARK not in node.meta or call.first.shape[:-1].numel() > MAX_ROWS:
            return call
        if not operands[0].numel():
            return call
        definition = ops.DEFINITIONS[node.target]
        for place in map(definition.formals.index, definition.weights):
            matrix = operands[place]
            source = self._sources[matrix.untyped_storage()]
            weight = Weight(source, matrix.shape, matrix.stride(), matrix.storage_offset())
            operands[place], scales = self.stand_ins.setdefault(weight, _room_for(matrix))
            operands.append(scales)
        return replace(call, function=f"{call.function}_int8", others=operands)


class Copies:
    """Of some weights, as they are now."""

    def __init__(self, weights: tuple[Weight, ...], tensors: Sequence[Tensor]) -> None:
        self._weights, self._pick = weights, itemgetter(*(weight.source for weight in weights))
        self._origins = self._pick([tensor.data_ptr() for tensor in tensors])
        # These count the writes to a weight, and keep a later one from getting its address.
        self._sources = [tensors[weight.source].detach() for weight in weights]
        self._counted = [source for source in self._sources if not source.is_inference()]
        self._versions = [*map(_version, self._counted)]
        # Nothing counts writes through `.data` or in inference mode, but they show in the values.
        self._windows = [_window_on(weight.within(tensors)) for weight in weights]
        self._sample = b"".join(self._windows)
        self._tensors = [tensor for weight in weights for tensor in weight.rounded(tensors)]
        self.addresses = array("Q", map(Tensor.data_ptr, self._tensors))

    def are_current(self, weights: tuple[Weight, ...], addresses: Sequence[int]) -> bool:
        """`addresses` are those of tensors whose memory is known to be there."""
        if weights != self._weights:
            return False
        self._weights = weights  # each plan has its own, and the same object compares at once
        return (
            self._pick(addresses) == self._origins
            and [*map(_version, self._counted)] == self._versions
            and b"".join(self._windows) == self._sample
        )


def _window_on(weight: Tensor) -> Any:
    """A view of a few of its bytes, from the middle, since first rows are often padding."""
    extent = extent_of(weight)
    size = min(extent, _SAMPLE_BYTES)
    return (c_char * size).from_address(weight.data_ptr() + (extent - size) // 2)
