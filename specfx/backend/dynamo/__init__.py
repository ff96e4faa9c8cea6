"""Every use of Dynamo's and AOTAutograd's private interfaces."""

import operator
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import convert_frame, eval_frame, exc
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch._logging._internal import LazyTraceHandler, trace_log, trace_structured
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp import autocast_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_leaves

from specfx.backend.dynamo.frames import Frames, current_translator, headline
from specfx.errors import SpecfxError
from specfx.ir.graph import is_torchs
from specfx.ir.report import Declined

Function = Callable[..., Any]

# Dynamo signals "trace again" through the backend with this; it is no failure.
Restart = exc.RestartAnalysis
TracingError = exc.TorchDynamoException
# What a backend must return when a host compiles ahead of time.
Serializable = SerializableCallable


class RecordsGradients(Exception):
    """The graph takes part in autograd, which specfx's ops do not."""


def compile_apart(function: Function, backend: Function, whole: bool) -> Function:
    """`torch.compile` with a budget of recompiles, and a memory of sizes seen, of its own."""
    return Frames(function, backend, whole)


def is_switched_off() -> bool:
    return bool(torch._dynamo.config.disable)


def refuse_if_traced(message: str) -> None:
    """Under Dynamo, or in what it leaves to AOTAutograd. Other threads' compiles do not count."""
    if torch.compiler.is_dynamo_compiling() or TracingContext.try_get() is not None:
        _raise_while_tracing(message)


# Dynamo would take a traced `raise` for a graph break, and go on. This function it calls itself.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _raise_while_tracing(message: str) -> None:
    raise SpecfxError(message)


def uncompiled(model: Function) -> Function:
    return model._orig_mod if isinstance(model, eval_frame.OptimizedModule) else model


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
    pairs = zip(
        *(each.find_nodes(op="placeholder") for each in (graph, captured.graph)), strict=True
    )
    for new, old in [(module, captured), *pairs]:
        vars(new).update({name: value for name, value in vars(old).items() if "source" in name})
    module.meta = captured.meta
    return module


def forward_of(module: GraphModule) -> Function:
    """A lazy module's own `forward` calls the module, which would run the user's global hooks."""
    _LazyGraphModule.force_recompile(module)
    return module.forward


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


def is_an_op(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_a_higher_order_op(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def needs_no_wrapper(graph: Graph) -> bool:
    """Whether the ATen graph being compiled takes and gives just what Dynamo's graph does."""
    known: Any = TracingContext.get().fw_metadata
    inputs = [node.meta.get("desc") for node in graph.find_nodes(op="placeholder")]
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


def in_forward_mode_autograd() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def current_compilation() -> object | None:
    """An object that stands for the `torch.compile` call whose graph is being compiled."""
    translator = current_translator()
    return None if translator is None else translator.output.compiler_fn


def frame_scope() -> dict[str, Any]:
    """The variables of the frame being compiled, under the names that Dynamo's sources use."""
    translator = current_translator()
    return {} if translator is None else {"L": translator.f_locals, "G": translator.f_globals}


def is_outermost_frame() -> bool:
    """Whether the frame being compiled is the call's first, and not one behind a graph break."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
    converting = [index for index, file in enumerate(files) if file == convert_frame.__file__]
    callers = files[converting[-1] + 1 :] if converting else []
    first = next(
        (file for file in callers if not is_torchs(file) or file == eval_frame.__file__), None
    )
    return first in (None, eval_frame.__file__)


def frame_place() -> str:
    """Such as `forward@12`: the function being compiled, and the line where this graph begins."""
    code = current_translator().f_code
    resumed = re.fullmatch(r"torch_dynamo_resume_in_(.+)_at_(\d+)", code.co_name)
    return "@".join(resumed.groups() if resumed else (code.co_name, str(code.co_firstlineno)))


def example_of(node: Node) -> Any:
    """The fake value of a node in Dynamo's own graph."""
    return node.meta.get("example_value")


def computes_tensors(node: Node) -> bool:
    return bool(tensors_in(example_of(node)))


def graph_break(captured: GraphModule) -> Declined | None:
    cause = getattr(captured, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    source = next(
        (f"{frame.filename}:{frame.lineno}" for frame in reversed(cause.user_stack)), None
    )
    return Declined("graph break", headline(cause.reason), source)


def root_cause(error: BaseException) -> BaseException:
    """The backend's or an op's own exception, where Dynamo has only wrapped it."""
    if isinstance(error, exc.BackendCompilerFailed):
        return error.inner_exception
    if isinstance(error, exc.InternalTorchDynamoError) and isinstance(
        error.__context__, SpecfxError
    ):
        return error.__context__
    while isinstance(error, exc.TorchRuntimeError) or "fake tensors" in str(error):
        if (inner := error.__cause__ or error.__context__) is None:
            break
        error = inner
    return error


def writes_a_trace() -> bool:
    """Whether TORCH_TRACE is on."""
    return any(isinstance(each, LazyTraceHandler) and each.root_dir for each in trace_log.handlers)


def add_to_trace(name: str, text: str) -> None:
    trace_structured(
        "artifact", lambda: {"name": name, "encoding": "string"}, payload_fn=lambda: text
    )


def mark_dynamic(tensor: torch.Tensor, dims: Sequence[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))


@contextmanager
def dynamic_dims(marks: Sequence[tuple[torch.Tensor, Sequence[int]]]) -> Iterator[None]:
    """Mark the caller's tensors for a while. A mark left on one would steer other compilers."""
    before = [set(vars(tensor)) for tensor, _ in marks]
    for tensor, dims in marks:
        if not any("dynamo" in name for name in list(vars(tensor))):  # the caller's own marks stand
            mark_dynamic(tensor, dims)
    try:
        yield
    finally:
        for (tensor, _), names in zip(marks, before, strict=True):
            for name in vars(tensor).keys() - names:
                if "dynamo" in name:
                    vars(tensor).pop(name, None)


@contextmanager
def without_special_case_for_one() -> Iterator[None]:
    """Trace so that a dynamic size may be 1 too, which otherwise gets a graph of its own."""
    # Each `config.patch` leaves a ContextVar in its thread for good, and every step comes here.
    before, shape_config.backed_size_oblivious = shape_config.backed_size_oblivious, True
    try:
        yield
    finally:
        shape_config.backed_size_oblivious = before


def frozen_inductor(model: Function) -> Function:
    """The benchmark's peer. Dynamo must see the setting too, or the weights stay graph inputs."""
    from torch._inductor import config

    compiled = torch.compile(model, dynamic=False, options={"freezing": True})

    def call(*args: Any, **kwargs: Any) -> Any:
        with config.patch(freezing=True):
            return compiled(*args, **kwargs)

    return call
