"""A compiled graph at call time: count its tokens, pick a variant, run it in its context."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy
from torch.fx import Graph

from specfx.backend import dynamo
from specfx.backend.model_contexts import ModelContexts
from specfx.backend.pipeline import Lowered
from specfx.backend.scopes import scope, tokens_in
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.transport import uses_channel
from specfx.ir.layouts import TokenSplit
from specfx.ir.report import Report
from specfx.parallel.agreement import Agreement, GraphSummary
from specfx.passes.sequence_parallel.sizes import symbol_sources, tokens_of_first_layer

TokenCounter = Callable[[Sequence[Any]], int]


def token_counter(graph: Graph, splits: Sequence[TokenSplit]) -> TokenCounter:
    """A call's tokens: those of its largest region, or else the rows of its first layer."""
    counts = [split.count for split in splits]
    if not counts and (rows := tokens_of_first_layer(graph)) is not None:
        counts = [rows]
    symbols = list(set().union(*(count.free_symbols for count in counts)))
    sources = symbol_sources(graph.find_nodes(op="placeholder"))
    if not splits and not (counts and sources.keys() >= set(symbols)):
        weights = dynamo.static_inputs()
        return lambda inputs: tokens_in([x for at, x in enumerate(inputs) if at not in weights], {})
    places = [sources[symbol] for symbol in symbols]

    @lru_cache(maxsize=4096)
    def evaluate(*sizes: int) -> int:
        values = dict(zip(symbols, map(sympy.Integer, sizes), strict=True))
        return max(int(count.xreplace(values)) for count in counts)

    return lambda inputs: evaluate(
        *(inputs[index] if dim is None else inputs[index].shape[dim] for index, dim in places)
    )


@dataclass
class Dispatcher:
    """Picks the variant of a graph for each call, and never recompiles.

    `sharded` is in the order of the thresholds.
    """

    plain: Lowered
    sharded: Sequence[Lowered]
    count_tokens: TokenCounter
    contexts: ModelContexts
    report: Report
    agreement: Agreement
    summary: GraphSummary | None  # None for a graph without collectives
    on_objection: Callable[[Report, str], None]
    on_call: Callable[[Report, Sequence[Any]], None]
    _has_run: bool = False

    def __call__(self, *inputs: Any) -> Any:
        self.on_call(self.report, inputs)
        tokens = self.count_tokens(inputs)
        if (summary := self.summary) is None:
            return self._run(self._choose(tokens), inputs, tokens)
        with summary.group.waiting("one of the model's collectives"):
            if self._has_run:
                return self._run_jointly(summary, inputs, tokens)
            with self.agreement.first_call(summary, inputs, self._choose(tokens) is not None):
                result = self._run_jointly(summary, inputs, tokens)
        self._has_run = True
        if self.sharded and self.agreement.objection:
            self.on_objection(self.report, self.agreement.objection)
        return result

    def _choose(self, tokens: int) -> Lowered | None:
        reached = [each for each in self.sharded if tokens >= each.variant.min_tokens]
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
        group = self.summary.group if self.summary else self.agreement.group
        context = self.contexts.of_graph(
            tokens, group, chosen is not self.plain, chosen.variant.moe_comm
        )
        self.report.note_call(context)
        with scope(lambda: context):
            return chosen.function(*inputs)
