"""Follow padding that was gathered along with the tokens, until it is cut off or does harm."""

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.graph import SPLITS, arguments_of, aten, size_as_traced, tensors_among, value_of
from specfx.ir.layouts import TokenSplit
from specfx.passes.layouts.axes import follow_tokens
from specfx.passes.layouts.faults import Problem
from specfx.passes.layouts.state import Typing
from specfx.passes.locality import is_uniform

_KEEP_ROWS = (aten.slice.Tensor, *SPLITS, aten.cat.default)


def split_of(whole: Node, dim: int, typing: Typing) -> TokenSplit:
    """The real tokens in a value that is about to be dealt out, and may have been padded for it."""
    while whole not in typing.padded and whole.target is aten.clone.default:
        whole = whole.all_input_nodes[0]
    if whole in typing.padded:
        return typing.padded[whole][1]
    parts = tensors_among(whole.args)
    is_padded = whole.target is aten.constant_pad_nd.default or (
        whole.target is aten.cat.default and all(map(is_uniform, parts[1:]))
    )
    return TokenSplit.of(value_of(parts[0] if is_padded else whole).shape[dim], typing.group.size)


def follow(node: Node, typing: Typing) -> None:
    sources = {n: typing.padded[n] for n in node.all_input_nodes if n in typing.padded}
    if not sources or is_uniform(node):
        return
    axis, split = next(iter(sources.values()))
    if node.op == "output":
        for source in sources:
            typing.fault(Problem.PADDING_ESCAPES, source)
    elif node.target is ops.moe_experts:
        typing.fault(Problem.PADDING_REACHES_EXPERT, node, certain=False)
    elif _cuts_off(node, axis, split):
        return
    elif collectives.kind_of(node) == "all_reduce" or node.target in _KEEP_ROWS:
        typing.padded[node] = axis, split
    elif not collectives.group_of(node):
        found = follow_tokens(node, {source: place for source, (place, _) in sources.items()})
        if isinstance(found, Problem):
            typing.fault(Problem.PADDING_ESCAPES, node, certain=found is not Problem.NO_RULE)
        else:
            typing.padded[node] = found, split


def _cuts_off(node: Node, axis: int, split: TokenSplit) -> bool:
    if node.target is aten.select.int:
        index = size_as_traced(value_of(arguments_of(node)["index"]))
        end = index + 1 if index is not None and index >= 0 else None
    elif node.target is aten.slice.Tensor:
        end = size_as_traced(value_of(arguments_of(node)["end"]))
    else:
        return False
    shape = value_of(node.args[0]).shape
    if end is None or arguments_of(node)["dim"] % len(shape) != axis:
        return False
    rows = size_as_traced(shape[axis])
    if rows is None or split.example is None:
        return True
    # With fewer rows than tokens it is one rank's part, whose padding starts sooner.
    return (end + rows if end < 0 else end) <= split.example <= rows
