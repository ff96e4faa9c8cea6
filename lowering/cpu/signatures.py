"""Tell whether tensors are of the same kind as some earlier ones, in native code."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards


def same_kind_as(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """True only for tensors of these shapes, strides, dtypes and devices. It keeps none alive."""
    firsts: dict[int, int] = {}
    places = [firsts.setdefault(id(tensor), at) for at, tensor in enumerate(tensors)]
    distinct = [*firsts.values()]
    sizes: Any = [list(tensors[at].shape) for at in distinct]
    strides: Any = [list(tensors[at].stride()) for at in distinct]
    guards = TensorGuards(
        *(tensors[at] for at in distinct), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )

    def with_twins(*given: Tensor) -> bool:
        """torch's check refuses a tensor that it is given twice."""
        are_twins = all(map(is_, given, map(given.__getitem__, places)))
        return are_twins and guards.check(*map(given.__getitem__, distinct))

    return guards.check if len(distinct) == len(tensors) else with_twins
