"""Bring the workers' reports to the driver, as plain values: vLLM will not pickle them."""

from dataclasses import asdict
from typing import Any

from specfx.backend.reporter import reports
from specfx.errors import ArgumentError
from specfx.ir.context import ForwardContext
from specfx.ir.report import Declined, Report
from specfx.vllm import private, settings

_METHOD = "specfx_reports"


def offer() -> None:
    private.add_worker_method(_METHOD, lambda _worker: [asdict(report) for report in reports()])


def fetch(llm: Any) -> list[list[Report]]:
    compilation = llm.llm_engine.vllm_config.compilation_config
    if not settings.is_selected(compilation) or compilation.mode == private.modes().NONE:
        raise ArgumentError("this LLM does not compile with specfx, so it has no reports")
    return [list(map(_report, own)) for own in llm.collective_rpc(_METHOD)]


def _report(fields: dict[str, Any]) -> Report:
    context = fields["forward_context"] and ForwardContext(**fields["forward_context"])
    declined = tuple(Declined(**each) for each in fields["declined"])
    fields = {**fields, "declined": declined, "forward_context": context}
    return Report(**fields)
