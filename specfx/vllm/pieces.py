"""Cut a lowered graph where vLLM would cut its own, for its piecewise CUDA graphs.

The passes have seen the graph whole, so a shard of the tokens may cross a cut.
"""

from collections.abc import Set
from itertools import groupby
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module

from specfx.backend import dynamo
from specfx.backend.host import Host
from specfx.backend.pipeline import Lowered
from specfx.ir.graph import aten, copy_of, is_view, name_of, source_line
from specfx.ir.report import Declined, PassRecord
from specfx.passes.in_place import WRAPPER
from specfx.vllm import private


class InPieces(Host):
    """The ops that read each step's metadata run eagerly, and vLLM captures what lies between."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def function_of(self, lowered: Lowered, record: PassRecord) -> dynamo.Function:
        graph, names = copy_of(lowered.module.graph), private.ops_outside_graphs(self._config)
        if not (eager := {node for node in graph.nodes if name_of(node) in names}):
            return lowered.function
        if moving := next((node for node in sorted(eager) if _gives_a_tensor(node, eager)), None):
            reason = f"{name_of(moving)} gives a tensor whose address may change"
            record.decline_loudly(Declined("piecewise CUDA graphs", reason, source_line(moving)))
            return lowered.function
        eager |= {each for node in sorted(eager) for each in _pin_results(node)}
        pieces = _pieces_of(graph, eager)
        place_of = {node: place for place, (_, own) in enumerate(pieces) for node in own}
        whole = GraphModule(lowered.module, graph)
        cut = split_module(whole, whole, place_of.__getitem__, keep_original_order=True)
        captured = [place for place, (is_eager, _) in enumerate(pieces) if not is_eager]
        for place in captured:
            name, ends = f"submod_{place}", (place == captured[0], place == captured[-1])
            piece = dynamo.forward_of(getattr(cut, name))
            vars(cut)[name] = private.as_piecewise_graph(piece, self._config, *ends)
        return dynamo.forward_of(cut)


def _gives_a_tensor(call: Node, eager: Set[Node]) -> bool:
    """To a captured piece, and not by writing to one of its operands."""
    results = [u for u in call.users if u.args[1] == 0] if call.target is WRAPPER else [call]
    return any(user not in eager for result in results for user in result.users)


def _pin_results(call: Any) -> list[Node]:
    """A functional call writes to copies, which lie elsewhere in each step.

    So they go to tensors that the piece before makes. Gives the nodes that do that.
    """
    added = []
    for item in list(call.users) if call.target is WRAPPER else ():
        call.append(item)
        added.append(item)
        if item.args[1]:
            base = call.kwargs["_all_bases"][item.args[1] - 1]
            with call.graph.inserting_before(call):
                pinned = call.graph.call_function(aten.empty_like.default, (base,))
            item.replace_all_uses_with(pinned)
            with call.graph.inserting_after(item):
                added.append(call.graph.call_function(aten.copy_.default, (pinned, item)))
    return added


def _pieces_of(graph: Graph, eager: Set[Node]) -> list[tuple[bool, list[Node]]]:
    """Whether each runs eagerly, and its nodes. Views alone would make an empty CUDA graph."""
    for item in graph.find_nodes(op="call_function", target=getitem):
        item.all_input_nodes[0].append(item)  # so that only tensors and numbers cross a cut
    calls = (node for node in graph.nodes if node.op not in ("placeholder", "output"))
    runs = [(is_eager, [*run]) for is_eager, run in groupby(calls, eager.__contains__)]
    return [(is_eager or all(map(_is_a_view, run)), run) for is_eager, run in runs]


def _is_a_view(node: Node) -> bool:
    return is_view(node) or node.target is torch.as_strided
