"""Dynamo's and AOTAutograd's private interfaces. This file has the small ones that many share."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import eval_frame, exc
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._guards import TracingContext
from torch._logging._internal import LazyTraceHandler, trace_log, trace_structured
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_leaves

from specfx.backend.dynamo.frames import headline
from specfx.errors import SpecfxError
from specfx.ir.report import Declined

Function = Callable[..., Any]

# Dynamo signals "trace again" through the backend with this; it is no failure.
Restart = exc.RestartAnalysis
TracingError = exc.TorchDynamoException
# What a backend must return when a host compiles ahead of time.
Serializable = SerializableCallable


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


def forward_of(module: GraphModule) -> Function:
    """A lazy module's own `forward` calls the module, which would run the user's global hooks."""
    _LazyGraphModule.force_recompile(module)
    return module.forward


def is_an_op(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_a_higher_order_op(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def in_forward_mode_autograd() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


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
