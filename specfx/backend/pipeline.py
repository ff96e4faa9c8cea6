"""The passes in their order, and the one driver that runs them.

The backend runs them all. `specfx.verify` and the pass inside vLLM each run a slice.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial

from torch.fx import Graph, GraphModule, Node

from specfx.backend import dynamo
from specfx.ir.comm import collectives
from specfx.ir.comm.groups import Group
from specfx.ir.comm.sharing import NOT_SHARDED
from specfx.ir.comm.transport import why_unshared
from specfx.ir.graph import copy_of, inputs_of, main_device
from specfx.ir.layouts import Layout, TokenSplit
from specfx.ir.report import Declined, PassRecord
from specfx.ir.stages import Stages
from specfx.lowering import lower, lowering_for
from specfx.lowering.base import Lowering
from specfx.options import Options
from specfx.passes.expert_parallel import Variant, expert_parallel, in_use, plain_method
from specfx.passes.in_place import restore_cache_writes, restore_slot_writes, write_to_fresh_tensors
from specfx.passes.layouts import Typing, infer_layouts, layouts_with_fused_ops, main_group
from specfx.passes.leftovers import name_leftovers
from specfx.passes.recognise import recognise
from specfx.passes.sequence_parallel import Sharded, sequence_parallel
from specfx.passes.threshold import first_gain
from specfx.passes.verify import guards_of, verify_model, verify_no_new_guards, verify_variant

_OF_A_SHARDED_MODEL = collectives.all_reduce, collectives.gather_features


@dataclass(frozen=True)
class Lowered:
    """A variant on its kernels. `name` is None for the one that is not sequence parallel."""

    name: str | None
    min_tokens: int
    moe_comm: str | None
    module: GraphModule
    function: dynamo.Function  # the module's `forward`, unless the graph is only inspected


@dataclass
class Unit:
    """One graph on its way through the passes: what they are given, then what they find."""

    graph: Graph
    options: Options
    stages: Stages = field(default_factory=Stages)
    by_host: Callable[[Graph], Sequence[Declined]] = lambda _: ()  # as `Host.recognise`
    weights: Set[int] = frozenset()  # the places of the inputs that outlast a call
    # These are known only once the graph is recognised. `group` is None on one rank.
    is_moe: bool = False
    group: Group | None = None
    inputs: Sequence[Layout] = ()

    records: dict[str, PassRecord] = field(default_factory=dict)
    typing: Typing | None = None
    sharded: Sharded | None = None
    variants: Sequence[Variant] = ()  # the sequence-parallel ones, in the order of their thresholds
    lowered: list[Lowered] = field(default_factory=list)  # the plain graph, then the variants

    def __post_init__(self) -> None:
        self.guards = guards_of(self.graph)
        self.lowering: Lowering = lowering_for(
            self.options.lowering, main_device(self.graph), self.options.npu_chip
        )

    @property
    def splits(self) -> Sequence[TokenSplit]:
        return self.sharded.splits if self.sharded else ()

    @property
    def plain(self) -> Variant:
        return Variant(self.graph, 0, plain_method(self.graph, self.group) if self.group else None)


@dataclass(frozen=True)
class Snapshot:
    """What a dump shows of a pass: a summary, and the graph that it made, if any."""

    summary: str
    graph: Graph | None = None
    variant: str | None = None
    function: dynamo.Function | None = None  # of a lowered graph


# A pass gives None where it does not apply.
Outcome = tuple[PassRecord, Sequence[Snapshot]] | None


def _recognise(unit: Unit) -> Outcome:
    top_k, reads_masks = unit.lowering.top_k, unit.lowering.reads_masks
    declined = unit.by_host(unit.graph)
    record = recognise(unit.graph, top_k, unit.weights, reads_masks)
    record.declined += declined
    return record, [Snapshot(record.summary, unit.graph)]


def _in_place(unit: Unit) -> Outcome:
    record = restore_cache_writes(unit.graph)
    if main_group(unit.graph) is None:  # no layout rule follows a write that is not specfx's own
        restore_slot_writes(unit.graph, record)
    return record, [Snapshot(record.summary, unit.graph)]


def _layouts(unit: Unit) -> Outcome:
    if unit.group is None:
        return None
    # Only specfx.shard makes these ops, and its ranks have met. Others meet in their first call,
    # and what a rank compiles must not depend on whether that has happened.
    has_met = any(node.target in _OF_A_SHARDED_MODEL for node in unit.graph.nodes)
    cause = why_unshared(unit.group) if has_met else NOT_SHARDED
    unit.lowering = replace(unit.lowering, group=unit.group, why_unshared=cause)
    unit.typing = infer_layouts(unit.graph, unit.inputs, unit.group, unit.options.replicated)
    return verify_model(unit.typing), [Snapshot(unit.typing.summary, unit.graph)]


def _sequence_parallel(unit: Unit) -> Outcome:
    if unit.typing is None or not unit.options.sequence_parallel:
        summary = "turned off" if unit.typing else "nothing to do on one rank"
        return PassRecord("sequence parallel"), [Snapshot(summary)]
    unit.sharded, record = sequence_parallel(unit.graph, unit.typing)
    return record, [Snapshot(record.summary, unit.sharded.graph if unit.sharded else None)]


def _expert_parallel(unit: Unit) -> Outcome:
    if unit.group is None:
        return None
    asked, record = unit.options.moe_comm, PassRecord("expert parallel")
    if unit.sharded:
        choose, least = unit.lowering.expert_methods, unit.options.sp_threshold
        if (
            least is None
            and unit.plain.moe_comm
            and (asked != "auto" or unit.lowering.rules_experts)
        ):
            least = 1  # every method but the all-reduce starts from shards
        machine = unit.lowering.machine
        variants, record = expert_parallel(unit.sharded.graph, unit.group, asked, choose, machine)
        if least is None:
            least = first_gain(unit.graph, unit.sharded, variants, unit.group.size, machine)
        if least is None:
            reason = "it is predicted to be slower at every size; sequence_parallel=True forces it"
            record.declined.append(Declined("sequence parallelism", reason))
            unit.sharded = None
        else:
            unit.variants = in_use(variants, least)
    exchanges = [each for each in unit.variants if each.moe_comm not in (None, "all_reduce")]
    if unit.is_moe and asked != "auto" and not exchanges:
        reason = (
            "the experts do not run sequence parallel, so an all-reduce sums their results"
            if unit.plain.moe_comm
            else "no recognised experts are summed over the ranks"
        )
        record.decline_loudly(Declined(f"moe_comm={asked!r}", reason))
    return record, [Snapshot(record.summary, each.graph, each.moe_comm) for each in exchanges]


def _verify(unit: Unit) -> Outcome:
    summary = ""
    if unit.typing:
        for variant in unit.variants:
            verify_variant(variant.graph, unit.graph, unit.typing)
        summary = f"{len(unit.variants) + 1} graphs typed, "
    record = verify_no_new_guards(unit.graph, unit.guards, is_parallel=unit.typing is not None)
    return record, [Snapshot(summary + ("a new guard" if record.declined else "no new guard"))]


def _leftovers(unit: Unit) -> Outcome:
    taken_in = unit.lowering.takes_in(unit.graph)
    return name_leftovers(unit.graph, unit.weights, unit.records.values(), taken_in), []


def _lower(unit: Unit) -> Outcome:
    """Each variant is lowered as a copy, so that it stays as the verifier saw it."""
    owner, records, snapshots = unit.graph.owning_module, [], []
    assert owner is not None  # it holds the graph's constants
    for place, variant in enumerate([unit.plain, *unit.variants]):
        name = (variant.moe_comm or "sequence_parallel") if place else None
        graph = copy_of(variant.graph)
        inputs = inputs_of(graph)
        rounded = {inputs[at] for at in unit.weights} if unit.options.rounds_weights else None
        records.append(record := lower(graph, unit.lowering, variant.moe_comm, rounded))
        write_to_fresh_tensors(graph)
        graph.lint()
        module = runs = GraphModule(owner, graph)
        if main_device(variant.graph).type == "meta":  # which has no values for a kernel to read
            runs = GraphModule(owner, copy_of(variant.graph))
        function = dynamo.forward_of(runs)
        unit.lowered.append(Lowered(name, variant.min_tokens, variant.moe_comm, module, function))
        summary = f"{record.changed.total()} ops to {record.name}, {len(record.declined)} declined"
        snapshots.append(Snapshot(summary, graph, name, function))
    for record in records[1:]:
        records[0].include(record)
    return records[0], snapshots


PIPELINE: Mapping[str, Callable[[Unit], Outcome]] = {
    "recognise": _recognise,
    "in_place": _in_place,
    "layouts": _layouts,
    "sequence_parallel": _sequence_parallel,
    "expert_parallel": _expert_parallel,
    "verify": _verify,
    "leftovers": _leftovers,
    "lower": _lower,
}


def run_passes(unit: Unit, first: str = "recognise", last: str = "lower") -> None:
    """Run a slice of the pipeline, and keep each pass's record and snapshots in `unit`."""
    names = list(PIPELINE)
    for name in names[names.index(first) : names.index(last) + 1]:
        if (outcome := PIPELINE[name](unit)) is None:
            continue
        unit.records[name], snapshots = outcome
        for each in snapshots:
            if each.graph is None:
                unit.stages.note(name, each.summary)
            else:  # a lowered graph has kernels, for which there are no layout rules
                typed_by = partial(_layouts_of, None if each.function else unit.typing)
                unit.stages.keep(
                    name, each.graph, each.summary, each.variant, typed_by, each.function
                )


def _layouts_of(model: Typing | None, graph: Graph) -> Mapping[Node, Layout]:
    return layouts_with_fused_ops(graph, model) if model else {}
