"""Tell whether tensors are of the same kind as some earlier ones, in native code."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards


def same_kind_as(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """True only for tensors of these shapes, strides, dtypes and devices. It keeps none alive."""
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
