"""Name the costly work that stays ATen, with its source line. It changes nothing.

An ATen op costs a launch, a pass over its operands, and its arithmetic. Each can be what a step
waits for: many launches in one module, a pass over a weight or a cache, and a matrix product.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from itertools import filterfalse

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from specfx.ir.graph import (
    aten,
    inputs_of,
    is_number,
    is_uninitialised,
    is_view,
    module_paths,
    name_of,
    reachable,
    schema_of,
    size_as_traced,
    source_line,
    static_int,
    tensors_among,
    value_of,
)
from specfx.ir.report import Declined, PassRecord

# Stock attention, with its copies and its cache, takes up to seven.
MANY_OPS = 8

# These touch only some rows.
_LOOKUPS = {"embedding", "gather", "index", "index_select", "index_copy_"}
_PRODUCT = re.compile(r"mm(_|$)|^convolution")
_PARTIAL_WRITE = re.compile("scatter|index_(copy|put|add)|auto_functionalized")


def name_leftovers(
    graph: Graph, weights: Set[int], earlier: Iterable[PassRecord], taken_in: Set[Node]
) -> PassRecord:
    """`weights` are places among the inputs. What an `earlier` pass declined is named already.

    An op that is `taken_in` by the lowering has no launch of its own.
    """
    known = {each.source for record in earlier for each in record.declined} - {None}
    stored = _stored_tensors(graph, weights)
    by_module = defaultdict(list)
    for node in _work_on_activations(graph, stored):
        if node not in taken_in or _cost_of(node, stored):
            by_module[tuple(module_paths(node)[-1:])].append(node)
    found = (each for nodes in by_module.values() for each in _costly(nodes, stored, known))
    return PassRecord("leftovers", declined=list(found))


def _costly(
    nodes: list[Node], stored: dict[Node, str], known: Set[str | None]
) -> Iterator[Declined]:
    """Among the ops of one module, with one entry for a line."""
    lines = {node: source_line(node) for node in nodes}
    named: dict[str | None, Declined] = {}
    for node, line in lines.items():
        if line not in known and line not in named and (cost := _cost_of(node, stored)):
            named[line] = Declined(name_of(node), f"stays ATen, and {cost}", line)
    yield from named.values()
    functions = {node: _function_of(node) for node, line in lines.items() if line not in named}
    explained = {function for node, function in functions.items() if lines[node] in known}
    small = [node for node, function in functions.items() if function not in explained]
    if len(small) >= MANY_OPS:
        ((busiest, _),) = Counter(functions[node] for node in small).most_common(1)
        line = next(lines[node] for node in small if functions[node] == busiest)
        counts = ", ".join(f"{n} {op}" for op, n in Counter(map(name_of, small)).most_common())
        yield Declined(busiest, f"stays ATen, as {len(small)} separate ops: {counts}", line)


def _cost_of(node: Node, stored: dict[Node, str]) -> str | None:
    operands = tensors_among(node.all_input_nodes)[name_of(node) in _LOOKUPS :]
    if whole := next((each for each in operands if each in stored and _is_matrix(each)), None):
        sizes = [size_as_traced(size) for size in value_of(whole).shape]
        return f"passes over all of {stored[whole]} of shape {sizes} in each call"
    return "multiplies matrices" if _PRODUCT.search(name_of(node)) else None


def _work_on_activations(graph: Graph, stored: dict[Node, str]) -> Iterator[Node]:
    """Not masks and rotary tables, which follow from positions and are made once for all layers."""
    inputs = (node for node in tensors_among(inputs_of(graph)) if value_of(node).ndim > 1)
    starts = (node for node in inputs if node in stored or value_of(node).is_floating_point())
    reached = set(reachable(starts, lambda node: filterfalse(is_number, node.users)))
    return (node for node in graph.nodes if node in reached and _is_aten_work(node))


def _is_aten_work(node: Node) -> bool:
    schema = schema_of(node)
    is_aten = schema is not None and schema.name.startswith("aten::")
    return is_aten and not (is_view(node) or is_uninitialised(node))


def _stored_tensors(graph: Graph, weights: Set[int]) -> dict[Node, str]:
    """Words for each input that outlasts a call, and for its views that no token count cuts."""
    inputs, results = inputs_of(graph), graph.output_node().all_input_nodes
    kept = set(reachable(results, lambda node: node.all_input_nodes[:1] if is_view(node) else ()))
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {copy.args[0] for copy in copies}

    def updates(user: Node, node: Node) -> bool:
        if user.target is aten.cat.default:
            return user.all_input_nodes[0] is node and user in kept
        return node in written and _PARTIAL_WRITE.search(str(user.target)) is not None

    stored = dict.fromkeys(
        tensors_among([n for at, n in enumerate(inputs) if at in weights]), "a weight"
    )
    stored |= {n: "a cache" for n in inputs if any(updates(user, n) for user in n.users)}
    for node in filter(is_view, graph.nodes):
        base = node.all_input_nodes[0]
        if base in stored and free_symbols(value_of(node)) <= free_symbols(value_of(base)):
            stored[node] = stored[base]
    return stored


def _is_matrix(node: Node) -> bool:
    """Not a vector, however it is broadcast."""
    value = value_of(node)
    if value.layout != torch.strided:
        return True
    steps = zip(value.shape, value.stride(), strict=True)
    return sum(static_int(size) != 1 and static_int(step) != 0 for size, step in steps) > 1


def _function_of(node: Node) -> str:
    """The name of the function that holds its source line. A `forward` goes by its module's."""
    file, _, line = (source_line(node) or "").rpartition(":")
    frame = re.escape(f'"{file}", line {line}, in ') + r"(\S+)"
    found = re.search(frame, node.meta.get("stack_trace") or "")
    if found and found[1] != "forward":
        return found[1]
    return "".join(module_paths(node)[-1:]).rpartition(".")[2] or "forward"
