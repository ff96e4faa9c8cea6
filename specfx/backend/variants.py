"""A graph with collectives: its checked sequence-parallel variants, and what they rely on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.backend.capture import Capture
from specfx.backend.origins import in_aten_order
from specfx.ir.comm import collectives
from specfx.ir.comm.groups import Group
from specfx.ir.editing import stack_traces_of
from specfx.ir.graph import tensors_among, value_of
from specfx.ir.layouts import TokenSplit, expression_of
from specfx.ir.origin import Origin
from specfx.ir.report import Declined, StageRecord
from specfx.ir.stages import Stages
from specfx.lowering import lowering_for, npu
from specfx.options import Options
from specfx.parallel.agreement import GraphSummary, ShardingRequirements
from specfx.parallel.openings import opening_of
from specfx.parallel.replication import input_layouts
from specfx.passes import infer_layouts, sequence_parallel
from specfx.passes.expert_parallel import (
    Exchange,
    Rule,
    expert_parallel,
    methods_by_size,
    summed_experts,
)
from specfx.passes.layouts import layouts_with_fused_ops
from specfx.passes.outline import collective_sequence, program_of
from specfx.passes.sequence_parallel import Variant
from specfx.passes.sequence_parallel.sizes import symbol_sources
from specfx.passes.verify import verify_model, verify_variant


@dataclass(frozen=True)
class Parallelised:
    """`variants` are the sequence-parallel graphs, in the order of their thresholds."""

    variants: Sequence[Exchange]
    splits: Sequence[TokenSplit]
    plain_moe_comm: str | None
    claim: GraphSummary
    records: list[StageRecord]

    def _moe_methods(self) -> dict[str, int]:
        """Each method that some call uses, and the fewest tokens for which it does."""
        choices = [(variant.moe_comm, variant.min_tokens) for variant in self.variants]
        if not choices or choices[0][1] > 1:
            choices.insert(0, (self.plain_moe_comm, 0))
        return {
            method: min(n for m, n in choices if m == method) for method, _ in choices if method
        }

    def report_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"moe_comm": self._moe_methods()}
        if not self.variants:
            return fields
        return fields | {
            "collectives": count_collectives(self.variants[0].graph),
            "sp_min_tokens": self.variants[0].min_tokens,
            "sp_rows": describe_rows(self.splits),
            "calls": {"plain": 0, "sequence_parallel": 0},
        }


def describe_rows(splits: Sequence[TokenSplit]) -> str:
    return ", ".join(f"{split.rows} of {split.count} tokens on each rank" for split in splits)


def count_collectives(graph: Graph) -> dict[str, int]:
    return dict(Counter(kind for node in graph.nodes if (kind := collectives.kind_of(node))))


def parallelise(
    graph: Graph, group: Group, capture: Capture, options: Options, is_moe: bool, stages: Stages
) -> Parallelised:
    """Layouts -> sequence parallel -> expert parallel -> verify."""
    origins = in_aten_order(graph, capture.origins)
    inputs = input_layouts(origins, group, options.replicated)
    typing = infer_layouts(graph, inputs, group, options.replicated)
    threshold, records = options.sp_threshold(is_moe), [verify_model(typing)]
    keep = partial(stages.keep, typed_by=partial(layouts_with_fused_ops, model=typing))
    keep("layouts", graph, typing.summary)
    sharded, variants, reliance = None, list[Exchange](), None
    if threshold is None:
        stages.note("sequence_parallel", "turned off")
    else:
        sharded, record = sequence_parallel(graph, typing)
        records.append(record)
        if not sharded:
            stages.note("sequence_parallel", record.summary)
        else:
            keep("sequence_parallel", sharded.graph, record.summary)
            variants, record = expert_parallel(
                sharded.graph, group, options.moe_comm, threshold, _exchange_rule(graph, options)
            )
            records.append(record)
            for variant in variants:
                if variant.graph is not sharded.graph:
                    keep("expert_parallel", variant.graph, record.summary, variant.moe_comm)
                verify_variant(variant.graph, graph, typing)
            reliance = _reliance(sharded, variants, group, origins, capture)

    plain_moe_comm = "all_reduce" if summed_experts(graph, group) else None
    if is_moe and options.moe_comm != "auto":
        records.append(_unused_method(options.moe_comm, variants, plain_moe_comm))
    steps = collective_sequence(graph, group)
    opening = opening_of(graph, group, origins)
    claim = GraphSummary(group, steps, capture.starts_call, capture.ends_call, reliance, opening)
    return Parallelised(variants, sharded.splits if sharded else (), plain_moe_comm, claim, records)


def _exchange_rule(graph: Graph, options: Options) -> Rule:
    if lowering_for(graph, options.lowering) != "npu":
        return methods_by_size
    return partial(npu.methods_on, npu.chip_named(options.npu_chip))


def _unused_method(asked: str, variants: Sequence[Exchange], plain: str | None) -> StageRecord:
    record = StageRecord("expert parallel")
    if all(variant.moe_comm in (None, "all_reduce") for variant in variants):
        reason = (
            "the experts do not run sequence parallel, so an all-reduce sums their results"
            if plain
            else "no recognised experts are summed over the ranks"
        )
        record.decline_loudly(Declined(f"moe_comm={asked!r}", reason))
    return record


def _reliance(
    variant: Variant,
    exchanges: Sequence[Exchange],
    group: Group,
    origins: Sequence[Origin],
    capture: Capture,
) -> ShardingRequirements:
    inputs = list(variant.graph.find_nodes(op="placeholder"))
    names = {node: origin.names[0] for node, origin in zip(inputs, origins, strict=True)}
    sizes = symbol_sources(tensors_among(inputs))
    relied_on = set(variant.relies_on)

    def is_checked(node: Node) -> bool:
        value = value_of(node)
        is_size = isinstance(value, torch.SymInt) and expression_of(value) in sizes
        return node in relied_on and not is_size

    return ShardingRequirements(
        [f"{each.moe_comm} from {each.min_tokens}" for each in exchanges],
        [step.kind for each in exchanges for step in collective_sequence(each.graph, group)],
        program_of(variant.relies_on, names),
        capture.spelling({trace for node in relied_on for trace in stack_traces_of(node)}),
        {names[node]: index for index, node in enumerate(inputs) if is_checked(node)},
    )
