"""Turn a segment and its real input sizes into a flat list of kernel calls on fixed offsets."""

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import starmap
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specfx.errors import ArgumentError
from specfx.ir import ops
from specfx.ir.formats import FORMATS
from specfx.ir.graph import inputs_of, mutates, operands_of
from specfx.lowering.cpu import abi, collectives, int8
from specfx.lowering.cpu.build import library_with
from specfx.lowering.cpu.templates import Refusal, Strided, Template, Widened, template_for
from specfx.lowering.memory import Bounds

_ALIGNMENT = 64

Value = tuple[Any, list[int]]  # a form, and the buffer of each tensor in it
Bound = tuple[abi.Encoded, list[int]]  # a template's call, and the buffer for each of its numbers
Wave = list[Bound]  # calls that need nothing of each other, so no thread waits between them


@dataclass(frozen=True)
class Plan:
    """Calls refer to base addresses: of the tensor inputs, outputs, int8 copies and arena."""

    calls: bytes
    num_calls: int
    libraries: frozenset[str]  # that have the calls' functions
    outputs: list[tuple[Sequence[int], torch.dtype]]
    arena_bytes: int
    rounded: tuple[int8.Weight, ...]
    bounds: Bounds


class _Step(NamedTuple):
    node: Node
    kind: int  # the same for nodes that differ only in their sources
    sources: list[Node]
    rounded: list[int]  # the places among those of the weights that are read as int8
    # It writes to what others may see, or meets other ranks. Attention's crews rely on this too.
    is_alone: bool


class Planner:
    def __init__(self, segment: Graph, refusal: Refusal) -> None:
        self._inputs, self._refusal = inputs_of(segment), refusal
        self._results = segment.output_node().all_input_nodes
        kinds: dict[Any, int] = {}
        self._steps = [_step_of(n, kinds) for n in segment.nodes if n.op == "call_function"]

    def __call__(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Plan:
        if not all(tensor.is_cpu for tensor in tensors):
            raise ArgumentError("a tensor was moved off the CPU after its model was compiled")
        given: list[Value] = [
            (Strided(t.shape, t.stride(), 0, t.dtype), [at]) for at, t in enumerate(tensors)
        ]
        values = dict(zip(self._inputs, [*given, *((n, []) for n in numbers)], strict=True))
        sizes, copies = [0] * len(tensors), dict[int8.Weight, int]()
        waves = self._trace(values, sizes, copies)

        outputs: list[Any] = [values[node] for node in self._results]
        bases = [*range(len(tensors)), *(buffer for _, (buffer,) in outputs), *copies.values()]
        places = {buffer: (base, 0) for base, buffer in enumerate(bases)}
        offsets, arena_bytes = _lay_out_arena(waves, sizes, set(places))
        places.update({buffer: (len(bases), offset) for buffer, offset in offsets.items()})
        calls = [
            call.at(turn, places, buffers)
            for wave in waves
            for turn, (call, buffers) in enumerate(wave)
        ]
        return Plan(
            b"".join(calls),
            len(calls),
            frozenset(starmap(library_with, {call.instance for wave in waves for call, _ in wave})),
            [(form.shape, form.dtype) for form, _ in outputs],
            arena_bytes,
            tuple(copies),
            Bounds(tensors),
        )

    def _trace(
        self, values: dict[Node, Value], sizes: list[int], copies: dict[int8.Weight, int]
    ) -> list[Wave]:
        """Adds each node's value, the size of each new buffer, and the buffer of each copy."""
        templates: dict[tuple[Any, ...], Template] = {}
        waves: list[Wave] = []
        written = set[int]()  # by the last wave, and empty if no call may join that
        for node, kind, sources, rounded, is_alone in self._steps:
            operands = [values[source] for source in sources]
            for place in rounded:
                operands[place] = _copy_of(operands[place], sizes, copies)
            forms = [form for form, _ in operands]
            if (template := templates.get(key := (kind, *forms))) is None:
                template = templates[key] = template_for(node, forms, self._refusal)
            buffers = [buffer for _, own in operands for buffer in own]
            buffers += (made := range(len(sizes), len(sizes) + len(template.sizes)))
            sizes += template.sizes
            values[node] = template.form, [buffers[number] for number in template.buffers]
            for call in template.calls:  # each of which may need the one before
                may_join = written and not is_alone and len(waves[-1]) < abi.MAX_WAVE
                if not (may_join and written.isdisjoint(buffers)):
                    waves.append([])
                    written = set()
                waves[-1].append((call, buffers))
                written = set() if is_alone else written.union(made)
        return waves


def _step_of(node: Node, kinds: dict[Any, int]) -> _Step:
    sources: list[Node] = []
    map_arg((node.args, node.kwargs), sources.append)
    constants = repr(map_arg((node.args, node.kwargs), lambda _: "a source"))
    names = ops.DEFINITIONS[node.target].weights if int8.is_marked(node) else ()
    # The first source is the rows, even if it is a weight too.
    rounded = (
        [at for at, each in enumerate(sources) if at and each in operands_of(node, names)]
        if names
        else []
    )
    kind = kinds.setdefault((node.target, constants), len(kinds))
    return _Step(node, kind, sources, rounded, mutates(node) or node.target in collectives.PLANS)


def _copy_of(matrix: Value, sizes: list[int], copies: dict[int8.Weight, int]) -> Value:
    (shape, strides, offset, dtype), (source,) = matrix
    if (weight := int8.Weight(source, shape, strides, offset)) not in copies:
        copies[weight] = len(sizes)
        sizes.append(0)
    room = FORMATS[int8.FORMAT].shape_for(*shape)
    data = Strided(room, tuple(prod(room[dim + 1 :]) for dim in range(len(room))), 0, torch.uint8)
    return Widened(ops.widen, (data, int8.FORMAT, shape[0], dtype)), [copies[weight]]


def _lay_out_arena(
    waves: list[Wave], sizes: list[int], external: Set[int]
) -> tuple[dict[int, int], int]:
    """Give each intermediate buffer an offset, reusing dead ones of its size: layers repeat."""
    used = [{own[at] for call, own in wave for at in call.buffers} - external for wave in waves]
    last_use = {buffer: step for step, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[int, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    total = 0
    for step, buffers in enumerate(used):
        for buffer in buffers:
            if buffer in offsets:
                continue
            if free[sizes[buffer]]:
                offsets[buffer] = free[sizes[buffer]].pop()
            else:
                offsets[buffer] = total
                total += -(-sizes[buffer] // _ALIGNMENT) * _ALIGNMENT
        for buffer in buffers:
            if last_use[buffer] == step:
                free[sizes[buffer]].append(offsets[buffer])
    return offsets, total
