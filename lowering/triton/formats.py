"""Widen a tile of a packed weight in registers. specfx/ir/formats.py describes the records."""

from typing import Any, Literal, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from specfx.ir.formats import FORMATS, GROUP, PANEL
from specfx.ir.packing import Packed, Rows
from specfx.lowering.triton.elements import Strided, at, begin, read, write
from specfx.lowering.triton.launching import blocks, constants, launch

Weight: TypeAlias = Tensor | Packed | Rows
Format: TypeAlias = tl.tuple  # as `format_of` gives it
Loading: TypeAlias = Literal["plain", "words", "bytes"]  # the last two are of codes

_GROUP, _PANEL, _ONE = map(tl.constexpr, (GROUP, PANEL, 1))
_WHOLE = tl.constexpr(150 << 23)  # the bits of 2 ** 23, whose mantissa counts in ones
_FEATURES, _DEPTH = 32, 64


def loading_of(*weights: Weight) -> Loading:
    """Of several, the least favourable."""
    codes = {format_of(weight)[1].value for weight in weights}
    return "plain" if codes == {"plain"} else "bytes" if codes & {"e4m3", "rows"} else "words"


def format_of(weight: Weight) -> Any:
    """The constants by which a kernel reads a weight."""
    if isinstance(weight, Tensor):
        return constants(0, "plain")
    if isinstance(weight, Rows):
        groups = weight.shape[-1] // weight.scales.shape[-1] // GROUP
        return constants(8, "rows", weight.zeros is not None, "", groups, 0)
    format = FORMATS[weight.format]
    scaling = format.scaling
    header = sum(dtype.itemsize * count for dtype, count in scaling.fields) * PANEL
    described: list[Any] = [format.bits, format.codes, format.zero, scaling.name]
    return constants(*described, scaling.block // GROUP, header)


def bytes_of(weight: Weight) -> Any:
    """What a kernel is given of it."""
    if isinstance(weight, Tensor):
        return weight
    if isinstance(weight, Packed):
        return weight.data
    return [each for each in weight[:3] if each is not None]  # Triton 3.6 takes no None in here


@triton.jit
def _field(
    records: tl.tensor,
    BEFORE: tl.constexpr,
    places: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The field starts `BEFORE` bytes of each feature in."""
    return tl.load((records + BEFORE * _PANEL).to(tl.pointer_type(DTYPE)) + places, mask, 0)


@triton.jit
def _e4m3(codes: tl.tensor) -> tl.tensor:
    if cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # by way of a half, since other GPUs have no such type
        halves = (codes.to(tl.int16) << 7) & -0x4080
        return halves.to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _twice_e2m1(codes: tl.tensor) -> tl.tensor:
    """Of codes in the highest four bits. They are moved into a float32 of the least exponents."""
    return (codes >> 6 & (-1 << 31 | 7 << 22)).to(tl.float32, bitcast=True) * 2.0**127


@triton.jit
def _plane(words: tl.tensor, lanes: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """[groups, 32, features] of half words with _WHOLE set, and the bit where each has its code.

    A thread of a matrix unit holds two neighbouring inputs, so all its shifts are constants.
    """
    loaded = _field(words, 0, lanes + _PANEL * tl.arange(0, WIDTH)[None, :, None], mask, tl.int32)
    halves = loaded[:, :, None, :] >> 16 * tl.arange(0, 2)[None, None, :, None] | _WHOLE
    halves = halves[:, None, :, :, None, :].broadcast_to(
        loaded.shape[0], 8 // WIDTH, WIDTH, 2, 2, loaded.shape[2]
    )
    inputs = tl.arange(0, _GROUP)[None, :, None]
    shifts = inputs // (4 * WIDTH) * WIDTH + inputs % 2 * 8
    return halves.reshape(loaded.shape[0], _GROUP, loaded.shape[2]), shifts


@triton.jit
def _integers(plane: tl.tuple, WIDTH: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """A code stays where it is, under an exponent that makes it whole. Converting is slower."""
    halves, shifts = plane
    floats = (halves & ((_ONE << WIDTH) - 1 << shifts | _WHOLE)).to(tl.float32, bitcast=True)
    unit = (127 - shifts << 23).to(tl.float32, bitcast=True)
    return floats * unit - (2.0**23 * unit + ZERO)


@triton.jit
def _values(body: tl.tensor, lanes: tl.tensor, mask: tl.tensor, FORMAT: Format) -> tl.tensor:
    if FORMAT[1] == "e4m3":
        places = lanes + _PANEL * tl.arange(0, _GROUP)[None, :, None]
        return _e4m3(_field(body, 0, places, mask, tl.int8))
    elif FORMAT[1] == "e2m1":
        halves, shifts = _plane(body, lanes, mask, 4)
        return _twice_e2m1(halves << 28 - shifts)
    elif FORMAT[0] == 4 or FORMAT[0] == 8:
        return _integers(_plane(body, lanes, mask, FORMAT[0]), FORMAT[0], FORMAT[2])
    else:
        high = _integers(_plane(body + 16 * _PANEL, lanes, mask, FORMAT[0] - 4), FORMAT[0] - 4, 0)
        return _integers(_plane(body, lanes, mask, 4), 4, FORMAT[2]) + 16 * high


@triton.jit
def _scaled(
    values: tl.tensor,
    records: tl.tensor,
    groups: tl.tensor,
    lanes: tl.tensor,
    mask: tl.tensor,
    SCALING: tl.constexpr,
) -> tl.tensor:
    """`groups` count from the start of their records."""
    if SCALING == "nested" or SCALING == "nested_float":  # a scale for each half of a group
        runs = lanes + _PANEL * (2 * groups + tl.arange(0, 2)[None, :, None])
        if SCALING == "nested":
            scale = _field(records, 0, lanes, mask, tl.float16).to(tl.float32)
            scale *= _field(records, 2, runs, mask, tl.int8)
        else:
            scale = _field(records, 0, lanes, mask, tl.float32)
            scale *= _e4m3(_field(records, 4, runs, mask, tl.int8)) / 2
        halves = values.reshape(values.shape[0], 2, _GROUP // 2, values.shape[2])
        return (halves * scale[:, :, None, :]).reshape(values.shape)
    elif SCALING == "power":
        power = _field(records, 0, lanes, mask, tl.uint8).to(tl.int32)
        bits = tl.where(power < 2, power + 1 << 21, power - 1 << 23)
        return values * bits.to(tl.float32, bitcast=True)
    elif SCALING == "wide":
        return values * _field(records, 0, lanes, mask, tl.float32)
    elif SCALING == "zeroed":
        scale = _field(records, 0, lanes, mask, tl.float32)
        return values * scale - scale * _field(records, 4, lanes, mask, tl.int8)
    else:
        scale = _field(records, 0, lanes, mask, tl.float16).to(tl.float32)
        if SCALING == "scale":
            return values * scale
        elif SCALING == "affine":
            return values * scale + _field(records, 2, lanes, mask, tl.float16)
        else:
            tl.static_assert(SCALING == "nested_affine")
            least = _field(records, 2, lanes, mask, tl.float16).to(tl.float32)
            scale *= _field(records, 4, lanes + _PANEL * groups, mask, tl.uint8)
            return values * scale - least * _field(
                records, 12, lanes + _PANEL * groups, mask, tl.uint8
            )


@triton.jit
def widened(
    weight: Strided,
    FORMAT: Format,
    features: tl.tensor,
    is_feature: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, features] in float32, from the input `start` on. `features` is a row."""
    groups = start // _GROUP + tl.arange(0, DEPTH // _GROUP)[:, None, None]
    own, mask = features[None, :, :], is_feature[None, :, :] & (groups * _GROUP < end)
    if FORMAT[1] == "rows":
        inputs = groups * _GROUP + tl.arange(0, _GROUP)[None, :, None]
        tile = read(weight[0], (own, inputs), mask)
        if FORMAT[2]:
            tile -= read(weight[2], (own, groups // FORMAT[4]), mask)
        tile *= read(weight[1], (own, groups // FORMAT[4]), mask)
    else:
        records, within = at(weight, (own // _PANEL, groups // FORMAT[4])), groups % FORMAT[4]
        body = records + FORMAT[5] + within * (4 * _PANEL * FORMAT[0])
        values = _values(body, own % _PANEL, mask, FORMAT)
        tile = _scaled(values, records, within, own % _PANEL, mask, FORMAT[3])
    return tile.reshape(DEPTH, features.shape[1])


@triton.jit(do_not_specialize=["count"])
def _widen_features(
    out: Strided,
    weight: Strided,
    FORMAT: Format,
    ids: Strided,
    count: tl.tensor,
    size: tl.tensor,
    depth: tl.tensor,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The features that `ids` names, or else the first `count`."""
    begin(OVERLAPS)
    rows = tl.program_id(0) * FEATURES + tl.arange(0, FEATURES)[None, :]
    features = rows if ids is None else tl.load(at(ids, (rows,)), rows < count, 0)
    is_known, start = (features >= 0) & (features < size), tl.program_id(1) * DEPTH
    tile = widened(weight, FORMAT, features, is_known, start, depth, DEPTH)
    inputs = start + tl.arange(0, DEPTH)[:, None]
    tile = tl.where(is_known, tile, float("nan"))
    write(out, (rows, inputs), tile, (rows < count) & (inputs < depth))


def features_of(weight: Packed | Rows, ids: Tensor | None = None) -> Tensor:
    """Of one matrix. An id outside it gives a row of NaN."""
    size, depth = weight.shape
    count = size if ids is None else len(ids)
    out = weight[0].new_empty((count, depth), dtype=weight.dtype)
    operands = out, bytes_of(weight), format_of(weight), ids, count, size, depth
    grid = blocks(count, _FEATURES), blocks(depth, _DEPTH)
    # The reference rounds a code times its scale, before it adds the minimum.
    tile = {"FEATURES": _FEATURES, "DEPTH": _DEPTH}
    launch(_widen_features, grid, *operands, **tile, enable_fp_fusion=False)
    return out


def plain(weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    if isinstance(weight, Rows):
        return features_of(weight)
    *stack, features, depth = weight.shape
    panels = weight.data.flatten(0, -3)
    whole = features_of(weight._replace(data=panels, features=len(panels) * PANEL))
    return whole.view(*stack, weight.data.shape[-3] * PANEL, depth)[..., :features, :].contiguous()


def widen(packed: Tensor, **packing: Any) -> Tensor:
    return plain(Packed(packed, **packing))


def widen_rows(**parts: Any) -> Tensor:
    return plain(Rows(**parts))
