"""A compiled graph at call time: count its tokens, pick a variant, run it in its context."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specfx.backend.artifact import Artifact
from specfx.backend.model_contexts import ModelContexts
from specfx.backend.pipeline import Lowered
from specfx.backend.reporter import Call, GraphCall, Reporter
from specfx.backend.scopes import scope
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.transport import uses_channel
from specfx.ir.report import Report
from specfx.parallel.agreement import Agreement, GraphSummary


@dataclass
class Dispatcher:
    """A bound artifact. It picks the variant for each call, and never recompiles."""

    artifact: Artifact
    plain: Lowered
    sharded: Sequence[Lowered]
    report: Report
    contexts: ModelContexts
    agreement: Agreement
    reporter: Reporter
    _has_run: bool = False

    def __call__(self, *inputs: Any) -> Any:
        results = self._dispatch(inputs)
        for calls in self.reporter.watchers:
            calls.append(GraphCall(self.report, self.artifact, Call(self, inputs, results)))
        return results

    def _dispatch(self, inputs: Sequence[Any]) -> Any:
        tokens = self.artifact.tokens(inputs)
        if (summary := self.artifact.summary) is None:
            return self._run(self._choose(tokens), inputs, tokens)
        with summary.group.waiting("one of the model's collectives"):
            if self._has_run:
                return self._run_jointly(summary, inputs, tokens)
            with self.agreement.first_call(summary, inputs, self._choose(tokens) is not None):
                result = self._run_jointly(summary, inputs, tokens)
        self._has_run = True
        if self.sharded and self.agreement.objection:
            self.reporter.report_objection(self.report, self.agreement.objection)
        return result

    def _choose(self, tokens: int) -> Lowered | None:
        reached = [each for each in self.sharded if tokens >= each.min_tokens]
        return reached[-1] if reached and not self.agreement.objection else None

    def _run_jointly(self, summary: GraphSummary, inputs: Sequence[Any], tokens: int) -> Any:
        chosen, opening, group = self._choose(tokens), summary.opening, summary.group
        is_step = self.agreement.all_compile  # of a Speculator, whose loop answers for the inputs
        if opening.is_on_device:
            is_heard = opening.is_on_channel and not is_step
        else:
            is_heard = opening.is_on_channel or (chosen is not None and uses_channel(group))
        if not is_heard:
            return self._run(chosen, inputs, tokens)

        channel = channel_of(group)
        with channel.call(begins=summary.starts_call):
            if not is_step:
                channel.note_unless_vouched_for(lambda: opening.notes(inputs))
            if chosen and summary.requirements and not is_step:
                channel.note(summary.requirements.notes(inputs))
            # A rank that runs eagerly makes no offer, and meets only the plain variant.
            if chosen and opening.is_on_channel and channel.can_offer(opening.is_on_device):
                offer = f"sequence parallelism, as {zlib.crc32(summary.key.encode()):08x}"
                chosen = chosen if channel.offer(offer) else None
                if chosen and opening.is_on_device:
                    channel.expect_device_work()
            if opening.is_on_device:
                channel.before_device_work()  # which a replayed graph would not come to
            return self._run(chosen, inputs, tokens)

    def _run(self, sharded: Lowered | None, inputs: Sequence[Any], tokens: int) -> Any:
        chosen = sharded or self.plain
        group = (self.artifact.summary or self.agreement).group
        context = self.contexts.of_graph(tokens, group, sharded is not None, chosen.moe_comm)
        self.report.note_call(context)
        with scope(lambda: context):
            return chosen.function(*inputs)
