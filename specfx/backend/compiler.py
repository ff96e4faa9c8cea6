"""The torch.compile backend: trace to ATen, run the pipeline, and handle a failure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import GraphModule

from specfx.backend import dynamo, repeats
from specfx.backend.artifact import Artifact
from specfx.backend.capture import Capture
from specfx.backend.counts import count_aten_ops
from specfx.backend.dispatch import Dispatcher
from specfx.backend.dynamo.aot import RecordsGradients, static_inputs
from specfx.backend.dynamo.current import current_compilation
from specfx.backend.dynamo.exporting import export_frame
from specfx.backend.dynamo.frames import KeepsRecompiling, exhausted_limit
from specfx.backend.dynamo.guards import (
    grows_a_list,
    guard_hooks_and_methods,
    has_python_effects,
    traced_users_code,
)
from specfx.backend.host import Host
from specfx.backend.model_contexts import ModelContexts
from specfx.backend.origins import in_aten_order
from specfx.backend.pipeline import Lowered, Unit, run_passes
from specfx.backend.replay import Recordings, replayed
from specfx.backend.reporter import Call, Reporter
from specfx.backend.scopes import scope, tokens_in
from specfx.errors import ArgumentError, CompileError, SpecfxWarning, VerificationError, summarise
from specfx.ir.report import COMPILING, Declined, PassRecord, Report
from specfx.ir.stages import Stages
from specfx.options import Options, parse_options, warn_of_unused
from specfx.parallel.agreement import Agreement, PeerFailed
from specfx.parallel.replication import group_among, input_layouts
from specfx.passes.layouts import main_group
from specfx.passes.mixtures import computes_experts

_NEEDS_NO_GRAD = Declined(
    "gradients",
    "the fast path needs torch.no_grad() or torch.inference_mode(); "
    "with gradients on, the model runs as in eager mode",
)
_TANGENTS = Declined("forward-mode gradients", "with them on, the model runs as in eager mode")


class Compiler:
    """Compiles the graphs of one model.

    With `caller_replays`, a report says whether its graph can be replayed, and the caller does it.
    """

    def __init__(
        self,
        options: Options,
        agreement: Agreement | None = None,
        model: Any = None,
        caller_replays: bool = False,
        host: Host | None = None,
    ) -> None:
        self._caller_replays, self._host = caller_replays, host or Host()
        self._keeps_guards = host is None  # a serving engine drops them
        self.options, self.contexts = options, ModelContexts(options, model)
        self._agreement = agreement or Agreement()
        self.reporter = Reporter(options, self.contexts, self._agreement)
        self.has_run_users_code = False  # in a graph, since the caller that replays last reset this

    def __call__(self, captured: GraphModule, inputs: Sequence[Any]) -> dynamo.Function:
        if self._keeps_guards:
            guard_hooks_and_methods()
        if self._caller_replays and grows_a_list():
            raise KeepsRecompiling(
                "a hook or a module adds to a list, which each time needs a new graph"
            )
        tracing, as_captured = _tracing_record(captured), self.as_captured(captured)
        stages = self.reporter.new_stages()
        has_users_code = self._caller_replays and traced_users_code()
        try:
            capture = self._host.capture(captured, inputs, tracing, stages.is_wanted)
            self._agreement.group = self._agreement.group or group_among(capture.origins)
            pipeline = partial(self._pipeline, tracing, capture, stages)
            compiled = repeats.through_aten(captured, inputs, pipeline)
        except (dynamo.Restart, SpecfxWarning):
            raise
        except RecordsGradients:
            self._classify(captured)
            self.reporter.report_eager(_NEEDS_NO_GRAD, tracing)
            return as_captured
        except Exception as error:
            self._classify(captured)
            if stages.kept:  # how far it came
                stages.note("failed", summarise(error))
                self.reporter.show(Report(self.options.role, "none"), stages)
            return self._failed(as_captured, error, tracing)
        export_frame(captured)

        def run(*arguments: Any) -> Any:
            nonlocal compiled
            self.has_run_users_code |= has_users_code
            # No guard covers this mode, and kernels would drop its tangents.
            if dynamo.in_forward_mode_autograd():
                if not self.reporter.has_warned_of(_TANGENTS):
                    self.reporter.report_eager(_TANGENTS)
                return as_captured(*arguments)
            try:
                results = compiled(*arguments)
            except PeerFailed as failure:
                self.fail(failure)
                compiled = as_captured
                return compiled(*arguments)
            for calls in () if compiled is as_captured else self.reporter.watchers:
                calls[-1].outer = Call(run, arguments, results)
            return results

        return run

    def as_captured(self, captured: GraphModule) -> dynamo.Function:
        """Dynamo's graph, run eagerly in this model's context."""

        def run(*arguments: Any) -> Any:
            group = self._agreement.group
            with scope(lambda: self.contexts.of_eager_code(tokens_in(arguments, {}), group)):
                return dynamo.forward_of(captured)(*arguments)

        return run

    def _classify(self, captured: GraphModule) -> None:
        self.contexts.classify_graph(computes_experts(captured.graph, dynamo.example_of))

    def _pipeline(
        self, tracing: PassRecord, capture: Capture, stages: Stages, module: GraphModule
    ) -> dynamo.Function:
        graph = module.graph
        unit = Unit(graph, self.options, stages, self._host.recognise, static_inputs())
        if stages.is_wanted:
            stages.input_names = [o.names[0] for o in in_aten_order(graph, capture.origins)]
            stages.keep("traced", graph, f"{sum(count_aten_ops(graph).values())} ATen ops")
        self._agreement.group = main_group(graph) or self._agreement.group
        run_passes(unit, last="in_place")
        group = main_group(graph)  # a host's collectives show only now
        self._agreement.group = group or self._agreement.group
        unit.is_moe = self.contexts.classify_graph(computes_experts(graph))
        if group and group.size > 1:
            origins = in_aten_order(graph, capture.origins)
            unit.group, unit.inputs = group, input_layouts(origins, group, self.options.replicated)
        run_passes(unit, first="layouts")
        has_effects = self._caller_replays and has_python_effects()
        artifact = Artifact.of(unit, tracing, capture, self._caller_replays, has_effects)
        self._host.keep(artifact, graph)
        return self.bind(artifact, stages)

    def bind(self, artifact: Artifact, stages: Stages | None = None) -> Dispatcher:
        """Publish an artifact's report, and make the function that runs it for this model."""
        report, hosting = artifact.report, PassRecord("host")
        plain, *sharded = (
            replace(each, function=self._host.function_of(each, hosting))
            for each in artifact.variants
        )
        self.contexts.classify_graph(report.is_moe)
        report = replace(report, calls=dict(report.calls), replays=dict(report.replays))
        if report.replays and not self._caller_replays:
            recordings = Recordings(self.reporter.decline_loudly)
            function = replayed(
                plain.function, artifact.device, artifact.in_place, recordings, report.replays
            )
            plain = replace(plain, function=function)
        if due := [record.joint_check for record in artifact.records if record.joint_check]:
            sharded = [self._checked_first(each, due, report.lowering) for each in sharded]
        report = self.reporter.publish(report, [*artifact.records, hosting], stages)
        return Dispatcher(
            artifact, plain, sharded, report, self.contexts, self._agreement, self.reporter
        )

    def _checked_first(
        self, lowered: Lowered, due: list[Callable[[], Declined | None]], lowering: str
    ) -> Lowered:
        def run(*inputs: Any) -> Any:
            if due and (declined := due.pop()()):
                record = PassRecord("agree", declined=[declined])
                self.reporter.publish(self.reporter.blank(lowering), [record])
            return lowered.function(*inputs)

        return replace(lowered, function=run)

    def _failed(
        self, as_captured: dynamo.Function, error: Exception, tracing: PassRecord
    ) -> dynamo.Function:
        if not self._agreement.concerns_others:
            self.fail(error, tracing)
            return as_captured
        is_known = False

        def run(*arguments: Any) -> Any:
            # Not while compiling: ranks meet only where they all run the graph.
            nonlocal is_known
            if not is_known:
                self.tell_other_ranks(error)
                self.fail(error, tracing)
                is_known = True
            return as_captured(*arguments)

        return run

    def tell_other_ranks(self, error: BaseException) -> None:
        """A rank that ran eagerly on its own would not meet the others' collectives."""
        if self.options.on_error == "eager" or not self._agreement.is_settled:
            self._agreement.tell_of_failure(summarise(error))

    def give_up(self, cause: KeepsRecompiling) -> None:
        """Go eager whatever `on_error` says, since nothing has failed."""
        self._agreement.tell_of_turning_eager(str(cause))
        self.reporter.report_eager(Declined(COMPILING, f"{cause}, so the model runs eagerly"))

    def fail(self, error: BaseException, tracing: PassRecord | None = None) -> None:
        """Do what `on_error` says about a failed compile."""
        role = self.options.role
        cause = str(error) if isinstance(error, PeerFailed) else summarise(error)
        if self.options.on_error == "raise":
            if isinstance(error, VerificationError):
                raise error
            remedy = 'if it runs in eager mode, on_error="eager" falls back to that'
            raise CompileError(f"the {role} model failed to compile ({cause}); {remedy}") from error
        fallback = Declined(COMPILING, f"failed, so it runs eagerly ({cause})")
        self.reporter.report_eager(fallback, tracing)


