"""The rules for experts that are spread over the ranks, and for the tokens' way to them."""

import operator

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.comm.expert_exchange import TABLES, dispatch_tokens, experts_of
from specfx.ir.comm.groups import Group
from specfx.ir.graph import arguments_of, operands_of, static_int, value_of
from specfx.ir.layouts import PARTIAL, REPLICATED, VARYING, Kind, Layout, TokenSplit
from specfx.passes.layouts.faults import Problem
from specfx.passes.layouts.state import Typing


def holds_its_share(layer: Node, group: Group) -> bool:
    """Whether an experts op has just the experts that a dispatch sends this rank's tokens for."""
    given = arguments_of(layer)
    share = experts_of(group.rank, group.size, given["num_experts"])
    held = static_int(value_of(given["down"]).shape[0])
    return (given["first_expert"], held) == (share.start, len(share))


def partial_result(layer: Node, typing: Typing) -> Layout | None:
    """Some experts, or some hidden features of each, give all tokens one term of their sum."""
    x, down = map(typing.of, operands_of(layer, ("x", "down")))
    dims = (0, 2) if arguments_of(layer)["down_bias"] is None else (0,)  # or each adds that again
    return PARTIAL if x == REPLICATED and down.kind is Kind.VARYING and down.dim in dims else None


def dispatch(node: Node, _: Node, typing: Typing) -> Layout:
    split = _split_by(node, typing)
    for table in map(typing.of, operands_of(node, TABLES)):
        if table.kind is not Kind.TOKENS or table.dim != 0:
            typing.fault(Problem.DISPATCHES_WHOLE, node)
        elif table.split != split:
            typing.fault(Problem.PADDING_REACHES_EXPERT, node)
    return VARYING


def combine(node: Node, layer: Node, typing: Typing) -> Layout:
    if not _answers_its_dispatch(node, layer, typing.group):
        typing.fault(Problem.COMBINES_OTHERS, node)
    return Layout(Kind.TOKENS, 0, _split_by(node, typing))


def _split_by(node: Node, typing: Typing) -> TokenSplit:
    return TokenSplit.of(value_of(arguments_of(node)["count"]), typing.group.size)


def _answers_its_dispatch(node: Node, layer: Node, group: Group) -> bool:
    if layer.target is not ops.moe_experts:
        return False
    parts = [*operands_of(layer, TABLES), *operands_of(node, ("places", "sizes"))]
    if any(part.target is not operator.getitem for part in parts):
        return False
    sent = parts[0].args[0]
    return (
        sent.target is dispatch_tokens
        and [part.args for part in parts] == [(sent, index) for index in range(len(parts))]
        and all(arguments_of(sent)[n] == arguments_of(node)[n] for n in ("count", "fixed_up_to"))
        and arguments_of(sent)["num_experts"] == arguments_of(layer)["num_experts"]
        and holds_its_share(layer, group)
    )
