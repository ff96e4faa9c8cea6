"""What compiling a graph gives, as plain data. `Compiler.bind` makes it callable."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

import torch

from specfx.backend.capture import Capture
from specfx.backend.counts import report_of
from specfx.backend.graph_summary import summary_of
from specfx.backend.pipeline import Lowered, Unit
from specfx.backend.replay import inputs_in_place, plan_replay
from specfx.backend.tokens import TokenCount
from specfx.ir.devices import MAX_REPLAYED_TOKENS
from specfx.ir.graph import main_device
from specfx.ir.report import PassRecord, Report
from specfx.parallel.agreement import GraphSummary


@dataclass(frozen=True)
class Artifact:
    """It holds no weight and nothing of the process that made it, so it can be stored."""

    variants: Sequence[Lowered]  # the plain graph, then the others in the order of their thresholds
    tokens: TokenCount
    report: Report  # as it is before the first call
    records: Sequence[PassRecord]
    summary: GraphSummary | None  # None for a graph without collectives
    device: torch.device
    in_place: Set[int]  # the inputs that a replay uses where they lie

    @staticmethod
    def of(
        unit: Unit, tracing: PassRecord, capture: Capture, is_a_step: bool, has_effects: bool
    ) -> "Artifact":
        """Of a unit that has been through all passes."""
        lowered = [v.module.graph for v in unit.lowered if v.min_tokens <= MAX_REPLAYED_TOKENS]
        is_replayed, replay = plan_replay(lowered, unit.options.replay, is_a_step, has_effects)
        return Artifact(
            unit.lowered,
            TokenCount.of(unit.graph, unit.splits, unit.weights),
            replace(report_of(unit), replays={"captured": 0, "replayed": 0} if is_replayed else {}),
            [tracing, *unit.records.values(), replay],
            summary_of(unit, unit.group, capture) if unit.group else None,
            main_device(unit.graph),
            inputs_in_place(unit.graph, unit.weights) if is_replayed else set(),
        )
