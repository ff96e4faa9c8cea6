"""What a graph's dump comes to, as tables that the terminal and the page both show."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import msgspec

from specfx.backend.dump.listings import numbered
from specfx.backend.dump.records import GraphDump, Traffic

Row = tuple[str, ...]


class Summary(NamedTuple):
    title: str
    tables: dict[str, list[Row]]
    graph: GraphDump


def summaries_of(graphs: Sequence[GraphDump]) -> Iterator[Summary]:
    """A graph that several ranks have alike appears once, as the lowest of them has it."""
    alike: dict[tuple[bytes, int], list[GraphDump]] = {}
    for graph in graphs:
        key = msgspec.json.encode(_tables(graph)) + repr((graph.role, graph.lowering)).encode()
        earlier = sum(
            g.rank == graph.rank for (k, _), own in alike.items() if k == key for g in own
        )
        alike.setdefault((key, earlier), []).append(graph)
    titles = Counter[str]()
    for own in alike.values():
        graph, ranks = own[0], numbered("rank", (each.rank for each in own))
        title = (
            f"{graph.role} graph: {'MoE' if graph.is_moe else 'dense'}, lowering {graph.lowering}"
        )
        where = f", {ranks}" * (graph.num_ranks > 1 or ranks != "rank 0")
        where += f", sharded over {graph.num_ranks}" * (graph.num_ranks > 1)
        titles[title := title + where] += 1
        yield Summary(
            title + f" (graph {titles[title]})" * (titles[title] > 1), _tables(graph), graph
        )


def _tables(graph: GraphDump) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {
        "Forward context": list(_contexts(graph)),
        "Passes": [(each.title, each.summary) for each in graph.passes],
        "Collectives, and the bytes that a rank sends in each for T tokens": [
            row for traffic in graph.traffic for row in _traffic(traffic)
        ],
        "Kernels": _counts(graph.kernels),
        "Left to ATen": _counts(graph.aten_ops),
        "Declined": [
            (
                each.what + f" ({each.count} times)" * (each.count > 1),
                each.reason + (f" ({each.source})" if each.source else ""),
            )
            for each in graph.declined
        ]
        or [("nothing",)],
    }
    return {title: rows for title, rows in tables.items() if rows}


def _counts(counts: Mapping[str, int]) -> list[Row]:
    return [(", ".join(f"{count} {name}" for name, count in counts.items()),)] if counts else []


def _contexts(graph: GraphDump) -> Iterator[Row]:
    for context, following in zip_longest(graph.contexts, graph.contexts[1:]):
        least = context.min_tokens
        tokens = f"{least} to {following.min_tokens - 1}" if following else f"{least} or more"
        state = f"on, padded to {context.padded_tokens}" if context.sequence_parallel else "off"
        experts = f", experts by {context.moe_comm}" if context.moe_comm else ""
        yield f"{tokens} tokens", f"sequence parallel {state}{experts}"


def _traffic(traffic: Traffic) -> Iterator[Row]:
    label = f"after {traffic.after}" if traffic.after else "before"
    for sent in traffic.collectives:
        where = "each of " * (len(sent.layers) > 1) + numbered("layer", sent.layers)
        yield label, where if sent.layers else "outside", f"{sent.count} {sent.kind}", sent.bytes
        label = ""
    yield label, "in this graph", "", traffic.total_bytes
