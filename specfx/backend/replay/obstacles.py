"""What keeps a lowered graph from being replayed: anything that needs the host in each call."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.expert_exchange import combine_tokens
from specfx.ir.devices import GRAPH_NAMES, MAX_REPLAYED_TOKENS, graphs_on
from specfx.ir.graph import (
    arguments_of,
    aten,
    is_foreign,
    main_device,
    name_of,
    schema_of,
    source_line,
    tensors_among,
    value_of,
)
from specfx.ir.report import Declined, PassRecord

_NO_DEVICE = Declined("CUDA graphs", "the graph does not run on a GPU or an NPU")
_EFFECTS = Declined("replaying steps", "a hook or a module changes Python objects in each")
_WAITING = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_WAITING_REFERENCES = [op for op, definition in ops.DEFINITIONS.items() if definition.waits]
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


def _is_off_the_device(node: Node) -> bool:
    """What an exchange leaves on the host for its way back is judged with that exchange."""
    value, is_read = value_of(node), any(user.target is not combine_tokens for user in node.users)
    return isinstance(value, Tensor) and value.device.type not in GRAPH_NAMES and is_read


def _waits(node: Node) -> bool:
    if node.target in _INDEXING:  # only for a mask
        return any(
            value_of(i).dtype in (torch.bool, torch.uint8) for i in tensors_among(node.args[1])
        )
    tags = getattr(node.target, "tags", ())
    return node.target in _WAITING_REFERENCES or any(tag in tags for tag in _WAITING)


def _exchanges_on_the_host(node: Node) -> bool:
    """An all-to-all is given the number of rows for each rank, unless that is fixed."""
    if (kind := collectives.kind_of(node)) is None or (group := collectives.group_of(node)) is None:
        return False
    is_fixed = arguments_of(node).get("fixed_up_to", 0) >= MAX_REPLAYED_TOKENS
    return (kind == "all_to_all" and not is_fixed) or not group.has_device_backend


def _base(node: Node) -> Node:
    while True:
        source: Any = node.args[0] if node.target is operator.getitem else node
        if schema_of(source) is None or not source.target.is_view:
            return node
        node = source.all_input_nodes[0]


def _shares_memory(node: Node) -> bool:
    """A replay works on copies of the inputs, and returns a copy of each result."""
    if node.op == "output":
        bases = [_base(result) for result in tensors_among(node.args)]
        return len(set(bases)) < len(bases) or any(base.op == "placeholder" for base in bases)
    return node.target is aten.as_strided.default and _base(node).op == "placeholder"


OBSTACLES: dict[str, Callable[[Node], bool]] = {
    "{} is not on the accelerator": _is_off_the_device,
    "{} is a collective that needs the host": _exchanges_on_the_host,
    "{} waits for the device": _waits,
    "{} may do work on the host": is_foreign,
    "{} shares memory with an input or another result": _shares_memory,
}


# All ranks must capture at once. Only a Speculator's are known to meet before each step.
_OUTSIDE_STEPS: dict[str, Callable[[Node], bool]] = {
    "{} is a collective": lambda node: collectives.kind_of(node) is not None
}


def obstacle_to_replay(graph: Graph, is_a_step: bool = False) -> Declined | None:
    for reason, applies in (OBSTACLES if is_a_step else _OUTSIDE_STEPS | OBSTACLES).items():
        if node := next(filter(applies, graph.nodes), None):
            names = {"placeholder": "an input", "get_attr": "a constant", "output": "a result"}
            subject = names.get(node.op) or name_of(node)
            return Declined(
                graphs_on(main_device(graph)), reason.format(subject), source_line(node)
            )
    return None


def plan_replay(
    graphs: Sequence[Graph], option: bool | str, is_a_step: bool, has_effects: bool = False
) -> tuple[bool, PassRecord]:
    """Whether these lowered variants are to be replayed. A Speculator's steps are, by default."""
    record, is_on_device = PassRecord("replay"), main_device(graphs[0]).type in GRAPH_NAMES
    if not (option is True or (option and is_a_step)):
        return False, record
    if has_effects:
        obstacle: Declined | None = _EFFECTS
    elif is_on_device:
        obstacle = next(filter(None, (obstacle_to_replay(g, is_a_step) for g in graphs)), None)
    else:  # a step's graph is itself called again, so nothing in it is in the way
        obstacle = None if is_a_step else _NO_DEVICE
    if obstacle:
        (record.decline_loudly if option is True else record.declined.append)(obstacle)
    return obstacle is None, record
