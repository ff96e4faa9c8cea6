"""Copies of a drafter's weights in a packed format of eight bits, which follow the weights."""

from array import array
from collections import Counter
from collections.abc import Sequence, Set
from ctypes import c_char
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.formats import GROUP
from specfx.ir.graph import base_of, name_of, operands_of, source_line, static_int, value_of
from specfx.ir.packing import rounded
from specfx.ir.report import INT8_SUFFIX, Declined, PassRecord
from specfx.lowering.memory import extent_of

FORMAT = "q8_0"

_MARK = "specfx_int8"
_SAMPLE_BYTES = 64

_version = attrgetter("_version")


def mark(kernels: Sequence[Node], weights: Set[Node], record: PassRecord) -> None:
    """Choose the projections by `weights`, which are the graph's inputs that outlast a call."""
    for node in kernels:
        name, matrices = name_of(node), operands_of(node, ops.DEFINITIONS[node.target].weights)
        if any(each.target in ops.WIDENINGS for each in node.all_input_nodes):
            continue  # it is packed already
        if node.target == ops.moe_experts:
            reason = "experts are read as stored"
        elif not matrices:
            continue
        elif not weights >= set(map(base_of, matrices)):
            reason = "its weight is computed or passed in at each call"
        elif (static_int(value_of(matrices[0]).shape[1]) or 1) % GROUP:
            reason = f"its inputs are no multiple of {GROUP}"
        else:
            node.meta[_MARK] = True
            record.changed -= Counter([name])
            record.changed[name + INT8_SUFFIX] += 1
            continue
        record.declined.append(Declined(f"int8 {name}", reason, source_line(node)))


def is_marked(node: Node) -> bool:
    return _MARK in node.meta


class Weight(NamedTuple):
    """A matrix within one of a segment's inputs."""

    source: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def within(self, tensors: Sequence[Tensor]) -> Tensor:
        whole = tensors[self.source].detach()
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)

    def rounded(self, tensors: Sequence[Tensor]) -> Tensor:
        matrix = self.within(tensors)
        return rounded(matrix, FORMAT, matrix.dtype).data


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
        self._tensors = [weight.rounded(tensors) for weight in weights]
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
