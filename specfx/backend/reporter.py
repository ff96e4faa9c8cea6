"""Publish one model's reports: to the process's list, as warnings, and to observers."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from specfx.backend import dynamo, observers
from specfx.backend.artifact import Artifact
from specfx.backend.model_contexts import ModelContexts
from specfx.errors import SpecfxWarning
from specfx.ir.report import SHARDING_TOKENS, Declined, PassRecord, Report
from specfx.ir.stages import Compilation, Stages
from specfx.options import Options
from specfx.parallel.agreement import Agreement

_reports: list[Report] = []


@dataclass(frozen=True)
class Call:
    function: dynamo.Function
    inputs: Sequence[Any]
    results: Sequence[Any]

    def places_of(self, wanted: Sequence[Any]) -> list[int | None] | None:
        """Of its caller's results among its own. None unless those are the same, but for Nones."""
        made = {id(result): place for place, result in enumerate(self.results)}
        are_same = made.keys() == {id(result) for result in wanted if result is not None}
        return [made.get(id(result)) for result in wanted] if are_same else None


@dataclass
class GraphCall:
    """One run of a compiled graph."""

    report: Report
    artifact: Artifact
    inner: Call  # of the ATen graph
    outer: Call | None = None  # as Dynamo made it, before AOTAutograd took subclasses apart

    @property
    def inputs(self) -> Sequence[Any]:
        return self.inner.inputs

    def tensors_besides(self, moving: Sequence[Tensor]) -> list[Tensor]:
        """Given a step's own inputs, these are its weights and its cache."""
        own = set(map(id, moving))
        return [x for x in self.inputs if isinstance(x, Tensor) and id(x) not in own]


def reports() -> list[Report]:
    """One report for each graph compiled in this process, oldest first."""
    return list(_reports)


class Reporter:
    """Publishes one model's reports, and gives each of its warnings once."""

    def __init__(self, options: Options, contexts: ModelContexts, agreement: Agreement) -> None:
        self.reports: list[Report] = []
        self.compilations: list[Compilation] | None = None  # a list, if somebody wants them kept
        self._options, self._contexts, self._agreement = options, contexts, agreement
        self._warned: set[str] = set()
        self.unreported: list[Declined] = []  # from before any graph; the next report has them
        self.watchers: list[list[GraphCall]] = []

    def new_stages(self) -> Stages:
        return Stages(self.compilations is not None or bool(observers.observers_for(self._options)))

    def blank(self, lowering: str) -> Report:
        """For what is no lowered graph."""
        return Report(self._options.role, lowering, is_moe=self._contexts.is_moe)

    def publish(
        self, report: Report, records: Sequence[PassRecord], stages: Stages | None = None
    ) -> Report:
        declined = *self.unreported, *(each for record in records for each in record.declined)
        report, self.unreported = replace(report, declined=declined), []
        self.reports.append(report)
        _reports.append(report)
        self.show(report, stages or Stages())
        for message in (message for record in records for message in record.warnings):
            # By subject, since a second failure may word its cause differently.
            if (subject := message.partition(":")[0]) not in self._warned:
                self._warned.add(subject)
                warnings.warn(f"specfx ({report.role}): {message}", SpecfxWarning, stacklevel=2)
        return report

    def show(self, report: Report, stages: Stages) -> None:
        compilation = Compilation(report, stages, self._agreement.group, self._options.npu_chip)
        if self.compilations is not None:
            self.compilations.append(compilation)
        observers.show(compilation, self._options)

    def has_warned_of(self, cause: Declined) -> bool:
        return cause.what in self._warned

    def decline_loudly(self, cause: Declined, lowering: str | None = None) -> None:
        """Of a graph that is already compiled."""
        record = PassRecord(cause.what)
        record.decline_loudly(cause)
        self.publish(self.blank(lowering or self.reports[-1].lowering), [record])

    def report_eager(self, cause: Declined, tracing: PassRecord | None = None) -> None:
        record = tracing or PassRecord("trace")
        record.decline_loudly(cause)
        self.publish(self.blank("eager"), [record])

    def report_objection(self, report: Report, objection: str) -> None:
        cause = Declined(SHARDING_TOKENS, f"off on every rank, since {objection}")
        self.decline_loudly(cause, report.lowering)

    def report_skipped(self, breaks: list[Declined]) -> None:
        """Account for code that Dynamo ran eagerly without ever calling the backend."""
        if self.reports and not breaks:  # every call but the first few
            return
        known = {item.reason for report in self.reports for item in report.declined}
        record = PassRecord("trace", declined=[item for item in breaks if item.reason not in known])
        if not self.reports:
            self.report_eager(
                Declined("tracing", "Dynamo captured no graph, so it runs eagerly"), record
            )
        elif record.declined:
            self.publish(self.blank("eager"), [record])

    @contextmanager
    def watching(self) -> Iterator[list[GraphCall]]:
        """Collects each run of a compiled graph meanwhile."""
        self.watchers.append(calls := list[GraphCall]())
        try:
            yield calls
        finally:
            self.watchers.pop()
