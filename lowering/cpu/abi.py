"""Kernel calls as the bytes that csrc/call.h describes. C++ gets its tables from here."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from specfx.ir import ops
from specfx.ir.formats import FORMATS, WeightFormat
from specfx.ir.ops.samplers import LOGITS_DTYPES

MAX_DIMS, MAX_OPERANDS, MAX_SCALARS, _LABEL_BYTES = 5, 11, 6, 160
MAX_WAVE = 4  # calls that threads go through without waiting for each other
ACTIVATIONS, GATINGS, SCORINGS = list(ops.ACTIVATIONS), list(ops.GATINGS), list(ops.SCORINGS)
POINTWISE = (
    *("cast", "add", "sub", "mul", "div", "neg", "square", "clamp"),
    *("exp", "sigmoid", "tanh", "softplus", "activation", "soft_cap", "cos", "sin"),
)
# The functions in csrc/ that run a call. Each is a template over its first operand's dtype.
SMALL = (
    *("pointwise", "cast_integers", "activation", "embedding", "rope", "interleaved_rope"),
    *("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"),
    *("write_cache", "write_slots", "write_pages"),
    *("route", "mix_experts", "filter_logits", "sample"),
    *("copy_rows", "gather_ranks", "sum_ranks", "sum_add_rms_norm", "sum_add_layer_norm"),
)
PRODUCTS = (
    *("linear", "head_linear", "gated_mlp", "experts_up", "experts_down"),
    *("attend", "attend_under_mask", "attend_to_pages", "top_keys"),
    *("short_conv", "delta_rule", "selective_scan"),
)
PACKED = (
    *("linear_packed", "gated_mlp_packed", "embedding_packed"),
    *("experts_up_packed", "experts_down_packed"),
)
FUNCTIONS = (*SMALL, *PRODUCTS, *PACKED)
FOREIGN = (ops.widen_rows, ops.widen_int4pack)  # the weights that csrc/foreign.h reads

_TURN, _HEADER = struct.Struct("=q"), struct.Struct(f"=q{MAX_SCALARS}d{_LABEL_BYTES - 1}sx")
_PLACE, _LAYOUT = struct.Struct("=2q"), struct.Struct(f"={1 + 2 * MAX_DIMS}q")  # of an operand
_ABSENT = _PLACE.pack(-1, 0) + _LAYOUT.pack(0, *[1] * 2 * MAX_DIMS)


class Status(IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    BAD_SLOT = 2
    BAD_ID = 3
    UNMET = 4
    BAD_SETTING = 5  # and up, one for each of a sampler's settings


@dataclass(frozen=True)
class Call:
    """Operands are meta tensors. The first gives the dtype, and is empty if there is no work."""

    function: str
    first: Tensor
    others: Sequence[Tensor | None]
    scalars: Sequence[float] = ()
    label: str = ""  # of a collective's round, which takes place even without work

    @property
    def operands(self) -> list[Tensor | None]:
        return [self.first, *self.others]


def definitions(built: Sequence[str], dtypes: Sequence[torch.dtype]) -> list[str]:
    """The compiler's flags that define these tables as macros, for a library of some functions."""
    functions = (f"{name}<T>" if name in built else "nullptr" for name in FUNCTIONS)

    def enumerators(names: Iterable[object]) -> str:
        return ",".join("k" + str(name).split(".")[-1].title().replace("_", "") for name in names)

    macros = {
        "LIMITS": f"kMaxDims={MAX_DIMS},kMaxOperands={MAX_OPERANDS},kMaxScalars={MAX_SCALARS},"
        f"kLabelBytes={_LABEL_BYTES},kMaxWave={MAX_WAVE}",
        "FUNCTIONS": ",".join(functions),
        "BUILT_DTYPES": sum(1 << LOGITS_DTYPES.index(dtype) for dtype in dtypes),
        "FORMATS": ",".join(_FORMAT_TYPES) if built == PACKED else "",
        "FOREIGN": enumerators(ops.DEFINITIONS[op].name for op in FOREIGN),
        "DTYPES": enumerators(LOGITS_DTYPES),
        "STATUSES": enumerators(Status.__members__),
        "ACTIVATIONS": enumerators(ACTIVATIONS),
        "GATINGS": enumerators(GATINGS),
        "SCORINGS": enumerators(SCORINGS),
        "POINTWISE": enumerators(POINTWISE),
    }
    return [f"-DSPECFX_{name}={value}" for name, value in macros.items()]


def _format_type(each: WeightFormat) -> str:
    scaling = each.scaling.name.title().replace("_", "")
    return f"Format<{each.bits},{scaling},{each.zero},k{each.codes.capitalize()}>"


_FORMAT_TYPES = [*dict.fromkeys(map(_format_type, FORMATS.values()))]  # a family shares one
FORMAT_PLACES = {name: _FORMAT_TYPES.index(_format_type(each)) for name, each in FORMATS.items()}


Instance = tuple[str, torch.dtype]  # of a function's template


class Encoded(NamedTuple):
    """A call's bytes, but for its turn and its operands' places, which lie in numbered buffers."""

    pieces: list[bytes]  # before each place, and after the last
    buffers: list[int]
    offsets: list[int]
    instance: Instance

    def at(self, turn: int, places: Mapping[int, tuple[int, int]], buffers: Sequence[int]) -> bytes:
        """`places[buffers[number]]` is the index of a base address, and bytes from there."""
        parts = [_TURN.pack(turn), self.pieces[0]]
        for number, own, piece in zip(self.buffers, self.offsets, self.pieces[1:], strict=True):
            base, offset = places[buffers[number]]
            parts += _PLACE.pack(base, offset + own), piece
        return b"".join(parts)


def encode(call: Call, number_of: Callable[[Tensor], int]) -> Encoded:
    scalars = [*call.scalars, *[0.0] * (MAX_SCALARS - len(call.scalars))]
    header = _HEADER.pack(FUNCTIONS.index(call.function), *scalars, call.label.encode())
    encoded = Encoded([header], [], [], (call.function, call.first.dtype))
    for operand in [*call.operands, *[None] * (MAX_OPERANDS - len(call.operands))]:
        if operand is None:
            encoded.pieces[-1] += _ABSENT
            continue
        padding = [1] * (MAX_DIMS - operand.ndim)
        # Any stride is valid for a size of 1. The kernels expect the one that looks contiguous.
        strides = [s if n > 1 else 1 for n, s in zip(operand.shape, operand.stride(), strict=True)]
        dtype = LOGITS_DTYPES.index(operand.dtype) if operand.is_floating_point() else -1
        encoded.pieces.append(_LAYOUT.pack(dtype, *padding, *operand.shape, *padding, *strides))
        encoded.buffers.append(number_of(operand))
        encoded.offsets.append(int(operand.storage_offset()) * operand.element_size())
    return encoded
