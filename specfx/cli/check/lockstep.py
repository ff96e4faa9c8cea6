"""Run each stage of a graph on one call's inputs, and compare it op by op with the one before.

Each op goes on from the earlier stage's values, so an error is its own and never adds up. Nothing
stops at a difference, since the other ranks would wait in the next collective.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from specfx.backend import dynamo
from specfx.cli.check import distances
from specfx.cli.check.rounding import InIntegers, Widened, jittered, rounding_of
from specfx.ir import ops
from specfx.ir.comm.transport import parts_of
from specfx.ir.graph import (
    aten,
    base_of,
    copy_of,
    inputs_of,
    is_plain_view,
    is_uninitialised,
    layers_of,
    main_device,
    name_of,
    reachable,
    source_line,
    sources_of,
    value_of,
    written_by,
)
from specfx.ir.layouts import Kind
from specfx.ir.stages import STANDS_FOR, Compilation, Stage
from specfx.lowering import lower, lowering_for

Values = dict[Node, Any]

_DRAWS = 4


class Difference(NamedTuple):
    stage: str
    op: str | None  # None: the results of the whole graph
    size: float
    noise: float = 0.0  # how far rounding was seen to move the same value
    tokens: int = 0  # of the step, if it was one


class _Follower(Interpreter):
    def __init__(self, stage: Stage, earlier: Values, compilation: Compilation) -> None:
        assert stage.graph is not None
        super().__init__(stage.graph.owning_module or torch.nn.Module(), False, stage.graph)
        self.extra_traceback = False
        self._stage, self._earlier, self._group = stage, earlier, compilation.group
        self.sizes: dict[Node, float] = {}

    def map_nodes_to_values(self, args: Any, n: Node) -> Any:
        def value(source: Node) -> Any:
            return Interpreter.run_node(self, source) if _is_widened(source) else self.env[source]

        return map_arg(args, value)

    def run_node(self, n: Node) -> Any:
        if _is_widened(n):
            return None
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


def _is_widened(node: Node) -> bool:
    """Such a weight is made for each op that reads it. To keep all would hold the model widened."""
    return base_of(node).target in ops.WIDENINGS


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


def differences(
    compilation: Compilation, inputs: Sequence[Any], dtype: torch.dtype
) -> Iterator[Difference]:
    """In the order of the stages, and of the ops in each. `dtype` is the model's."""
    values: dict[Stage | None, Values] = {None: {}}
    plain, noises = None, list[float]()
    restore = _saved(_written_inputs(compilation.stages.kept[0], inputs))
    for stage in (each for each in compilation.stages.kept if each.graph is not None):
        earlier = values[stage.follows]
        restore()
        if stage.function is None:
            follower = _Follower(stage, earlier, compilation)
            follower.run(*inputs)
            values[stage], sizes = follower.env, {n: (x, 0.0) for n, x in follower.sizes.items()}
        else:
            sizes = dict(_kernel_errors(earlier, compilation, dtype))
        layers = layers_of(next(iter(sizes)).graph) if sizes else {}
        yield from (Difference(stage.title, _described(n, layers), *x) for n, x in sizes.items())

        if stage.function:
            output, expected = next(each for each in earlier.items() if each[0].op == "output")
            if plain is None:
                module = GraphModule(output.graph.owning_module or {}, copy_of(output.graph))
                noises = _noises(partial(module, *inputs), restore, expected, compilation, dtype)
            restore()
            results = stage.function(*inputs)
            yield from _of_results(stage.title, results, expected, noises, compilation)
            if plain is not None:
                title = "sequence parallel on and off"
                yield from _of_results(title, results, plain, noises, compilation)
            plain = results if plain is None else plain


def _written_inputs(traced: Stage, inputs: Sequence[Any]) -> list[Tensor]:
    assert traced.graph is not None
    copies = traced.graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {copy.args[0] for copy in copies}
    written.update(base_of(each) for node in traced.graph.nodes for each in written_by(node))
    return [x for node, x in zip(inputs_of(traced.graph), inputs, strict=True) if node in written]


def _saved(states: list[Tensor]) -> Callable[[], None]:
    """What puts their values back. A run moves a recurrent state on, and all must start alike."""
    copies = [state.clone() for state in states]

    def restore() -> None:
        for state, copy in zip(states, copies, strict=True):
            state.copy_(copy)

    return restore


