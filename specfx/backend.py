"""The torch.compile backend: ATen graph -> recognise -> in-place cache writes -> lower."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import Graph, GraphModule

from specfx import dynamo
from specfx.ir import ops
from specfx.ir.errors import ArgumentError, CompileError, SpecfxWarning, summarise
from specfx.ir.graph import is_plain_view, schema_of
from specfx.ir.report import Declined, Report, StageRecord
from specfx.lowering import lower
from specfx.options import Options, parse_options
from specfx.passes import recognise, restore_cache_writes

_NEEDS_NO_GRAD = Declined(
    "gradients",
    "the fast path needs torch.no_grad() or torch.inference_mode(); "
    "with gradients on, the model runs as in eager mode",
)
_TANGENTS = Declined("forward-mode gradients", "with them on, the model runs as in eager mode")

_reports: list[Report] = []


def reports() -> list[Report]:
    """One report for each graph compiled in this process, oldest first."""
    return list(_reports)


class Compiler:
    """Compiles the graphs of one model, and gives each of its warnings once."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reports: list[Report] = []
        self._warned: set[str] = set()

    def __call__(self, captured: GraphModule, inputs: Sequence[Any]) -> dynamo.Function:
        tracing = _tracing_record(captured)
        try:
            compiled = dynamo.through_aten(captured, inputs, partial(self._pipeline, tracing))
        except (dynamo.Restart, SpecfxWarning):
            raise
        except dynamo.RecordsGradients:
            self.report_eager(_NEEDS_NO_GRAD, tracing)
            return captured.forward
        except Exception as error:
            self.fail(error, tracing)
            return captured.forward

        def run(*arguments: Any) -> Any:
            # No guard covers this mode, and kernels would drop its tangents.
            if not dynamo.in_forward_mode_autograd():
                return compiled(*arguments)
            if _TANGENTS.what not in self._warned:
                self.report_eager(_TANGENTS)
            return captured.forward(*arguments)

        return run

    def _pipeline(self, tracing: StageRecord, module: GraphModule) -> dynamo.Function:
        recognised = recognise(module.graph)
        restored = restore_cache_writes(module.graph)
        aten_ops = _count_aten_ops(module.graph)
        lowered = lower(module.graph, self.options.lowering)
        module.graph.lint()
        module.recompile()
        self._publish(
            lowered.name,
            [tracing, recognised, restored, lowered],
            recognised=dict(recognised.changed + restored.changed),
            kernels=dict(lowered.changed),
            aten_ops=aten_ops,
        )
        return module.forward

    def fail(self, error: BaseException, tracing: StageRecord | None = None) -> None:
        """Do what `on_error` says about a failed compile."""
        role, cause = self.options.role, summarise(error)
        if self.options.on_error == "raise":
            remedy = 'if it runs in eager mode, on_error="eager" falls back to that'
            raise CompileError(f"the {role} model failed to compile ({cause}); {remedy}") from error
        self.report_eager(Declined("compiling", f"failed, so it runs eagerly ({cause})"), tracing)

    def report_eager(self, cause: Declined, tracing: StageRecord | None = None) -> None:
        record = tracing or StageRecord("trace")
        record.decline_loudly(cause)
        self._publish("eager", [record])

    def report_skipped(self, breaks: list[Declined]) -> None:
        """Account for code that Dynamo ran eagerly without ever calling the backend."""
        if self.reports and not breaks:  # every call but the first few
            return
        known = {item.reason for report in self.reports for item in report.declined}
        record = StageRecord(
            "trace", declined=[item for item in breaks if item.reason not in known]
        )
        if not self.reports:
            self.report_eager(
                Declined("tracing", "Dynamo captured no graph, so it runs eagerly"), record
            )
        elif record.declined:
            self._publish("eager", [record])

    def _publish(self, lowering: str, records: list[StageRecord], **counts: Any) -> None:
        declined = tuple(item for record in records for item in record.declined)
        self.reports.append(Report(self.options.role, lowering, declined=declined, **counts))
        _reports.append(self.reports[-1])
        for message in (message for record in records for message in record.warnings):
            # By subject, since a second failure may word its cause differently.
            if (subject := message.partition(":")[0]) not in self._warned:
                self._warned.add(subject)
                warnings.warn(
                    f"specfx ({self.options.role}): {message}", SpecfxWarning, stacklevel=2
                )


def _tracing_record(captured: GraphModule) -> StageRecord:
    record = StageRecord("trace")
    if cause := dynamo.graph_break(captured):
        record.declined.append(cause)
    if limit := dynamo.exhausted_limit():
        reason = (
            f"Dynamo's limit of {limit} graphs for this function is reached, so inputs that fit "
            "none of them will run eagerly (see torch._dynamo.config.recompile_limit)"
        )
        record.decline_loudly(Declined("recompiling", reason))
    return record


def _count_aten_ops(graph: Graph) -> dict[str, int]:
    computing = (n for n in graph.nodes if n.target not in ops.NAMES and not is_plain_view(n))
    names = (schema.name.removeprefix("aten::") for n in computing if (schema := schema_of(n)))
    return dict(Counter(names).most_common())


_compilers: WeakKeyDictionary[object, Compiler] = WeakKeyDictionary()


def backend(
    captured: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> dynamo.Function:
    """What `torch.compile(model, backend="specfx", options=...)` calls for each graph."""
    if mode is not None:
        raise ArgumentError(f"specfx has no mode {mode!r}; leave `mode` out")
    compiler = Compiler(parse_options(options or {}))
    if compiler.options.eager:
        raise ArgumentError(
            "eager=True cannot work under torch.compile, which has already traced the model; "
            "use specfx.compile(model, eager=True)"
        )
    if (compilation := dynamo.current_compilation()) is not None:
        compiler = _compilers.setdefault(compilation, compiler)
    return compiler(captured, inputs)
