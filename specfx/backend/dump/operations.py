"""A graph's nodes as plain records. Sizes are written out where they are used."""

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.backend.dump.formulas import Formulas
from specfx.backend.dump.records import INPUT, OPERAND, Operation
from specfx.ir.comm import collectives
from specfx.ir.graph import (
    inputs_of,
    is_number,
    is_plain_view,
    layers_of,
    name_of,
    source_line,
    tensors_among,
    value_of,
)
from specfx.ir.stages import STANDS_FOR, Layouts

_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}


def _layout(node: Node, layouts: Layouts) -> str | None:
    return layouts[node].kind.name.lower() if node in layouts else None


class Transcriber:
    """For the stages of one graph, in their order. An op keeps its name from stage to stage."""

    def __init__(self, input_names: Sequence[str], formulas: Formulas) -> None:
        self._input_names, self._formulas = input_names, formulas
        self._names: dict[Node, str] = {}
        self._counts, self._taken = Counter[str](), set[str]()

    def operations(self, graph: Graph, layouts: Layouts) -> Iterator[Operation]:
        """An input stands just before its first use, so that a layer's weights fold with it."""
        inputs = inputs_of(graph)
        self._names.update(zip(inputs, self._input_names, strict=True))
        self._taken.clear()
        unlisted = set(tensors_among(inputs))
        for node, layer in layers_of(graph).items():
            if node.op == "placeholder" or is_number(node):
                continue
            if (inner := getattr(node.target, "graph", None)) is not None:
                yield from self._segment(node, inner)
                continue
            for source in [each for each in node.all_input_nodes if each in unlisted]:
                unlisted.remove(source)
                name, type_ = self._names[source], self._type(value_of(source))
                yield Operation(name, INPUT, type_, layer=layer, layout=_layout(source, layouts))
            yield self._operation(node, layer, layouts)

    def _segment(self, call: Any, inner: Graph) -> Iterator[Operation]:
        """A lowering has put these ops behind one call."""
        outer = [node for group in call.args for node in group]
        for own, given in zip(inputs_of(inner), outer, strict=True):
            self._names[own], own.meta["val"] = self._names.get(given, ""), value_of(given)
        layers = {n: at for n, at in layers_of(inner).items() if n.op == "call_function"}
        yield Operation(self._name(call), name_of(call))
        yield from (self._operation(node, at, {}, is_inner=True) for node, at in layers.items())

    def _name(self, node: Node) -> str:
        old, stem = node.meta.get(STANDS_FOR), name_of(node).rpartition("::")[2]
        name = self._names.get(old) if old and old.target == node.target else None
        if name is None or name in self._taken:
            self._counts[stem] += 1
            name = "output" if node.op == "output" else f"{stem}_{self._counts[stem]}"
        self._names[node] = name
        self._taken.add(name)
        return name

    def _operation(
        self, node: Node, layer: int | None, layouts: Layouts, is_inner: bool = False
    ) -> Operation:
        inputs: list[str] = []
        given = [self._argument(each, inputs) for each in node.args]
        given += [f"{key}={self._argument(each, inputs)}" for key, each in node.kwargs.items()]
        return Operation(
            self._name(node),
            name_of(node),
            self._type(value_of(node)),
            ", ".join(given),
            tuple(inputs),
            layer,
            source_line(node),
            _layout(node, layouts),
            collectives.kind_of(node),
            is_plain_view(node) or node.target in (operator.getitem, collectives.wait),
            is_inner,
        )

    def _argument(self, argument: Any, inputs: list[str]) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(self._argument(each, inputs) for each in argument)}]"
        if not isinstance(argument, Node):
            text = repr(argument) if isinstance(argument, str) else str(argument)
            return text.replace(OPERAND, r"\x25")
        if is_number(argument):
            return self._formulas.text(value_of(argument)).replace(OPERAND, r"\x25")
        inputs.append(self._names[argument])
        return OPERAND

    def _type(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            parts = list(map(self._type, value))
            return f"{len(parts)} x {parts[0]}" if len(set(parts)) == 1 else ", ".join(parts)
        if not isinstance(value, torch.Tensor):
            return ""
        dtype = str(value.dtype).removeprefix("torch.")
        for long, short in _SHORT_DTYPES.items():
            dtype = dtype.replace(long, short)
        return f"{dtype}[{', '.join(map(self._formulas.text, value.shape))}]"
