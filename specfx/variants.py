"""A graph with collectives: its checked sequence-parallel variant, and the choice at call time."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from specfx import dynamo
from specfx.agreement import Agreement, Claim, Reliance
from specfx.capture import Capture
from specfx.ir import collectives
from specfx.ir.graph import tensors_among, value_of
from specfx.ir.groups import Group
from specfx.ir.layouts import expression_of
from specfx.ir.report import Report, StageRecord
from specfx.options import Options
from specfx.origins import Origin, in_aten_order
from specfx.parallel.replication import input_layouts
from specfx.passes import infer_layouts, sequence_parallel
from specfx.passes.editing import stack_traces_of
from specfx.passes.outline import collective_sequence, program_of
from specfx.passes.sequence_parallel import Variant
from specfx.passes.sequence_parallel.sizes import symbol_sources
from specfx.passes.verify import verify_model, verify_variant


@dataclass(frozen=True)
class Parallelised:
    variant: Variant | None
    claim: Claim
    records: list[StageRecord]

    def report_fields(self) -> dict[str, Any]:
        if self.variant is None or self.claim.reliance is None:
            return {}
        rows = ", ".join(f"{s.rows} of {s.count} tokens on each rank" for s in self.variant.splits)
        calls = {"plain": 0, "sequence_parallel": 0}
        return {"sp_min_tokens": self.claim.reliance.threshold, "sp_rows": rows, "calls": calls}


def count_collectives(graph: Graph) -> dict[str, int]:
    return dict(Counter(kind for node in graph.nodes if (kind := collectives.kind_of(node))))


def parallelise(graph: Graph, group: Group, capture: Capture, options: Options) -> Parallelised:
    """Layouts -> sequence parallel -> verify."""
    origins = in_aten_order(graph, capture.origins)
    inputs = input_layouts(origins, group, options.replicated)
    typing = infer_layouts(graph, inputs, group, options.replicated)
    variant, reliance, records = None, None, [verify_model(typing)]
    if options.sp_threshold is not None:
        variant, record = sequence_parallel(graph, typing)
        records.append(record)
        if variant:
            verify_variant(variant.graph, graph, typing, inputs, options.replicated)
            reliance = _reliance(variant, group, origins, capture, options.sp_threshold)
    steps = collective_sequence(graph, group)
    claim = Claim(group, steps, capture.starts_call, capture.ends_call, reliance)
    return Parallelised(variant, claim, records)


def _reliance(
    variant: Variant, group: Group, origins: Sequence[Origin], capture: Capture, threshold: int
) -> Reliance:
    inputs = list(variant.graph.find_nodes(op="placeholder"))
    names = {node: origin.names[0] for node, origin in zip(inputs, origins, strict=True)}
    sizes = symbol_sources(tensors_among(inputs))
    relied_on = set(variant.relies_on)

    def is_checked(node: Node) -> bool:
        value = value_of(node)
        is_size = isinstance(value, torch.SymInt) and expression_of(value) in sizes
        return node in relied_on and not is_size

    return Reliance(
        threshold,
        [step.kind for step in collective_sequence(variant.graph, group)],
        program_of(variant.relies_on, names),
        capture.spelling({trace for node in relied_on for trace in stack_traces_of(node)}),
        {names[node]: index for index, node in enumerate(inputs) if is_checked(node)},
    )


def _reaches_threshold(parallel: Parallelised) -> Callable[[Sequence[Any]], bool]:
    """A test of a call's inputs: whether its largest region has enough tokens."""
    variant, reliance = parallel.variant, parallel.claim.reliance
    if variant is None or reliance is None:
        return lambda _: False
    counts = [split.count for split in variant.splits]
    symbols = list(set().union(*(count.free_symbols for count in counts)))
    sources = symbol_sources(variant.graph.find_nodes(op="placeholder"))
    places = [sources[symbol] for symbol in symbols]

    @lru_cache(maxsize=4096)
    def evaluate(*sizes: int) -> bool:
        values = dict(zip(symbols, map(sympy.Integer, sizes), strict=True))
        return any(int(count.xreplace(values)) >= reliance.threshold for count in counts)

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
        if self._has_run:
            return self._run(inputs)
        with self._agreement.first_call(self._claim, inputs, self._is_long(inputs)):
            result = self._run(inputs)
        self._has_run = True
        if self._sharded and self._agreement.objection:
            self._on_objection(self._report, self._agreement.objection)
        return result

    def _run(self, inputs: Sequence[Any]) -> Any:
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
