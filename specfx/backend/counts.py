"""Count what the passes found in a graph, for its report."""

from collections import Counter
from dataclasses import replace

from torch.fx import Graph

from specfx.backend.pipeline import Unit
from specfx.ir.comm import collectives
from specfx.ir.graph import is_plain_view, name_of, schema_of
from specfx.ir.report import Report


def report_of(unit: Unit) -> Report:
    lowered = unit.records["lower"]
    report = Report(
        unit.options.role,
        lowered.name,
        recognised=dict(unit.records["recognise"].changed + unit.records["in_place"].changed),
        kernels=dict(lowered.changed),
        aten_ops=count_aten_ops(unit.lowered[0].module.graph),
        collectives=count_collectives(unit.graph),
        is_moe=unit.is_moe,
        moe_comm=_moe_methods(unit),
        code={each.name or "plain": each.module.code for each in unit.lowered},
    )
    if not unit.variants:
        return report
    return replace(
        report,
        collectives=count_collectives(unit.variants[0].graph),
        sp_min_tokens=unit.variants[0].min_tokens,
        sp_rows=describe_rows(unit),
        calls={"plain": 0, "sequence_parallel": 0},
    )


def _moe_methods(unit: Unit) -> dict[str, int]:
    """Each method that some call uses, and the fewest tokens for which it does."""
    is_always_sharded = unit.variants and unit.variants[0].min_tokens <= 1
    methods: dict[str, int] = {}
    for variant in unit.variants if is_always_sharded else [unit.plain, *unit.variants]:
        if variant.moe_comm:
            methods.setdefault(variant.moe_comm, variant.min_tokens)
    return methods


def describe_rows(unit: Unit) -> str:
    return ", ".join(f"{split.rows} of {split.count} tokens on each rank" for split in unit.splits)


def count_collectives(graph: Graph) -> dict[str, int]:
    return dict(Counter(kind for node in graph.nodes if (kind := collectives.kind_of(node))))


def count_aten_ops(graph: Graph) -> dict[str, int]:
    """With other libraries' ops, but without views and collectives."""
    local = (n for n in graph.nodes if not collectives.group_of(n) and n.target != collectives.wait)
    computing = (n for n in local if schema_of(n) and not is_plain_view(n))
    foreign = (n for n in computing if not schema_of(n).name.startswith("specfx::"))
    return dict(Counter(map(name_of, foreign)).most_common())
