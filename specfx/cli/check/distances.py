"""How far apart two values are, and how far rounding alone takes them."""

import torch
from torch import Tensor

# Two results that each carry a measured error differ by up to twice that, and it is one sample.
NOISE_MARGIN = 3


def bound_for_one_op(dtype: torch.dtype) -> float:
    return max(4 * torch.finfo(dtype).eps, 1e-4)


def bound_for_a_model(dtype: torch.dtype) -> float:
    return float(max(2 * torch.finfo(dtype).eps ** 0.5, 1e-3))


def by_row(actual: Tensor, expected: Tensor) -> Tensor:
    """Each row's error relative to its size, or to the usual size if it is smaller.

    Where the expected value is not finite, nothing is known about the right one.
    """
    if actual.shape != expected.shape:
        return torch.tensor([torch.inf])
    if not expected.numel():
        return torch.zeros(1)
    ours, theirs = (torch.atleast_2d(x).flatten(0, -2).cpu() for x in (actual, expected))
    if not theirs.is_floating_point():
        return torch.ne(ours, theirs).any(-1).float()
    ours, theirs = ours.double(), theirs.double()
    errors = (ours - theirs).masked_fill(~theirs.isfinite(), 0).nan_to_num(torch.inf).norm(dim=-1)
    sizes: Tensor = theirs.nan_to_num(0, 0, 0).norm(dim=-1)
    relative: Tensor = errors / sizes.clamp(min=max(float(sizes.median()), 1e-30))
    return relative


def worst(actual: Tensor, expected: Tensor) -> float:
    return float(by_row(actual, expected).max())


def usual(actual: Tensor, expected: Tensor) -> float:
    """At the end of a model, where a router's near tie may move a few rows far."""
    return float(by_row(actual, expected).median())


def noise(rounded: Tensor, exact: Tensor) -> float:
    """How far rounding moves the usual row. An overflow is no measure of that."""
    return usual(rounded.where(rounded.isfinite(), exact), exact)
