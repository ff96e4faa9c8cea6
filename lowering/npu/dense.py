"""The ops of a dense layer, on the vendor's kernels."""

import torch
from torch import Tensor

from specfx.ir.ops import ACTIVATIONS
from specfx.lowering.npu import vendor

MAX_ROTATED_HEADS = 999


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    _activation: str,
) -> Tensor:
    """The kernel wants both projections in one tensor, so each is written to its half."""
    rows, width = as_rows(x), gate_weight.shape[0]
    both = rows.new_empty((2, rows.size(0), width))
    for half, (weight, bias) in enumerate([(gate_weight, gate_bias), (up_weight, up_bias)]):
        if bias is None:
            torch.mm(rows, weight.t(), out=both[half])
        else:
            torch.addmm(bias, rows, weight.t(), out=both[half])
    hidden: Tensor = vendor.swiglu(both, 0)
    return hidden.view(*x.shape[:-1], width)


def _gamma(x: Tensor, weight: Tensor | None) -> Tensor:
    return x.new_ones(x.shape[-1:]) if weight is None else weight.contiguous()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, _: bool) -> Tensor:
    return _normed(as_rows(x), _gamma(x, weight), eps, weight is not None and offset).view(x.shape)


def _normed(rows: Tensor, gamma: Tensor, eps: float, adds_one: object) -> Tensor:
    kernel = vendor.gemma_rms_norm if adds_one else vendor.rms_norm
    normed: Tensor = kernel(rows.contiguous(), gamma, eps)[0]
    return normed


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, _: bool
) -> tuple[Tensor, Tensor]:
    first, second = (as_rows(each).contiguous() for each in (x, residual))
    if weight is not None and offset:  # the fused kernel would need `weight + 1`, rounded
        total = first + second
        normed = _normed(total, _gamma(x, weight), eps, True)
    else:
        results = vendor.add_rms_norm(first, second, _gamma(x, weight), eps)
        normed, total = results[0], results[2]
    return normed.view(x.shape), total.view(x.shape)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    terms = (as_rows(each).contiguous() for each in (x, residual))
    beta = x.new_zeros(x.shape[-1:]) if bias is None else bias.contiguous()
    results = vendor.add_layer_norm(*terms, _gamma(x, weight), beta, eps, additional_output=True)
    return results[0].view(x.shape), results[3].view(x.shape)


def activation(x: Tensor, function: str, _is_spelled_out: bool) -> Tensor:
    return ACTIVATIONS[function](x).contiguous()


def rope(x: Tensor, cos: Tensor, sin: Tensor, width: int = 0, _widens: bool = False) -> Tensor:
    """All tokens go along the kernel's sequence dimension, which alone has no limit.

    With a `width`, it is `interleaved_rope`.
    """
    shape, angles = x.shape, cos.shape[-1]
    width, mode = (width, ["interleave"]) if width else (angles, [])
    heads = shape[-2] if _heads_share_angles(x, cos, sin) else 1
    angles_shape = (*shape[:-2], 1, angles) if heads > 1 else (*shape[:-1], angles)
    cos, sin = (each.expand(angles_shape).reshape(1, -1, 1, angles) for each in (cos, sin))
    if angles < width:
        cos, sin = (each.repeat_interleave(2, -1) for each in (cos, sin))
    features = x.reshape(1, -1, heads, shape[-1])
    if width == shape[-1]:
        turned: Tensor = vendor.rotary_mul(features.contiguous(), cos, sin, *mode)
    else:
        turned = vendor.rotary_mul(features[..., :width].contiguous(), cos, sin, *mode)
        turned = torch.cat((turned, features[..., width:]), -1)
    return turned.view(shape)


def _heads_share_angles(x: Tensor, *angles: Tensor) -> bool:
    def is_at_most(tensor: Tensor, most: int) -> bool:
        return tensor.ndim < 2 or (isinstance(size := tensor.shape[-2], int) and size <= most)

    return x.ndim > 1 and is_at_most(x, MAX_ROTATED_HEADS) and all(is_at_most(a, 1) for a in angles)