def _tracing_record(captured: GraphModule) -> PassRecord:
    record = PassRecord("trace")
    if cause := dynamo.graph_break(captured):
        record.declined.append(cause)
    if limit := exhausted_limit():
        reason = (
            f"Dynamo's limit of {limit} graphs for this function is reached, so inputs that fit "
            "none of them will run eagerly (see torch._dynamo.config.recompile_limit)"
        )
        record.decline_loudly(Declined("recompiling", reason))
    return record


_compilers: WeakKeyDictionary[object, Compiler] = WeakKeyDictionary()


def backend(
    captured: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> dynamo.Function:
    """What `torch.compile(model, backend="specfx", options=...)` calls for each graph."""
    if mode not in (None, "reduce-overhead"):
        raise ArgumentError(f"specfx has no mode {mode!r}; its only one is 'reduce-overhead'")
    compiler = Compiler(parse_options({"replay": True} if mode else options or {}))
    if compiler.options.eager:
        raise ArgumentError(
            "eager=True cannot work under torch.compile, which has already traced the model; "
            "use specfx.compile(model, eager=True)"
        )
    warn_of_unused(compiler.options)
    if (compilation := current_compilation()) is not None:
        compiler = _compilers.setdefault(compilation, compiler)
    return compiler(captured, inputs)
