"""Questions about the nodes of an ATen graph. None of them adds a guard."""

import math
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from specfx.ir import ops

aten = torch.ops.aten
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = (_TORCH_FOLDER, os.path.dirname(os.path.dirname(__file__)) + os.sep)

_UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# Views that are defined by sizes and strides alone, whatever the storage's offset or dtype.
_VIEWS = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.t.default,
    aten.transpose.int,
    aten.permute.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.squeeze.dim,
    aten.unsqueeze.default,
    aten.expand.default,
    *SPLITS,
    aten.alias.default,
    aten.detach.default,
}


def value_of(argument: Any) -> Any:
    """An argument with each node replaced by its fake tensor or symbolic number."""
    return map_arg(argument, lambda node: node.meta.get("val"))


def static_int(number: Any) -> int | None:
    """The value of a size, stride or index, if it is the same in every call."""
    if isinstance(number, Node):
        number = value_of(number)
    if isinstance(number, torch.SymInt):
        expression = number.node.expr
        return int(expression) if expression.is_number else None
    return number if isinstance(number, int) else None


def size_as_traced(number: Any) -> int | None:
    """What a size was in the call that was traced, unless it depends on data."""
    example: int | None = number.node.hint if isinstance(number, torch.SymInt) else number
    return example


def is_row_major(value: torch.Tensor) -> bool:
    steps = (math.prod(value.shape[dim + 1 :]) for dim in range(value.ndim))
    return all(
        statically_known_true(size == 1) or statically_known_true(stride == step)
        for size, stride, step in zip(value.shape, value.stride(), steps, strict=True)
    )


def is_number(node: Node) -> bool:
    return isinstance(value_of(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def schema_of(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def packet_of(node: Node) -> Any:
    """Its op with all overloads, such as `aten.add`."""
    return getattr(node.target, "overloadpacket", None)


def mutates(node: Node) -> bool:
    schema = schema_of(node)
    return schema is not None and bool(schema.is_mutable)


def is_foreign(node: Node) -> bool:
    """Whether it is an op of neither PyTorch nor specfx, and so may do anything."""
    return getattr(node.target, "namespace", None) not in (None, "aten", "prims", "specfx")


def name_of(node: Node) -> str:
    """As messages and reports spell an op: `add`, or `library::op` outside ATen."""
    is_wrapped = getattr(node.target, "__name__", "").startswith("auto_functionalized")
    schema = getattr(node.args[0], "_schema", None) if is_wrapped else schema_of(node)
    name = schema.name if schema else getattr(node.target, "__name__", str(node.target))
    return str(name).removeprefix("aten::").removeprefix("specfx::")


def arguments_of(node: Node) -> dict[str, Any]:
    """Every argument by its name in the op's schema, defaults included."""
    formals = schema_of(node).arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def operands_of(node: Node, names: Iterable[str]) -> list[Any]:
    return [*map(arguments_of(node).__getitem__, names)]


def tensors_among(nested: Any) -> list[Node]:
    """The nodes in an argument that stand for tensors, in order."""
    found: list[Node] = []
    map_arg(nested, found.append)
    return [node for node in found if isinstance(value_of(node), torch.Tensor)]


def written_by(node: Node) -> list[Node]:
    """The tensors that an op writes to."""
    formals = schema_of(node).arguments if mutates(node) else ()
    return tensors_among([arguments_of(node)[each.name] for each in formals if each.is_write])


def state_of(node: Node) -> list[Node]:
    """What a specfx op keeps between steps. It reads there only what it made of its operands."""
    return written_by(node) if node.target in ops.DEFINITIONS else []


def is_uninitialised(node: Node) -> bool:
    return name_of(node) in _UNINITIALISED


def is_plain_view(node: Node) -> bool:
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node.target in _VIEWS


def is_view(node: Node) -> bool:
    return is_plain_view(node) or getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    """The value whose memory a view shows."""
    while is_plain_view(node):
        node = node.all_input_nodes[0]
    return node


def reachable(starts: Iterable[Node], steps: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """`starts`, and all that `steps` lead to. Each comes once, however many paths lead to it."""
    pending = list(seen := dict.fromkeys(starts))
    while pending:
        yield (node := pending.pop())
        found = dict.fromkeys(each for each in steps(node) if each not in seen)
        seen.update(found)
        pending += found


def downstream(start: Node, through: Callable[[Node], bool]) -> Iterator[Node]:
    """`start`, and each node that its value reaches by way of nodes that `through` accepts."""
    return reachable([start], lambda node: filter(through, node.users))


def inputs_of(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def sources_of(nodes: Sequence[Node]) -> list[Node]:
    """The other nodes that these read, in the order in which they do."""
    own = set(nodes)
    return list(dict.fromkeys(s for node in nodes for s in node.all_input_nodes if s not in own))


def count_ops(graph: Graph) -> Counter[str]:
    """Those that specfx defines, by name."""
    return Counter(name_of(node) for node in graph.nodes if node.target in ops.DEFINITIONS)


def devices_of(graph: Graph) -> set[torch.device]:
    values = (value_of(node) for node in graph.nodes)
    return {value.device for value in values if isinstance(value, torch.Tensor)}


def main_device(graph: Graph) -> torch.device:
    """An accelerator's graph may hold a few values on the CPU too."""
    return max(devices_of(graph), key=lambda d: d.type != "cpu", default=torch.device("cpu"))


def copy_of(graph: Graph, twins: dict[Node, Node] | None = None) -> Graph:
    """`twins` is filled with each node's copy."""
    copy = Graph(graph.owning_module)
    copy.output(copy.graph_copy(graph, {} if twins is None else twins))
    return copy


def subgraph(inputs: Iterable[Node], nodes: Iterable[Node], outputs: Iterable[Node]) -> Graph:
    graph = Graph()
    copies = {source: graph.placeholder(source.name) for source in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return graph


def is_torchs(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER)


def call_stack(node: Node) -> list[str]:
    """The lines that made this node, outermost first, as every host spells them."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [f"{os.path.basename(file)}:{line}" for file, line in frames]


def module_paths(node: Node) -> list[str]:
    """Of the modules that made this node, outermost first: `L['self'].layers[0]` is `layers.0`."""
    sources = (entry[0] for entry in (node.meta.get("nn_module_stack") or {}).values())
    words = (re.findall(r"\w+", re.sub(r"^[LG]\['\w+'\]", "", source)) for source in sources)
    return [".".join(word for word in own if word != "_modules") for own in words]


def layers_of(graph: Graph) -> dict[Node, int | None]:
    """Each node's index in the list of modules that does most of the work."""

    def places(node: Node) -> dict[str, int]:
        split = (path.rpartition(".") for path in module_paths(node))
        return {parent: int(child) for parent, _, child in split if child.isdecimal()}

    found = {node: places(node) for node in graph.nodes}
    lists = Counter(parent for own in found.values() for parent in own)
    main = max(lists, key=lists.__getitem__, default="")
    for item in graph.find_nodes(op="call_function", target=operator.getitem):
        found[item] = found[item.args[0]]
    return {node: own.get(main) for node, own in found.items()}


def source_line(node: Node) -> str | None:
    """The innermost line outside torch and specfx that made this node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)]
    return ":".join((outside or frames)[-1]) if frames else None
