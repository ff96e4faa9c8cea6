"""What a graph's dump comes to, as tables that the terminal and the page both show."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import msgspec

from specfx.backend.dump.listings import numbered
from specfx.backend.dump.records import SPEED_UNITS, GraphDump, Prediction, Traffic

Row = tuple[str, ...]

PREDICTION = "Prediction for all layers, from nominal speeds; nothing was run"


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


def prediction_tables(prediction: Prediction) -> dict[str, list[Row]]:
    machine, rows = prediction.machine, prediction.sequences
    batch = f"{rows} sequence{'s' * (rows != 1)} of {prediction.context:,} tokens"
    reading, flops, sending, latency = (machine.get(n, 0) / unit for n, unit in SPEED_UNITS.items())
    device, link = f"{reading:g} GB/s and {flops:g} TFLOP/s", f"{sending:g} GB/s and {latency:g} us"
    is_joint = any(step.rounds for step in prediction.steps)
    held = [(m.role, m.weights, m.cache, m.activations) for m in prediction.memory]
    steps: list[Row] = [("tokens", "moved", "arithmetic", "rounds", "sent", "SP off", "SP on")]
    for step in prediction.steps:
        work = f"{step.tokens:,}", _size(step.bytes), f"{step.flops / 1e9:,.1f} GFLOP"
        times = map(_milliseconds, (step.seconds, step.sharded_seconds))
        steps.append((*work, str(step.rounds), _size(step.sent), *times))
    if not is_joint:
        steps = [(*row[:3], row[5] if at else "time") for at, row in enumerate(steps)]
    drafter = "The drafter" if prediction.memory[1:] else "A drafter that costs nothing"
    return {
        f"Memory on a rank, for {batch}": [
            ("", "weights", "cache", "activations", "in all"),
            *((role, *map(_size, (*sizes, sum(sizes)))) for role, *sizes in held),
        ],
        f"A step of the target at {device}" + f", over a link of {link}" * is_joint: steps,
        f"{drafter} pays if it is accepted more often than": [
            (
                f"{length} draft token{'s' * (length != 1)}",
                "never" if rate is None else f"{rate:.0%}",
            )
            for length, rate in prediction.break_even.items()
        ],
    }


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.2f} ms"
