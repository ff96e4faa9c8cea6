"""The whole backend, on the one graph that vLLM traces of a model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from specfx.backend import dynamo
from specfx.backend.artifact import Artifact
from specfx.backend.capture import Capture
from specfx.backend.dynamo.aot import needs_no_wrapper
from specfx.backend.dynamo.facts import CannotStore
from specfx.backend.stored import NEEDS_WRAPPER, not_stored
from specfx.errors import CompileError
from specfx.ir.graph import inputs_of, name_of, value_of
from specfx.ir.layouts import REPLICATED
from specfx.ir.origin import Origin
from specfx.ir.report import Declined, PassRecord
from specfx.passes.in_place import WRAPPER
from specfx.passes.recognise import apply_rules
from specfx.vllm import attention, caching, models, private, rules
from specfx.vllm.pieces import InPieces

_TRACED_A_BREAK = (
    "this model breaks its CUDA graphs in Python, which a compiled graph would skip; set "
    "VLLM_USE_BREAKABLE_CUDAGRAPH=0, or take specfx out of the compilation config"
)


class _Vllm(InPieces):
    def __init__(self, model: models.ServedModel, captured: GraphModule) -> None:
        super().__init__(model.config)
        self._model, self._captured = model, captured
        self.serialised = b""
        self.why_not_stored: Declined | None = None

    def capture(
        self, captured: GraphModule, inputs: Sequence[Any], record: PassRecord, needs_names: bool
    ) -> Capture:
        self._model.note_declines(record)
        rules.without_donations(captured.graph)
        captured.recompile()
        # By identity, since Dynamo has left the frame when it compiles ahead of time.
        weights = {
            id(value): Origin((f"{path}.{name}".lstrip("."),), (), value, models.layout_in(module))
            for path, module in self._model.module.named_modules()
            for name, value in (
                *module.named_parameters("", False),
                *module.named_buffers("", False),
            )
        }
        given = zip(inputs_of(captured.graph), inputs, strict=True)
        return Capture(captured.graph, [weights.get(id(x)) or _other(node, x) for node, x in given])

    def recognise(self, graph: Graph) -> Sequence[Declined]:
        _refuse_late_writes(graph, private.attention_ops(self._config))
        apply_rules(graph, [*rules.SUMS, *rules.KERNELS])
        if not private.platform().is_cpu():
            return ()
        return attention.raise_to_pages(graph, self._config)

    def keep(self, artifact: Artifact, graph: Graph) -> None:
        try:
            if not needs_no_wrapper(graph):
                raise CannotStore(NEEDS_WRAPPER)
            self.serialised = caching.serialise(artifact, self._captured, self._model)
        except Exception as error:  # the graph has compiled, and nothing here may undo that
            self.why_not_stored = not_stored(error)


def _refuse_late_writes(graph: Graph, attention_ops: Sequence[str]) -> None:
    """A functional graph writes to its inputs at its end, too late for an indexer's buffer."""
    for node in graph.find_nodes(op="call_function", target=WRAPPER):
        inputs = (base for base in node.kwargs["_all_bases"] if base.op == "placeholder")
        if name_of(node) in attention_ops and any(not free_symbols(value_of(x)) for x in inputs):
            raise CompileError(
                f"{name_of(node)} writes to a buffer of the model, which another op may read "
                "behind the graph's back; use passes_only=True"
            )


def _other(node: Node, value: Any) -> Origin:
    """All ranks of the group are given the same arguments."""
    source = str(node.target)
    is_argument = source.startswith("L_") and not source.startswith("L_self_")
    layout = REPLICATED if is_argument and isinstance(value, Tensor) else None
    return Origin((source.removeprefix("L_").strip("_"),), (), value, layout)


def compile_graph(captured: GraphModule, inputs: Sequence[Any]) -> dynamo.Function:
    model = models.being_compiled()
    if private.has_traced_a_break(model.config):
        raise CompileError(_TRACED_A_BREAK)
    compiler = model.compiler(host := _Vllm(model, captured))
    compiled = compiler(captured, inputs)
    for report in compiler.reporter.reports[-1:]:  # ranks report a failure when they first run
        if host.why_not_stored:
            report.decline(host.why_not_stored)
        private.log(f"specfx: {report}")
    if not host.serialised:
        private.never_store(model.module)
    return caching.Compiled(compiled, host.serialised)
