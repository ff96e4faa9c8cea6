"""A stage as lines of text: whole, with repeated layers folded, or as a diff."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, zip_longest
from typing import NamedTuple

from specfx.backend.dump.records import INPUT, OPERAND, GraphDump, Operation, Pass


class Run(NamedTuple):
    """`folded` says which layers these are, if they only repeat earlier ones."""

    operations: list[Operation]
    folded: str | None


def line_of(operation: Operation, with_layout: bool = True) -> str:
    pieces = zip_longest(operation.arguments.split(OPERAND), operation.inputs, fillvalue="")
    call = "" if operation.op == INPUT else f" = {operation.op}({''.join(chain(*pieces))})"
    type_ = f": {operation.type}" if operation.type else ""
    layout = f"  # {operation.layout}" if with_layout and operation.layout else ""
    return f"{'  ' * operation.is_inner}{operation.name}{type_}{call}{layout}"


def whole_text(stage: Pass) -> str:
    def located(operation: Operation) -> str:
        place = (operation.source or "").rpartition("site-packages/")[2]
        return line_of(operation) + (f"  # {place}" if place else "")

    return "\n".join([f"# {stage.title}: {stage.summary}", *map(located, stage.operations), ""])


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as "layers 0, 2-5"."""
    numbers = sorted(set(numbers))
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    spans = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(spans)}"


def runs_of(operations: Sequence[Operation]) -> Iterator[Run]:
    seen, marked = set(), []
    for layer, members in groupby(operations, lambda each: each.layer):
        own = list(members)
        outline = repr([(each.op, each.type, each.arguments, each.layout) for each in own])
        outline = re.sub(r"(\.\d+)+\.size", "", outline)  # each layer's cache has a size of its own
        marked.append((layer is not None and outline in seen, own))
        seen.add(outline)
    for repeats, parts in groupby(marked, lambda pair: pair[0]):
        joined = [operation for _, own in parts for operation in own]
        layers = numbered("layer", (each.layer or 0 for each in joined))
        yield Run(joined, f"{layers}: as above" if repeats else None)


def _folded_lines(stage: Pass, with_layouts: bool) -> Iterator[str]:
    for operations, folded in runs_of(stage.operations):
        yield from [f"# {folded}"] if folded else (line_of(o, with_layouts) for o in operations)


def diff_of(graph: GraphDump, stage: Pass) -> list[str]:
    """The first stage follows none, so all of it is new."""
    before = graph.before(stage) or Pass("Dynamo", "")
    with_layouts = any(operation.layout for operation in stage.operations)
    lines = (list(_folded_lines(each, with_layouts)) for each in (before, stage))
    titles = {"fromfile": f"{graph.role} {before.title}", "tofile": f"{graph.role} {stage.title}"}
    return list(difflib.unified_diff(*lines, **titles, lineterm=""))  # type: ignore[arg-type, misc]
