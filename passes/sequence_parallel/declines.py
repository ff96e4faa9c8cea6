"""Say where a region ended early, and what would let it go on."""

import re
from collections.abc import Iterable, Set
from fnmatch import fnmatchcase

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.graph import aten, is_plain_view, name_of, source_line, value_of
from specfx.ir.layouts import REPLICATED, Kind
from specfx.ir.report import Declined, PassRecord
from specfx.passes.layouts import Typing
from specfx.passes.locality import MATMULS, locality_of, works_across_tokens
from specfx.passes.sequence_parallel.regions import Regions, grow_regions, sums_of, whole_users
from specfx.passes.sequence_parallel.sizes import can_build

WHAT = "sequence parallel"


def explain(graph: Graph, typing: Typing, grown: Regions, kept: Regions) -> PassRecord:
    record = PassRecord(WHAT)
    if missing := _missing_declarations(graph, typing):
        names, first = missing
        others = {n for layout in typing.layouts.values() for n in layout.unknowns} - names
        reason = (
            "it stops at values that are not known to be equal on every rank; "
            f"if they are, pass replicated={_as_globs(names, others)}"
        )
        record.decline_loudly(Declined(WHAT, reason, source_line(first)))
    ends = dict.fromkeys(user for node in grown for user in whole_users(node, grown))
    reasons = {node: _why_not(node, typing) for node in ends}
    reasons |= {node: _why_whole(node) for node in sums_of(graph, typing.group) if node not in kept}
    for node in graph.nodes:
        group = collectives.group_of(node)
        if collectives.is_sum(node) and group and group != typing.group:
            reasons[node] = "an all-reduce stays, since it is over another process group"
    record.declined += (Declined(WHAT, why, source_line(n)) for n, why in reasons.items() if why)
    return record


def _why_whole(node: Node) -> str:
    shape = value_of(node).shape
    if len(shape) < 2:
        return "an all-reduce stays, since it has no token dimension"
    if not all(map(can_build, shape)):
        return "an all-reduce stays, since its shape depends on data"
    return "an all-reduce stays, since no work after it can run on a shard"


def _why_not(node: Node, typing: Typing) -> str | None:
    """None where a region has to end anyway."""
    if node.op == "output" or node.target is aten.copy_.default or is_plain_view(node):
        return None
    if node.target is aten.empty_like.default:  # whatever fills it has the say
        return None
    if collectives.group_of(node) or works_across_tokens(node) or node.target in MATMULS:
        return None
    if node.target is ops.moe_experts and typing.layouts[node] != REPLICATED:
        return None
    gathered = "so its input is gathered"
    if (locality := locality_of(node)) is None:
        return f"there is no rule for {name_of(node)}, {gathered}"
    if not locality.takes_any_rows:
        return f"{name_of(node)} could fail on padding or on flattened tokens, {gathered}"
    if typing.layouts[node] != REPLICATED and not typing.layouts[node].unknowns:
        return f"{name_of(node)} takes a value that may differ between ranks, {gathered}"
    return None


def _missing_declarations(graph: Graph, typing: Typing) -> tuple[set[str], Node] | None:
    def could_be_replicated(node: Node) -> bool:
        layout = typing.layouts.get(node)
        # An undeclared matrix after a sum is most likely a rank's slice: never suggest it.
        if node.target in MATMULS and any(typing.of(w) != REPLICATED for w in node.args[1:]):
            return False
        return layout is not None and (layout.kind is Kind.REPLICATED or bool(layout.unknowns))

    hopeful = grow_regions(graph, typing.group, could_be_replicated)
    blocked = [node for node in hopeful if typing.layouts[node].unknowns]
    names = set().union(*(typing.layouts[node].unknowns for node in blocked))
    return (names, blocked[0]) if blocked else None


def _as_globs(names: Iterable[str], others: Set[str]) -> list[str]:
    """One glob for all layers, wherever it takes in nothing else."""
    by_glob: dict[str, list[str]] = {}
    for name in sorted(names):
        by_glob.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    globs = []
    for glob, members in by_glob.items():
        is_exact = len(members) > 1 and not any(fnmatchcase(other, glob) for other in others)
        globs += [glob] if is_exact else members
    return globs