def _noises(
    run: Callable[[], Any],
    restore: Callable[[], None],
    expected: Any,
    compilation: Compilation,
    dtype: torch.dtype,
) -> list[float]:
    """For each result of `run`, how far the roundings that the model allows move it."""
    by_mode = []
    for mode in filter(None, (Widened(dtype), rounding_of(compilation.report))):
        restore()
        with mode:
            results = dynamo.tensors_in(run())
        by_mode.append(map(distances.noise, dynamo.tensors_in(expected), results))
    return [sum(filter(math.isfinite, sizes)) for sizes in zip(*by_mode, strict=True)]


def _of_results(
    title: str, actual: Any, expected: Any, noises: list[float], compilation: Compilation
) -> Iterator[Difference]:
    results = zip(dynamo.tensors_in(actual), dynamo.tensors_in(expected), noises, strict=True)
    for ours, theirs, noise in results:
        if not compilation.report.is_moe or len(distances.by_row(ours, theirs)) > 2:
            yield Difference(title, None, distances.usual(ours, theirs), noise)


def _kernel_errors(
    values: Values, compilation: Compilation, dtype: torch.dtype
) -> Iterator[tuple[Node, tuple[float, float]]]:
    """Each op's kernel by itself, on the operands that its reference had: its error and noise."""
    for node in (each for each in values if each.target in ops.DEFINITIONS):
        if _is_widened(node):  # it is judged with the op that reads it
            continue
        graph, sources = _alone(node)
        operands = [values[each] for each in sources]
        restore = _saved([values[each] for each in written_by(node)])
        rounded = set(inputs_of(graph)) if compilation.report.reads_int8_copies else None
        lowering = lowering_for(
            compilation.report.lowering, main_device(node.graph), compilation.npu_chip
        )
        record = lower(graph, lowering, int8_weights=rounded)
        actual, expected = GraphModule({}, graph)(*operands), dynamo.tensors_in(values[node])
        if node.target is ops.moe_route:
            actual, expected = (_choices(operands[0], *each) for each in (actual, expected))
        size, noise = max(map(distances.worst, actual, expected)), 0.0
        if size > distances.bound_for_one_op(dtype) and node.target is not ops.moe_route:
            own = replace(compilation.report, kernels=dict(record.changed))
            noise = _sensitivity(node, operands, restore, expected, rounding_of(own))
        yield node, (size, noise)


def _sensitivity(
    node: Node,
    operands: list[Any],
    restore: Callable[[], None],
    expected: list[Tensor],
    rounding: InIntegers | None,
) -> float:
    """How far an op's reference moves when its operands are rounded as a kernel may round them."""
    reference, moved = GraphModule({}, _alone(node)[0]), []
    for seed in range(1 if rounding else _DRAWS):  # one near tie may decide a jittered draw
        restore()
        with rounding or nullcontext():
            moved.append(reference(*(operands if rounding else jittered(operands, seed))))
    sizes = (size for results in moved for size in map(distances.worst, results, expected))
    return max(filter(math.isfinite, sizes), default=0.0)


def _choices(logits: Tensor, weights: Tensor, ids: Tensor) -> list[Tensor]:
    """Their order does not matter, nor which of two equal experts is taken."""
    chosen = logits.gather(-1, ids.clamp(0, logits.shape[-1] - 1))
    return [weights.sort().values, chosen.sort().values]


def _alone(node: Node) -> tuple[Graph, list[Node]]:
    """A graph of one op and of what widens its weights, and the nodes that are its inputs."""
    members = sorted(reachable([node], lambda each: filter(_is_widened, each.all_input_nodes)))
    sources = sources_of(members)
    graph, copies = Graph(), {}
    for source in sources:
        copies[source] = graph.placeholder(source.name)
        copies[source].meta["val"] = value_of(source)
    for member in members:
        copies[member] = graph.node_copy(member, copies.__getitem__)
    results = [call := copies[node]]
    if isinstance(values := value_of(node), tuple | list):
        results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(values))]
        for result, value in zip(results, values, strict=True):
            result.meta["val"] = value
    graph.output(results)
    return graph, sources
