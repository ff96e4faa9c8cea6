"""From a compiled graph's stages and report to the records of a dump."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch.fx import Graph

from specfx.backend.dump.formulas import Formulas, bytes_sent
from specfx.backend.dump.operations import Transcriber
from specfx.backend.dump.records import Context, GraphDump, Left, Pass, Sent, Traffic
from specfx.ir.comm import collectives
from specfx.ir.graph import inputs_of, layers_of
from specfx.ir.report import Report
from specfx.ir.stages import Compilation, Stage


def graph_of(compilation: Compilation) -> GraphDump:
    report, stages, group = compilation.report, compilation.stages.kept, compilation.group
    graphs = [stage.graph for stage in stages if stage.graph is not None]
    passes, traffic = [Pass(s.name, s.summary) for s in stages], list[Traffic]()
    if graphs:
        inputs = inputs_of(graphs[0])
        names = compilation.stages.input_names or [node.name for node in inputs]
        formulas = Formulas(graphs[min(1, len(graphs) - 1)], names)  # once it shows its layers
        transcriber = Transcriber(names, formulas)
        passes = [_pass(stage, transcriber) for stage in stages]
        traffic = list(_traffic(stages, formulas))
    ranks = group.size if group else 1
    declined = Counter(report.declined).items()
    return GraphDump(
        report.role,
        report.lowering,
        report.is_moe,
        dist.get_rank() if dist.is_initialized() else 0,
        ranks,
        tuple(_contexts(report, ranks)),
        tuple(passes),
        tuple(traffic),
        dict(report.kernels),
        dict(report.aten_ops),
        tuple(Left(each.what, each.reason, each.source, count) for each, count in declined),
    )


def _pass(stage: Stage, transcriber: Transcriber) -> Pass:
    if stage.graph is None:
        return Pass(stage.name, stage.summary)
    operations = tuple(transcriber.operations(stage.graph, stage.layouts))
    follows = stage.follows.title if stage.follows else None
    return Pass(stage.name, stage.summary, stage.variant, follows, operations)


def _contexts(report: Report, ranks: int) -> Iterator[Context]:
    threshold = None if report.sp_min_tokens is None else max(1, report.sp_min_tokens)
    # vLLM's own pipeline gives the counts below the threshold to another graph.
    fewest = (threshold or 1) if report.lowering == "vllm" else 1
    for count in sorted({fewest, threshold or 1, *(max(1, n) for n in report.moe_comm.values())}):
        is_sharded = threshold is not None and count >= threshold
        methods = [method for method, least in report.moe_comm.items() if least <= count]
        padded = f"{ranks}*ceiling(T/{ranks})" if is_sharded else "T"
        yield Context(count, is_sharded, padded, methods[-1] if methods else None)


def _traffic(stages: Sequence[Stage], formulas: Formulas) -> Iterator[Traffic]:
    """Of the model as it was written, and of each variant just before it is lowered."""
    typed = [stage for stage in stages if stage.layouts]
    for stage in typed:
        is_last = not any(other.follows is stage for other in typed)
        if stage.graph is not None and (stage is typed[0] or is_last):
            after = None if stage is typed[0] else stage.title
            yield _traffic_of(stage.graph, after, formulas)


def _traffic_of(graph: Graph, after: str | None, formulas: Formulas) -> Traffic:
    sent = [
        (layer, kind, bytes_sent(node))
        for node, layer in layers_of(graph).items()
        if (kind := collectives.kind_of(node))
    ]
    alike: defaultdict[tuple[bool, str, int, str], list[int]] = defaultdict(list)
    for (layer, kind, size), count in Counter(sent).items():
        layers = alike[layer is None, kind, count, formulas.text(size)]
        layers += [] if layer is None else [layer]
    rows = (Sent(tuple(layers), *key[1:]) for key, layers in alike.items())
    return Traffic(after, tuple(rows), formulas.text(sum(size for *_, size in sent)))
