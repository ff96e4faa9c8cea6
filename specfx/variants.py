"""A graph with collectives: its checked sequence-parallel variant, and the choice at call time."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy
import torch.distributed as dist
from torch.fx import Graph, GraphModule

from specfx import dynamo
from specfx.agreement import Agreement, Claim
from specfx.ir import collectives
from specfx.ir.graph import source_line, tensors_among
from specfx.ir.groups import Group
from specfx.ir.report import Report, StageRecord
from specfx.options import Options
from specfx.origins import Origin, in_aten_order, origins_of
from specfx.parallel.replication import input_layouts
from specfx.passes import infer_layouts, sequence_parallel
from specfx.passes.editing import stack_traces_of
from specfx.passes.outline import collective_sequence, constants_of
from specfx.passes.sequence_parallel import Variant
from specfx.passes.sequence_parallel.sizes import symbol_sources
from specfx.passes.verify import verify_model, verify_variant


@dataclass(frozen=True)
class Capture:
    """What Dynamo knew of a graph, and its ATen form no longer shows."""

    origins: Sequence[Origin]
    literals: Mapping[str, set[str]]
    ends_at_break: bool

    @staticmethod
    def of(captured: GraphModule, inputs: Sequence[Any]) -> "Capture":
        if not dist.is_initialized():
            return Capture((), {}, False)
        breaks = dynamo.graph_break(captured) is not None
        return Capture(origins_of(captured, inputs), dynamo.literals_by_trace(captured), breaks)


@dataclass(frozen=True)
class Parallelised:
    variant: Variant | None
    claim: Claim
    records: list[StageRecord]

    def report_fields(self) -> dict[str, Any]:
        if self.variant is None:
            return {}
        rows = ", ".join(f"{s.rows} of {s.count} tokens on each rank" for s in self.variant.splits)
        calls = {"plain": 0, "sequence_parallel": 0}
        return {"sp_min_tokens": self.claim.threshold, "sp_rows": rows, "calls": calls}


def count_collectives(graph: Graph) -> dict[str, int]:
    return dict(Counter(kind for node in graph.nodes if (kind := collectives.kind_of(node))))


def parallelise(graph: Graph, group: Group, capture: Capture, options: Options) -> Parallelised:
    """Layouts -> sequence parallel -> verify."""
    origins = in_aten_order(graph, capture.origins)
    inputs = input_layouts(origins, group, options.replicated)
    typing = infer_layouts(graph, inputs, group, options.replicated)
    variant, records = None, [verify_model(typing)]
    if options.sp_threshold is not None and group.size > 1:
        variant, record = sequence_parallel(graph, typing)
        records.append(record)
    if variant:
        verify_variant(variant.graph, graph, typing, inputs, options.replicated)

    relied_on = variant.relies_on if variant else ()
    traces = {trace for node in relied_on for trace in stack_traces_of(node)}
    indices = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    given = [indices[node] for node in tensors_among(relied_on) if node in indices]
    claim = Claim(
        group,
        collective_sequence(graph, group),
        capture.ends_at_break,
        options.sp_threshold if variant else None,
        collective_sequence(variant.graph, group) if variant else [],
        {text: source_line(node) for node in relied_on if (text := constants_of(node))},
        sorted({call for trace in traces for call in capture.literals.get(trace, ())}),
        {origins[index].names[0]: index for index in given},
    )
    return Parallelised(variant, claim, records)


def _reaches_threshold(parallel: Parallelised) -> Callable[[Sequence[Any]], bool]:
    """A test of a call's inputs: whether its largest region has enough tokens."""
    variant, threshold = parallel.variant, parallel.claim.threshold
    if variant is None or threshold is None:
        return lambda _: False
    counts = [split.count for split in variant.splits]
    symbols = list(set().union(*(count.free_symbols for count in counts)))
    sources = symbol_sources(variant.graph.find_nodes(op="placeholder"))
    places = [sources[symbol] for symbol in symbols]

    @lru_cache(maxsize=4096)
    def evaluate(*sizes: int) -> bool:
        values = dict(zip(symbols, map(sympy.Integer, sizes), strict=True))
        return any(int(count.xreplace(values)) >= threshold for count in counts)

    return lambda inputs: evaluate(
        *(inputs[index] if dim is None else inputs[index].shape[dim] for index, dim in places)
    )


class Dispatcher:
    """Runs the plain or the sequence-parallel graph. Choosing never recompiles."""

    def __init__(
        self,
        plain: dynamo.Function,
        sharded: dynamo.Function | None,
        parallel: Parallelised,
        agreement: Agreement,
        report: Report,
        on_objection: Callable[[Report, str], None],
    ) -> None:
        self._plain, self._sharded, self._claim = plain, sharded, parallel.claim
        self._is_long = _reaches_threshold(parallel)
        self._agreement, self._report, self._on_objection = agreement, report, on_objection
        self._has_run = False

    def __call__(self, *inputs: Any) -> Any:
        if not self._has_run:
            self._agreement.reach(self._claim, inputs)
            self._has_run = True
            if self._sharded and self._agreement.objection:
                self._on_objection(self._report, self._agreement.objection)
        with self._claim.group.waiting("one of the model's collectives"):
            return self._choose(inputs)(*inputs)

    def _choose(self, inputs: Sequence[Any]) -> dynamo.Function:
        if self._sharded is None:
            return self._plain
        if self._is_long(inputs) and not self._agreement.objection:
            self._report.calls["sequence_parallel"] += 1
            return self._sharded
        self._report.calls["plain"] += 1
        return self._plain
