"""Turn a segment and its real input sizes into a flat list of kernel calls on fixed offsets."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specfx.errors import ArgumentError
from specfx.ir import ops
from specfx.lowering.cpu import abi, glue, int8, packed
from specfx.lowering.cpu.kernels import KERNELS
from specfx.lowering.memory import Bounds

_ALIGNMENT = 64

Refusal = Callable[[Any, Sequence[Any]], str | None]  # of an op and its arguments


@dataclass(frozen=True)
class Plan:
    """Calls refer to base addresses: of the tensor inputs, outputs, int8 copies and arena."""

    calls: bytes
    num_calls: int
    outputs: list[tuple[torch.Size, torch.dtype]]
    arena_bytes: int
    rounded: tuple[int8.Weight, ...]
    bounds: Bounds


def make_plan(
    segment: Graph, tensors: Sequence[Tensor], numbers: Sequence[int], refusal: Refusal
) -> Plan:
    if not all(tensor.is_cpu for tensor in tensors):
        raise ArgumentError("a tensor was moved off the CPU after its model was compiled")
    # Meta tensors do the bookkeeping: PyTorch works out each view, and a storage names a buffer.
    inputs = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors
    ]
    rounding = int8.Planner(inputs)
    calls, outputs = _trace(segment, [*inputs, *numbers], rounding, refusal)
    bases = [*inputs, *outputs, *rounding.stand_ins.values()]
    places = {_buffer(tensor): (base, 0) for base, tensor in enumerate(bases)}
    offsets, arena_bytes = _lay_out_arena(calls, set(places))
    places.update({buffer: (len(bases), offset) for buffer, offset in offsets.items()})
    return Plan(
        b"".join(abi.encode(call, lambda tensor: places[_buffer(tensor)]) for call in calls),
        len(calls),
        [(output.shape, output.dtype) for output in outputs],
        arena_bytes,
        tuple(rounding.stand_ins),
        Bounds(tensors),
    )


def _buffer(tensor: Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _trace(
    segment: Graph, inputs: list[Any], rounding: int8.Planner, refusal: Refusal
) -> tuple[list[abi.Call], list[Tensor]]:
    values: dict[Node, Any] = dict(zip(segment.find_nodes(op="placeholder"), inputs, strict=True))
    calls: list[abi.Call] = []
    packing = packed.Planner()
    for node in segment.nodes:
        if node.op != "call_function":
            continue
        arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target in glue.OPS:
            values[node], own = glue.plan(node.target, arguments, keywords)
            calls += (call for call in own if call.first.numel())
            continue
        definition = ops.DEFINITIONS.get(node.target)
        if definition and (reason := refusal(node.target, arguments)):
            raise ArgumentError(f"{definition.name} cannot take these inputs: {reason}")
        if node.target in ops.WIDENINGS:
            values[node] = packing.widened(node.target, *arguments)
            continue
        if definition is None:
            values[node] = node.target(*arguments, **keywords)
        else:
            operands = definition.named(arguments)
            values[node] = definition.fake(**operands)  # the dispatcher would take longer
            for name in definition.weights if int8.is_marked(node) else ():
                operands[name] = packing.widened(ops.widen, *rounding.copy_of(operands[name]))
            own = KERNELS[node.target].emit(values[node], **operands)
            calls += (packing(call) for call in own if call.first.numel())
    return calls, [values[node] for node in segment.output_node().all_input_nodes]


def _lay_out_arena(
    calls: list[abi.Call], external: set[torch.UntypedStorage]
) -> tuple[dict[torch.UntypedStorage, int], int]:
    """Give each intermediate buffer an offset, reusing dead ones of its size: layers repeat."""
    used = [
        dict.fromkeys(_buffer(operand) for operand in call.operands if operand is not None)
        for call in calls
    ]
    last_use = {buffer: step for step, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[torch.UntypedStorage, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    total = 0
    for step, buffers in enumerate(used):
        inner = [buffer for buffer in buffers if buffer not in external]
        for buffer in inner:
            if buffer in offsets:
                continue
            if free[buffer.nbytes()]:
                offsets[buffer] = free[buffer.nbytes()].pop()
            else:
                offsets[buffer] = total
                total += -(-buffer.nbytes() // _ALIGNMENT) * _ALIGNMENT
        for buffer in inner:
            if last_use[buffer] == step:
                free[buffer.nbytes()].append(offsets[buffer])
    return offsets, total
