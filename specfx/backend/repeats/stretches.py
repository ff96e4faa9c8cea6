"""Find the stretches of Dynamo's graph that compute the same thing on other tensors."""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from specfx.backend import dynamo
from specfx.backend.dynamo.aot import is_plain_fake, mode_change
from specfx.ir import ops
from specfx.ir.graph import inputs_of, mutates, operands_of, sources_of

# Below these, a trace of its own costs as much as it saves.
_LEAST_NODES, _LEAST_REPEATS = 8, 3

# A model's layers are told apart by what lies between their attention calls.
_ATTENTION = (F.scaled_dot_product_attention, F.softmax)
_FUNCTION_MODULES = ("torch.nn.functional", "torch.functional")


@dataclass(frozen=True)
class Stretch:
    nodes: list[Node]

    @cached_property
    def inputs(self) -> list[Node]:
        return sources_of(self.nodes)

    @cached_property
    def outputs(self) -> list[Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if not own.issuperset(node.users)]

    def signature(self) -> Hashable:
        """Equal for two stretches that would trace alike."""
        places: Any = {node: _Place(at) for at, node in enumerate([*self.inputs, *self.nodes])}
        calls = (
            (n.target, repr(map_arg((n.args, n.kwargs), places.__getitem__))) for n in self.nodes
        )
        kinds = (metadata_of(dynamo.example_of(node)) for node in self.inputs)
        return (*kinds, *calls, *(places[node] for node in self.outputs))


@dataclass(frozen=True)
class _Place:
    index: int


def metadata_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return repr(
            (value.shape, value.stride(), value.storage_offset(), value.dtype, value.device)
        )
    return repr(value)


def repeated_stretches(graph: Graph) -> list[list[Stretch]]:
    """Groups of like stretches, which take tensors and sizes, and give tensors."""
    if any(map(_reshapes_in_place, graph.nodes)):
        return []  # Dynamo's examples then show only the last of a tensor's layouts
    groups: defaultdict[Hashable, list[Stretch]] = defaultdict(list)
    for stretch in map(_before_views_of_inputs, _cut(graph)):
        takes, gives = ([*map(dynamo.example_of, n)] for n in (stretch.inputs, stretch.outputs))
        if (
            len(stretch.nodes) >= _LEAST_NODES
            and all(isinstance(value, Tensor | SymInt) for value in takes)
            and gives
            and all(isinstance(value, Tensor) for value in gives)
        ):
            groups[stretch.signature()].append(stretch)
    return [group for group in groups.values() if len(group) >= _LEAST_REPEATS]


def lone_writes(graph: Graph) -> list[Node]:
    """The calls of ops whose caches nothing else can see, so that no trace needs to follow them."""
    examples = {node: dynamo.example_of(node) for node in inputs_of(graph)}
    tensors = {node: value for node, value in examples.items() if isinstance(value, Tensor)}
    if not all(map(_is_ordinary, tensors.values())) or any(map(_reshapes_in_place, graph.nodes)):
        return []
    memory = {node: _memory_of(node) for node in tensors}
    sharers = Counter(memory.values())
    writes = [node for node in graph.nodes if node.target in ops.DEFINITIONS and mutates(node)]
    lone = {n for n in memory if sharers[memory[n]] == 1}

    def is_lone(call: Node) -> bool:
        caches, operands = caches_of(call), map(dynamo.example_of, call.all_input_nodes)
        return all(cache in lone and call.args.count(cache) == 1 for cache in caches) and all(
            isinstance(value, Tensor) and _is_ordinary(value) for value in operands
        )

    kept = {node for node in writes if node.users and not node.kwargs and is_lone(node)}
    # Calls that share a cache keep their order among themselves, if all of them are kept.
    return [n for n in writes if n in kept and all(c.users.keys() <= kept for c in caches_of(n))]


def caches_of(call: Node) -> list[Node]:
    return operands_of(call, ops.DEFINITIONS[call.target].mutates)


def _reshapes_in_place(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    if node.op not in ("call_function", "call_method") or not name.endswith("_"):
        return False
    op = getattr(torch.ops.aten, name, None)
    overloads = (getattr(op, each) for each in getattr(op, "overloads", list)())
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _cut(graph: Graph) -> Iterator[Stretch]:
    """The runs of plain calls, wherever the modes are those with which the graph was entered."""
    run, open_modes = list[Node](), 0
    for node in graph.nodes:
        if _is_plain(node) and not open_modes:
            run.append(node)
            continue
        yield Stretch(run)
        run = []
        if (change := mode_change(node)) is None:
            return
        open_modes += change


def _before_views_of_inputs(stretch: Stretch) -> Stretch:
    """A fold gives new tensors, so it ends before one such as the experts' transposed weight."""
    taken = {_memory_of(node) for node in stretch.inputs} - {None}
    while views := [node for node in stretch.outputs if _memory_of(node) in taken]:
        stretch = Stretch(stretch.nodes[: stretch.nodes.index(views[0])])
    return stretch


def _memory_of(node: Node) -> StorageWeakRef | None:
    value = dynamo.example_of(node)
    return StorageWeakRef(value.untyped_storage()) if isinstance(value, Tensor) else None


def _is_plain(node: Node) -> bool:
    """One of torch's own functions, on values that a stretch can take and give."""
    is_function = (
        isinstance(node.target, BuiltinFunctionType)
        or node.target is torch.Size
        or getattr(node.target, "__module__", None) in _FUNCTION_MODULES
    )
    return (
        (node.op == "call_method" or (node.op == "call_function" and is_function))
        and node.target not in (*_ATTENTION, operator.setitem)
        and all(_is_ordinary(dynamo.example_of(each)) for each in (node, *node.all_input_nodes))
    )


def _is_ordinary(value: Any) -> bool:
    """No subclass, and no size that depends on data."""
    if isinstance(value, tuple | list):
        return all(map(_is_ordinary, value))
    if is_plain_fake(value):
        return value.layout == torch.strided and _is_ordinary(value.shape)
    return type(value) is int or (isinstance(value, SymInt) and value.node.has_hint())
