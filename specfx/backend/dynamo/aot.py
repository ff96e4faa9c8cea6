"""From Dynamo's graph to functional ATen, by way of AOTAutograd."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp import autocast_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from specfx.backend.dynamo import Function, computes_tensors, example_of, is_an_op, tensors_in
from specfx.ir.graph import inputs_of


class RecordsGradients(Exception):
    """The graph takes part in autograd, which specfx's ops do not."""


def prepare_for_aten(captured: GraphModule) -> None:
    if _computes_with_gradients(captured):  # the usual case, found without tracing a backward pass
        raise RecordsGradients
    _fix_epsilons(captured)


def through_aten(
    captured: GraphModule, inputs: Sequence[Any], compile_aten: Callable[[GraphModule], Function]
) -> Function:
    """Trace to functional ATen, and wrap `compile_aten`'s result in the handling of aliases."""

    def inference(module: GraphModule, _: Any) -> Any:
        return make_boxed_func(compile_aten(module))

    def training(*_: Any) -> Any:
        raise RecordsGradients

    trace = aot_autograd(
        inference_compiler=inference, fw_compiler=training, keep_inference_input_mutations=True
    )
    # Compiling ahead of time turns these on, for results that can be stored.
    storing = ("bundled_autograd_cache", "force_autograd_cache", "enable_autograd_cache")
    with aot_config.patch({name: False for name in storing if hasattr(aot_config, name)}):
        compiled: Function = trace(captured, inputs)
    return compiled


def aten_graph(module: GraphModule, examples: Sequence[Any]) -> Graph:
    """The trace of a part of the graph that is being compiled."""
    graphs = []

    def keep(traced: GraphModule) -> Function:
        graphs.append(traced.graph)
        return traced

    with torch.no_grad():
        through_aten(module, examples, keep)
    return graphs[0]


def with_graph(captured: GraphModule, graph: Graph) -> GraphModule:
    """Another graph of the same inputs, with Dynamo's record of where those come from."""
    module = GraphModule(captured, graph)
    pairs = zip(*(inputs_of(each) for each in (graph, captured.graph)), strict=True)
    for new, old in [(module, captured), *pairs]:
        vars(new).update({name: value for name, value in vars(old).items() if "source" in name})
    module.meta = captured.meta
    return module


def making_fakes() -> AbstractContextManager[Any]:
    """New tensors are then of the kind that the graph being compiled is traced with."""
    context = TracingContext.get()
    assert context.fake_mode is not None
    return context.fake_mode


def is_plain_fake(value: Any) -> bool:
    return type(value) is FakeTensor and not (value.is_conj() or value.is_neg())


_MODE_CHANGES: dict[Any, int] = {
    autocast_mode._enter_autocast: 1,
    autocast_mode._exit_autocast: -1,
    torch._C._set_grad_enabled: 0,  # a graph that records gradients is not traced
    torch._C._log_api_usage_once: 0,
    operator.setitem: 0,
}


def mode_change(node: Node) -> int | None:
    """1 if a node of Dynamo's graph enters a mode, -1 if it leaves one, and None if unknown."""
    has_a_value = node.op != "call_function" or computes_tensors(node)
    is_a_number = isinstance(example_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    is_known = has_a_value or is_an_op(node.target) or is_a_number
    return _MODE_CHANGES.get(node.target, 0 if is_known else None)


def needs_no_wrapper(graph: Graph) -> bool:
    """Whether the ATen graph being compiled takes and gives just what Dynamo's graph does."""
    known: Any = TracingContext.get().fw_metadata
    inputs = [node.meta.get("desc") for node in inputs_of(graph)]
    results = graph.output_node().meta["desc"]
    return (
        inputs == [PlainAOTInput(place) for place in range(len(inputs))]
        and results == [PlainAOTOutput(place) for place in range(len(results))]
        and not (known.num_outputs_aliased or known.num_mutated_inp_runtime_indices)
        and known.grad_enabled_mutation is None
    )


def static_inputs() -> set[int]:
    """The places of the weights and buffers among the inputs of the ATen graph being compiled."""
    context = TracingContext.try_get()
    return set(context.fw_metadata.static_input_indices if context and context.fw_metadata else ())


def _fix_epsilons(captured: GraphModule) -> None:
    """Guard on the floats that are added under a root, so that they reach ATen as constants.

    `dynamic=True` makes every float attribute a graph input, which would hide each norm's epsilon.
    """
    for node in captured.graph.nodes:
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymFloat) and value.node.has_hint():
            onward = [*node.users, *(later for user in node.users for later in user.users)]
            if any(getattr(n.target, "__name__", n.target) in ("rsqrt", "sqrt") for n in onward):
                guard_scalar(value)


def _computes_with_gradients(captured: GraphModule) -> bool:
    computed = (node for node in captured.graph.nodes if node.op != "placeholder")
    values = tensors_in([node.meta.get("example_value") for node in computed])
    return any(value.grad_fn is not None for value in values)
