"""What all kernels share: addressing, rounding and arithmetic. Names in capitals are constants."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from specfx.lowering.triton.launching import IS_INTERPRETED

Strided: TypeAlias = tl.tuple  # a tensor's address, then its strides

INF = tl.constexpr(float("inf"))
LAST = tl.constexpr(2**31 - 1)  # beyond every index

# Triton's interpreter truncates to bfloat16, and multiplies such matrices as integers.
_INTERPRETED = tl.constexpr(IS_INTERPRETED)


@triton.jit
def begin(OVERLAPS: tl.constexpr) -> None:
    """Wait for the last kernel's results, then let the next one start to launch."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def at(tensor: Strided, index: tl.tuple) -> tl.tensor:
    """The addresses of `tensor[index]`, with offsets of 64 bits."""
    address = tensor[0]
    for dim in tl.static_range(len(index)):
        address = address + tl.cast(index[dim], tl.int64) * tensor[dim + 1]
    return address


@triton.jit
def read(tensor: Strided, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """As float32, and 0 outside the mask."""
    return tl.load(at(tensor, index), mask, 0.0).to(tl.float32)


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def rounded(x: tl.tensor, like: Strided) -> tl.tensor:
    """Still float32, but as eager mode would have stored it."""
    return narrowed(x, like[0].dtype.element_ty).to(tl.float32)


@triton.jit
def write(tensor: Strided, index: tl.tuple, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at(tensor, index), narrowed(x, tensor[0].dtype.element_ty), mask)


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION == "relu")
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, like: Strided, ACTIVATION: tl.constexpr) -> tl.tensor:
    return rounded(activated(rounded(gate, like), ACTIVATION), like) * rounded(up, like)
