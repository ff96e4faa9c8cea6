"""Turn the calls that would read a widened weight to the kernels that read it packed."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfx.ir import ops
from specfx.ir.formats import PANEL
from specfx.ir.graph import static_int
from specfx.lowering.cpu.abi import FOREIGN, FORMAT_PLACES, MAX_OPERANDS, MAX_SCALARS, Call
from specfx.lowering.packed import READS, limit_groups

_PROJECTIONS = (ops.linear, ops.gated_mlp)
READERS: dict[Any, Container[Any]] = {
    ops.widen: READS,
    ops.widen_rows: _PROJECTIONS,
    ops.widen_int4pack: _PROJECTIONS,
}


def _is_dense(matrix: Tensor) -> bool:
    return static_int(matrix.stride(-1)) == 1 and (
        static_int(matrix.shape[-2]) == 1 or static_int(matrix.stride(-2) - matrix.shape[-1]) == 0
    )


def _limit_groups(codes: Tensor, depth: Any, groups: Any) -> str | None:
    return limit_groups(depth, groups) or (
        None if _is_dense(codes) else "the codes must be contiguous"
    )


def _limit_rows(codes: Tensor, scales: Tensor, **_: Any) -> str | None:
    if codes.dtype != torch.int8:
        return "the kernel takes a byte for each code"
    return _limit_groups(codes, codes.shape[-1], scales.shape[-1])


def _limit_int4pack(codes: Tensor, factors: Tensor, width: int) -> str | None:
    if width % (2 * PANEL):
        return f"the kernel takes blocks of {2 * PANEL} features"
    return _limit_groups(codes, 2 * codes.shape[-1], factors.shape[0])


LIMITS: dict[Any, Callable[..., str | None]] = {
    ops.widen: lambda packed, **_: None if _is_dense(packed) else "its records must be contiguous",
    ops.widen_rows: _limit_rows,
    ops.widen_int4pack: _limit_int4pack,
}


class _Source(NamedTuple):
    """What a kernel gets in the place of a weight."""

    codes: Tensor
    format: int
    factors: tuple[Tensor | None, Tensor | None] = (None, None)


def _source(op: Any, codes: Tensor, *rest: Any) -> _Source:
    if op is ops.widen:
        return _Source(codes, FORMAT_PLACES[rest[0]])
    if op is ops.widen_rows:
        return _Source(codes, -1 - FOREIGN.index(op), (rest[0], rest[1]))
    factors, width = rest
    blocks = codes.view(len(codes) // width, -1, width // 2)
    return _Source(blocks, -1 - FOREIGN.index(op), (factors, None))


class Planner:
    def __init__(self) -> None:
        self._sources: dict[torch.UntypedStorage, _Source] = {}

    def widened(self, op: Any, *arguments: Any) -> Tensor:
        """A meta tensor that stands for the result of a widening."""
        definition = ops.DEFINITIONS[op]
        result: Tensor = definition.fake(**definition.named(arguments))
        self._sources[result.untyped_storage()] = _source(op, *arguments)
        return result

    def __call__(self, call: Call) -> Call:
        operands, formats, factors = list(call.others), list[int](), list[Tensor | None]()
        for place, operand in enumerate(operands):
            if operand is not None and (found := self._sources.get(operand.untyped_storage())):
                operands[place] = found.codes
                formats, factors = [found.format, *formats], [*found.factors, *factors]
        if not formats:
            return call
        scalars, table = [*call.scalars], call.others[0]
        if call.function == "embedding" and table is not None:
            scalars = [len(table)]  # a packed one does not show where its last panel ends
        scalars += [0] * (MAX_SCALARS - len(scalars) - len(formats)) + formats
        operands += [None] * (MAX_OPERANDS - 1 - len(operands) - len(factors)) + factors
        return Call(f"{call.function}_packed", call.first, operands, scalars)
