"""What a rank tells the others of a graph with collectives, before it first runs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from specfx.backend.capture import Capture
from specfx.backend.origins import in_aten_order
from specfx.backend.pipeline import Unit
from specfx.ir.comm.groups import Group
from specfx.ir.editing import stack_traces_of
from specfx.ir.graph import inputs_of, tensors_among, value_of
from specfx.ir.layouts import expression_of
from specfx.ir.origin import Origin
from specfx.parallel.agreement import GraphSummary, ShardingRequirements
from specfx.parallel.openings import opening_of
from specfx.passes.outline import collective_sequence, program_of
from specfx.passes.sequence_parallel.sizes import symbol_sources


def summary_of(unit: Unit, group: Group, capture: Capture) -> GraphSummary:
    origins = in_aten_order(unit.graph, capture.origins)
    summary = GraphSummary(
        group,
        collective_sequence(unit.graph, group),
        capture.starts_call,
        capture.ends_call,
        _requirements(unit, group, origins, capture),
        opening_of(unit.graph, group, origins),
    )
    return replace(summary, fusions=unit.records["lower"].fusions)


def _requirements(
    unit: Unit, group: Group, origins: Sequence[Origin], capture: Capture
) -> ShardingRequirements | None:
    if (sharded := unit.sharded) is None:
        return None
    inputs = inputs_of(sharded.graph)
    names = {node: origin.names[0] for node, origin in zip(inputs, origins, strict=True)}
    sizes = symbol_sources(tensors_among(inputs))
    relied_on = set(sharded.relies_on)

    def is_checked(node: Node) -> bool:
        value = value_of(node)
        is_size = isinstance(value, torch.SymInt) and expression_of(value) in sizes
        return node in relied_on and not is_size

    return ShardingRequirements(
        [f"{each.moe_comm} from {each.min_tokens}" for each in unit.variants],
        [step.kind for each in unit.variants for step in collective_sequence(each.graph, group)],
        program_of(sharded.relies_on, names),
        capture.spelling({trace for node in relied_on for trace in stack_traces_of(node)}),
        {names[node]: index for index, node in enumerate(inputs) if is_checked(node)},
    )
