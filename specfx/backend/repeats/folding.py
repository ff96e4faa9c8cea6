"""Stand one call in for each repeated stretch while a graph is traced, and expand it afterwards."""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import has_side_effect
from torch.multiprocessing.reductions import StorageWeakRef

from specfx.backend import dynamo
from specfx.backend.dynamo import aot
from specfx.backend.dynamo.aot import (
    aten_graph,
    making_fakes,
    prepare_for_aten,
    with_graph,
)
from specfx.backend.repeats.stretches import (
    Stretch,
    caches_of,
    lone_writes,
    metadata_of,
    repeated_stretches,
)
from specfx.errors import SpecfxError
from specfx.ir import ops
from specfx.ir.editing import replace_results
from specfx.ir.graph import inputs_of, is_number, mutates, subgraph, value_of
from specfx.ir.shapes import span_of

_PLACE = "specfx_place"  # of the node in a stretch that a traced node comes from
_PROVENANCE = ("stack_trace", "nn_module_stack")


@dataclass(frozen=True)
class _Fold:
    stretch: Stretch
    template: Graph  # the ATen trace of the first stretch of its group


_folds: ContextVar[Sequence[_Fold]] = ContextVar("specfx_folds")


def _folded(index: int, tensors: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    raise SpecfxError("a folded stretch is expanded before its graph runs")


def _folded_results(index: int, *_: Any) -> list[Tensor]:
    return list(map(_empty_as, value_of(_results(_folds.get()[index].template))))


folded = has_side_effect(ops.register(_folded, _folded_results))  # it may hide a write


def through_aten(
    captured: GraphModule,
    inputs: Sequence[Any],
    compile_aten: Callable[[GraphModule], dynamo.Function],
) -> dynamo.Function:
    """As `aot.through_aten`, in less time."""
    prepare_for_aten(captured)
    folds = [
        _Fold(stretch, template)
        for group in repeated_stretches(captured.graph)
        if (template := _trace(group)) is not None
        for stretch in group
    ]
    folds += (_Fold(Stretch([node]), _as_written(node)) for node in lone_writes(captured.graph))
    if not folds:
        return aot.through_aten(captured, inputs, compile_aten)

    def expand_and_compile(module: GraphModule) -> dynamo.Function:
        _expand(module.graph, folds)
        return compile_aten(module)

    token = _folds.set(folds)
    try:
        short = with_graph(captured, _fold(captured.graph, folds))
        return aot.through_aten(short, inputs, expand_and_compile)
    finally:
        _folds.reset(token)


def _graph_of(stretch: Stretch) -> Graph:
    graph = subgraph(stretch.inputs, stretch.nodes, stretch.outputs)
    for place, node in enumerate(list(graph.nodes)[len(stretch.inputs) : -1]):
        node.meta["custom"] = {_PLACE: place}
    return graph


def _trace(group: list[Stretch]) -> Graph | None:
    """None unless each stretch of the group is a function that gives new tensors."""
    stretch = group[0]
    with making_fakes():
        examples = [_empty_as(dynamo.example_of(source)) for source in stretch.inputs]
    template = aten_graph(GraphModule({}, _graph_of(stretch)), examples)

    given, results = inputs_of(template), _results(template)
    expected = [metadata_of(dynamo.example_of(node)) for node in stretch.outputs]
    taken, made = (_storages(value_of(nodes)) for nodes in (given, results))
    is_sound = (
        [metadata_of(value) for value in value_of(results)] == expected
        and not any(mutates(node) or node.op == "get_attr" for node in template.nodes)
        and set(taken).isdisjoint(made)
        and all(
            _is_only_read(each.outputs[place])
            for place, storage in enumerate(made)
            if made.count(storage) > 1
            for each in group
        )
    )
    return template if is_sound else None


def _as_written(node: Node) -> Graph:
    """A template that keeps a write. To functionalize one takes longer than to trace a layer."""
    graph = subgraph(node.all_input_nodes, [node], [node])
    (call,) = _results(graph)
    with making_fakes():
        call.meta = {"val": _empty_as(dynamo.example_of(node)), "custom": {_PLACE: 0}}
    return graph


def _is_only_read(result: Node) -> bool:
    """A fold hides that its results share memory, which matters once one is written to."""
    return all(
        user.target is F.scaled_dot_product_attention
        or (user.target in ops.DEFINITIONS and result not in caches_of(user))
        for user in result.users
    )


def _results(graph: Graph) -> list[Node]:
    results: Any = graph.output_node().args[0]
    return list(results)


def _storages(values: Sequence[Any]) -> list[StorageWeakRef]:
    return [StorageWeakRef(v.untyped_storage()) for v in values if isinstance(v, Tensor)]


def _empty_as(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    shape, strides = value.shape, value.stride()
    empty = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    if metadata_of(empty) == metadata_of(value):
        return empty
    offset = value.storage_offset()
    return empty.new_empty(offset + span_of(value)).as_strided(shape, strides, offset)


def _fold(graph: Graph, folds: Sequence[_Fold]) -> Graph:
    short, copies = Graph(), dict[Node, Node]()
    starts = {fold.stretch.nodes[0]: index for index, fold in enumerate(folds)}
    hidden = {node for fold in folds for node in fold.stretch.nodes}
    for node in graph.nodes:
        if node not in hidden:
            copies[node] = short.node_copy(node, copies.__getitem__)
        elif (index := starts.get(node)) is not None:
            stretch = folds[index].stretch
            tensors = [copies[source] for source in stretch.inputs if not _is_size(source)]
            sizes = [copies[source] for source in stretch.inputs if _is_size(source)]
            call = short.call_function(folded, (index, tensors, sizes))
            for place, result in enumerate(stretch.outputs):
                copies[result] = short.call_function(operator.getitem, (call, place))
    return short


def _is_size(source: Node) -> bool:
    return isinstance(dynamo.example_of(source), SymInt)


def _expand(graph: Graph, folds: Sequence[_Fold]) -> None:
    for call in graph.find_nodes(op="call_function", target=folded):
        arguments: Any = call.args
        fold, tensors, sizes = folds[arguments[0]], iter(arguments[1]), iter(arguments[2])
        given = [next(sizes if _is_size(source) else tensors) for source in fold.stretch.inputs]
        copies = dict(zip(inputs_of(fold.template), given, strict=True))
        for node in filter(lambda node: node.op == "call_function", fold.template.nodes):
            with graph.inserting_before(call):
                copies[node] = graph.node_copy(node, copies.__getitem__)
            if (place := copies[node].meta.pop("custom", {}).get(_PLACE)) is not None:
                origin = fold.stretch.nodes[place].meta
                copies[node].meta.update({key: origin[key] for key in _PROVENANCE if key in origin})
        replace_results(call, [copies[result] for result in _results(fold.template)])
    _share_sizes(graph)
    graph.eliminate_dead_code()


def _share_sizes(graph: Graph) -> None:
    """Take each size from where it first appears, as one whole trace would."""
    first: dict[Any, Node] = {}
    for node in filter(is_number, graph.nodes):
        if isinstance(size := value_of(node), SymInt):
            node.replace_all_uses_with(first.setdefault(size.node.expr, node))
