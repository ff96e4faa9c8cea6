"""Run each stage of a graph on one call's inputs, and compare it op by op with the one before.

Each op goes on from the earlier stage's values, so an error is its own and never adds up. Nothing
stops at a difference, since the other ranks would wait in the next collective.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from specfx import dynamo
from specfx.check import distances
from specfx.ir import ops
from specfx.ir.graph import (
    aten,
    base_of,
    is_plain_view,
    is_uninitialised,
    layers_of,
    name_of,
    source_line,
    value_of,
)
from specfx.ir.layouts import Kind
from specfx.ir.stages import STANDS_FOR, Compilation, Stage
from specfx.ir.transport import parts_of
from specfx.lowering import lower

Values = dict[Node, Any]


class Difference(NamedTuple):
    stage: str
    op: str | None  # None: the results of the whole graph
    size: float
    tokens: int = 0  # of the step, if it was one


class _Follower(Interpreter):
    def __init__(self, stage: Stage, earlier: Values, compilation: Compilation) -> None:
        assert stage.graph is not None
        super().__init__(stage.graph.owning_module or torch.nn.Module(), False, stage.graph)
        self.extra_traceback = False
        self._stage, self._earlier, self._group = stage, earlier, compilation.group
        self.sizes: dict[Node, float] = {}

    def run_node(self, n: Node) -> Any:
        result, old = super().run_node(n), n.meta.get(STANDS_FOR)
        if is_uninitialised(n):  # or a tensor that is filled piece by piece would differ
            return result.zero_()
        expected = self._earlier.get(old) if old else None
        if not (isinstance(result, Tensor) and isinstance(expected, Tensor) and _is_computed(n)):
            return result
        assert self._stage.follows is not None
        is_split = _is_shard(self._stage, n) and not _is_shard(self._stage.follows, old)
        if is_split and self._group:
            whole = expected.reshape(-1, *result.shape[1:])
            expected = parts_of(whole, self._group.size)[self._group.rank]
        own = result[: len(expected)] if is_split else result
        if _maker_of(n).target is ops.moe_route:  # a top-k may come in any order
            self.sizes[n] = distances.worst(own.sort().values, expected.sort().values)
            return result
        self.sizes[n] = distances.worst(own, expected)
        if own.shape != expected.shape or self.sizes[n] == 0:
            return result
        corrected = result.clone()
        (corrected[: len(expected)] if is_split else corrected).copy_(expected)
        return corrected


def _is_shard(stage: Stage, node: Any) -> bool:
    return node in stage.layouts and stage.layouts[node].kind is Kind.TOKENS


def _is_computed(node: Node) -> bool:
    """Not an input, a cache, or a sum that is still on its way."""
    base = base_of(node)
    is_cache = any(each.target is aten.copy_.default for each in (base, *base.users))
    is_awaited = any(name_of(user).endswith("wait_tensor") for user in node.users)
    return not (base.op == "placeholder" or is_cache or is_awaited)


def _maker_of(node: Node) -> Node:
    is_part = is_plain_view(node) or node.target is operator.getitem
    return _maker_of(node.all_input_nodes[0]) if is_part else node


def _described(node: Node, layers: dict[Node, int | None]) -> str:
    node = _maker_of(node)
    layer = "" if layers[node] is None else f" in layer {layers[node]}"
    return name_of(node) + layer + (f" ({source})" if (source := source_line(node)) else "")


def differences(compilation: Compilation, inputs: Sequence[Any]) -> Iterator[Difference]:
    """In the order of the stages, and of the ops in each."""
    values: dict[Stage | None, Values] = {None: {}}
    plain = None
    for stage in (each for each in compilation.stages.kept if each.graph is not None):
        earlier = values[stage.follows]
        if stage.function is None:
            follower = _Follower(stage, earlier, compilation)
            follower.run(*inputs)
            values[stage], sizes = follower.env, follower.sizes
        else:
            sizes = dict(_kernel_errors(earlier, compilation))
        layers = layers_of(next(iter(sizes)).graph) if sizes else {}
        yield from (Difference(stage.title, _described(n, layers), x) for n, x in sizes.items())

        if stage.function:
            results = stage.function(*inputs)
            expected = next(value for node, value in earlier.items() if node.op == "output")
            yield from _of_results(stage.title, results, expected, compilation)
            if plain is not None:
                yield from _of_results("sequence parallel on and off", results, plain, compilation)
            plain = results if plain is None else plain


def _of_results(
    title: str, actual: Any, expected: Any, compilation: Compilation
) -> Iterator[Difference]:
    for ours, theirs in zip(dynamo.tensors_in(actual), dynamo.tensors_in(expected), strict=True):
        if not compilation.report.is_moe or len(distances.by_row(ours, theirs)) > 2:
            yield Difference(title, None, distances.usual(ours, theirs))


def _kernel_errors(values: Values, compilation: Compilation) -> Iterator[tuple[Node, float]]:
    """Each op's kernel by itself, on the operands that its reference had."""
    for node in (each for each in values if each.target in ops.NAMES):
        graph = _alone(node)
        lower(graph, compilation.report.lowering, compilation.npu_chip)
        actual = GraphModule({}, graph)(*(values[each] for each in node.all_input_nodes))
        expected = dynamo.tensors_in(values[node])
        if node.target is ops.moe_route:
            logits = values[node.all_input_nodes[0]]
            actual, expected = (_choices(logits, *each) for each in (actual, expected))
        yield node, max(map(distances.worst, actual, expected))


def _choices(logits: Tensor, weights: Tensor, ids: Tensor) -> list[Tensor]:
    """Their order does not matter, nor which of two equal experts is taken."""
    chosen = logits.gather(-1, ids.clamp(0, logits.shape[-1] - 1))
    return [weights.sort().values, chosen.sort().values]


def _alone(node: Node) -> Graph:
    graph, inputs = Graph(), {}
    for source in node.all_input_nodes:
        inputs[source] = graph.placeholder(source.name)
        inputs[source].meta["val"] = value_of(source)
    results = [call := graph.node_copy(node, inputs.__getitem__)]
    if isinstance(values := value_of(node), tuple | list):
        results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(values))]
        for result, value in zip(results, values, strict=True):
            result.meta["val"] = value
    graph.output(results)
    return graph
