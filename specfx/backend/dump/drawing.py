"""Lay one layer's ops out in rows, each below its operands. Views and inputs are left out."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from specfx.backend.dump.records import INPUT, GraphDump, Operation, Pass

BOX_WIDTH, BOX_HEIGHT = 168, 36
_COLUMN, _ROW, _MARGIN = 178, 54, 46
_MOST_BOXES = 150


@dataclass(frozen=True)
class Box:
    operation: Operation
    x: int
    y: int
    is_outside: bool


@dataclass(frozen=True)
class Drawing:
    title: str
    boxes: list[Box]
    edges: list[str]  # SVG paths
    width: int
    height: int


def drawings_of(graph: GraphDump) -> list[Drawing]:
    """Before and after the ranks' passes or, on one rank, before and after recognition."""
    unlowered = [stage for stage in graph.stages if stage.name != "lower"]
    last = [s for s in unlowered if not any(other.follows == s.title for other in unlowered)]
    if not last:
        return []
    typed = (s for s in unlowered if s not in last and any(o.layout for o in s.operations))
    first = next(typed, unlowered[0])
    sizes = Counter(each.layer for each in _operands(first) if each.layer is not None)
    # Of the largest the last, since the first layer has no residual to add.
    layer = max(sizes, key=lambda each: (sizes[each], each), default=None)
    name = "The graph" if layer is None else f"Layer {layer}"
    return [
        _draw(f"{name}, {'before' if stage is first else 'after'}: {stage.title}", stage, layer)
        for stage in (first, *(each for each in last if each is not first))
    ]


def _operands(stage: Pass) -> dict[Operation, list[Operation]]:
    """For each op that computes, those that computed its operands."""
    makers: dict[str, list[Operation]] = {}
    operands = {}
    for operation in stage.operations:
        own = list(dict.fromkeys(m for name in operation.inputs for m in makers.get(name, ())))
        is_drawn = not operation.is_view and operation.op not in (INPUT, "output")
        makers[operation.name] = [operation] if is_drawn else own
        if is_drawn:
            operands[operation] = own
    return operands


def _draw(title: str, stage: Pass, layer: int | None) -> Drawing:
    inside = [pair for pair in _operands(stage).items() if pair[0].layer == layer]
    operands = dict(inside[:_MOST_BOXES])
    rows: dict[Operation, int] = {}
    for operation, sources in operands.items():
        # Of what comes from outside, angles and masks would only be clutter.
        sources[:] = [
            each
            for each in sources
            if each in operands or each.layer is not None or each.collective
        ]
        row = 1 + max((rows.get(each, 0) for each in sources), default=0)
        rows |= {each: row - 1 for each in sources if each not in rows} | {operation: row}

    by_row: defaultdict[int, list[Operation]] = defaultdict(list)
    for operation, row in rows.items():
        by_row[row].append(operation)
    width = _COLUMN * max(map(len, by_row.values()), default=1) + 2 * _MARGIN
    boxes = {
        operation: Box(
            operation,
            (width - _COLUMN * len(by_row[row])) // 2 + _COLUMN * place + 5,
            _ROW * level + 2,
            operation not in operands,
        )
        for level, row in enumerate(sorted(by_row))
        for place, operation in enumerate(by_row[row])
    }
    title += f" (its first {_MOST_BOXES} ops)" * (len(inside) > _MOST_BOXES)
    return Drawing(title, [*boxes.values()], [*_edges(operands, boxes)], width, _ROW * len(by_row))


def _edges(
    operands: dict[Operation, list[Operation]], boxes: dict[Operation, Box]
) -> Iterator[str]:
    for operation, sources in operands.items():
        for start, end in ((boxes[source], boxes[operation]) for source in sources):
            between = [box.x for box in boxes.values() if start.y < box.y < end.y]
            if any(abs(x - start.x) < BOX_WIDTH // 2 for x in between):  # so go round the side
                lane, middle = max(between) + BOX_WIDTH + _MARGIN // 2, BOX_HEIGHT // 2
                there = f"H{max(lane, start.x + _COLUMN, end.x + _COLUMN)} V{end.y + middle}"
                yield f"M{start.x + BOX_WIDTH} {start.y + middle} {there} H{end.x + BOX_WIDTH}"
            else:
                x1, x2 = start.x + BOX_WIDTH // 2, end.x + BOX_WIDTH // 2
                bend = end.y - (_ROW - BOX_HEIGHT)
                yield f"M{x1} {start.y + BOX_HEIGHT} V{bend} L{x2} {end.y}"
