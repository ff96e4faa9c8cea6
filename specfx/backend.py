"""The torch.compile backend: ATen graph -> recognise -> parallelise -> verify -> lower."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import Graph, GraphModule

from specfx import dynamo
from specfx.agreement import Agreement, PeerFailed
from specfx.capture import Capture
from specfx.context import scope, tokens_in
from specfx.dispatch import Dispatcher, Lowered, token_counter
from specfx.host import Host
from specfx.ir import collectives, ops
from specfx.ir.errors import (
    ArgumentError,
    CompileError,
    SpecfxWarning,
    VerificationError,
    summarise,
)
from specfx.ir.graph import copy_of, is_plain_view, main_device, schema_of
from specfx.ir.report import Declined, Report, StageRecord
from specfx.lowering import lower
from specfx.model_contexts import ModelContexts
from specfx.options import Options, parse_options
from specfx.parallel.replication import group_among
from specfx.passes import main_group, recognise, restore_cache_writes
from specfx.passes.in_place import write_to_fresh_tensors
from specfx.passes.mixtures import computes_experts
from specfx.passes.verify import guards_of, verify_no_new_guards
from specfx.replay import Recordings, plan_replay, replayed
from specfx.variants import count_collectives, parallelise

_NEEDS_NO_GRAD = Declined(
    "gradients",
    "the fast path needs torch.no_grad() or torch.inference_mode(); "
    "with gradients on, the model runs as in eager mode",
)
_TANGENTS = Declined("forward-mode gradients", "with them on, the model runs as in eager mode")

GraphCall = tuple[Report, Sequence[Any]]

_reports: list[Report] = []


def reports() -> list[Report]:
    """One report for each graph compiled in this process, oldest first."""
    return list(_reports)


class Compiler:
    """Compiles the graphs of one model, and gives each of its warnings once.

    With `caller_replays`, a report says whether its graph can be replayed, and the caller does it.
    """

    def __init__(
        self,
        options: Options,
        agreement: Agreement | None = None,
        spreads_experts: bool = False,
        caller_replays: bool = False,
        host: Host | None = None,
    ) -> None:
        self.graph_calls: list[GraphCall] | None = None  # a list, while somebody watches
        self._caller_replays, self._host = caller_replays, host or Host()
        self.options, self.contexts = options, ModelContexts(options, spreads_experts)
        self.reports: list[Report] = []
        self._warned: set[str] = set()
        self._agreement = agreement or Agreement()

    def __call__(self, captured: GraphModule, inputs: Sequence[Any]) -> dynamo.Function:
        tracing, as_captured = _tracing_record(captured), self._as_captured(captured)
        try:
            capture = self._host.capture(captured, inputs, tracing)
            self._agreement.group = self._agreement.group or group_among(capture.origins)
            pipeline = partial(self._pipeline, tracing, capture)
            compiled = dynamo.through_aten(captured, inputs, pipeline)
        except (dynamo.Restart, SpecfxWarning):
            raise
        except dynamo.RecordsGradients:
            self._classify(captured)
            self.report_eager(_NEEDS_NO_GRAD, tracing)
            return as_captured
        except Exception as error:
            self._classify(captured)
            return self._failed(as_captured, error, tracing)

        def run(*arguments: Any) -> Any:
            nonlocal compiled
            # No guard covers this mode, and kernels would drop its tangents.
            if dynamo.in_forward_mode_autograd():
                if _TANGENTS.what not in self._warned:
                    self.report_eager(_TANGENTS)
                return as_captured(*arguments)
            try:
                return compiled(*arguments)
            except PeerFailed as failure:
                self.fail(failure)
                compiled = as_captured
            return compiled(*arguments)

        return run

    def _as_captured(self, captured: GraphModule) -> dynamo.Function:
        def run(*arguments: Any) -> Any:
            group = self._agreement.group
            with scope(lambda: self.contexts.of_eager_code(tokens_in(arguments, {}), group)):
                return captured.forward(*arguments)

        return run

    def _classify(self, captured: GraphModule) -> None:
        self.contexts.classify_graph(computes_experts(captured.graph, dynamo.example_of))

    def _pipeline(
        self, tracing: StageRecord, capture: Capture, module: GraphModule
    ) -> dynamo.Function:
        graph, parallel = module.graph, None
        guards = guards_of(graph)
        self._agreement.group = main_group(graph) or self._agreement.group
        records = [recognise(graph, self._host.rules), restore_cache_writes(graph)]
        group = main_group(graph)  # a host's collectives show only now
        self._agreement.group = group or self._agreement.group
        recognised = records[0].changed + records[1].changed
        is_moe = self.contexts.classify_graph(computes_experts(graph))
        if group and group.size > 1:
            parallel = parallelise(graph, group, capture, self.options, is_moe)
            records += parallel.records
        records.append(verify_no_new_guards(graph, guards, parallel is not None))

        count_tokens = token_counter(graph, parallel.splits if parallel else ())
        fields = {
            "is_moe": is_moe,
            "recognised": dict(recognised),
            "aten_ops": _count_aten_ops(graph),
            "collectives": count_collectives(graph),
            **(parallel.report_fields() if parallel else {}),
        }
        replays_itself = self.options.replay is True and not self._caller_replays
        unlowered = copy_of(graph) if replays_itself else None
        plain, lowered = self._lowered(module)
        sharded, code = [], {"plain": module.code}
        for variant in parallel.variants if parallel else ():
            own = GraphModule(module, variant.graph)
            function, record = self._lowered(own, variant.moe_comm)
            sharded.append(Lowered(function, variant.moe_comm, variant.min_tokens))
            code[variant.moe_comm or "sequence_parallel"] = own.code
            lowered.include(record)
        is_default = bool(self.options.replay) and self._caller_replays
        is_replayed, replay = plan_replay(graph, self.options.replay is True, is_default)
        replays = {"captured": 0, "replayed": 0} if is_replayed else {}
        if replays and unlowered:
            recordings = Recordings(self.decline_replay)
            plain = replayed(plain, unlowered, dynamo.static_inputs(), recordings, replays)
        fields |= {"kernels": dict(lowered.changed), "replays": replays, "code": code}
        report = self.publish(lowered.name, [tracing, *records, lowered, replay], **fields)
        return Dispatcher(
            Lowered(plain, parallel.plain_moe_comm if parallel else None),
            sharded,
            count_tokens,
            self.contexts,
            report,
            self._agreement,
            replace(parallel.claim, fusions=lowered.fusions) if parallel else None,
            self._report_objection,
            self._note_call,
        )

    def _note_call(self, report: Report, inputs: Sequence[Any]) -> None:
        if self.graph_calls is not None:
            self.graph_calls.append((report, inputs))

    def decline_replay(self, cause: Declined) -> None:
        record = StageRecord("replay")
        record.decline_loudly(cause)
        self.publish(self.reports[-1].lowering, [record])

    def _lowered(
        self, module: GraphModule, moe_comm: str | None = None
    ) -> tuple[dynamo.Function, StageRecord]:
        # Meta tensors have no values for a kernel to read, and the ops know their results' shapes.
        is_meta = main_device(module.graph).type == "meta"
        unlowered = GraphModule(module, copy_of(module.graph)) if is_meta else None
        record = lower(module.graph, self.options.lowering, self.options.npu_chip, moe_comm)
        write_to_fresh_tensors(module.graph)
        module.graph.lint()
        module.recompile()
        if unlowered or record.joint_check is None:
            return (unlowered or module).forward, record

        def checked_first(*inputs: Any) -> Any:
            check, record.joint_check = record.joint_check, None
            if check and (declined := check()):
                self.publish(record.name, [StageRecord("agree", declined=[declined])])
            return module.forward(*inputs)

        return checked_first, record

    def _failed(
        self, as_captured: dynamo.Function, error: Exception, tracing: StageRecord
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

    def fail(self, error: BaseException, tracing: StageRecord | None = None) -> None:
        """Do what `on_error` says about a failed compile."""
        role = self.options.role
        cause = str(error) if isinstance(error, PeerFailed) else summarise(error)
        if self.options.on_error == "raise":
            if isinstance(error, VerificationError):
                raise error
            remedy = 'if it runs in eager mode, on_error="eager" falls back to that'
            raise CompileError(f"the {role} model failed to compile ({cause}); {remedy}") from error
        self.report_eager(Declined("compiling", f"failed, so it runs eagerly ({cause})"), tracing)

    def _report_objection(self, report: Report, objection: str) -> None:
        record = StageRecord("agree")
        record.decline_loudly(Declined("sharding tokens", f"off on every rank, since {objection}"))
        self.publish(report.lowering, [record])

    def report_eager(self, cause: Declined, tracing: StageRecord | None = None) -> None:
        record = tracing or StageRecord("trace")
        record.decline_loudly(cause)
        self.publish("eager", [record])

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
            self.publish("eager", [record])

    def publish(self, lowering: str, records: list[StageRecord], **fields: Any) -> Report:
        fields.setdefault("is_moe", self.contexts.is_moe)
        declined = tuple(item for record in records for item in record.declined)
        self.reports.append(Report(self.options.role, lowering, declined=declined, **fields))
        _reports.append(self.reports[-1])
        for message in (message for record in records for message in record.warnings):
            # By subject, since a second failure may word its cause differently.
            if (subject := message.partition(":")[0]) not in self._warned:
                self._warned.add(subject)
                warnings.warn(
                    f"specfx ({self.options.role}): {message}", SpecfxWarning, stacklevel=2
                )
        return self.reports[-1]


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
    local = (n for n in graph.nodes if not collectives.group_of(n) and n.target != collectives.wait)
    computing = (n for n in local if n.target not in ops.NAMES and not is_plain_view(n))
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
    if mode not in (None, "reduce-overhead"):
        raise ArgumentError(f"specfx has no mode {mode!r}; its only one is 'reduce-overhead'")
    compiler = Compiler(parse_options({"replay": True} if mode else options or {}))
    if compiler.options.eager:
        raise ArgumentError(
            "eager=True cannot work under torch.compile, which has already traced the model; "
            "use specfx.compile(model, eager=True)"
        )
    if (compilation := dynamo.current_compilation()) is not None:
        compiler = _compilers.setdefault(compilation, compiler)
    return compiler(captured, inputs)
