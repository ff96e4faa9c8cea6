"""What no op covers goes to Inductor, which makes one kernel of several small ops."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import _config as shape_config
from torch.fx.node import map_arg

from specfx.errors import SpecfxWarning, summarise
from specfx.ir.graph import (
    aten,
    inputs_of,
    is_number,
    packet_of,
    static_int,
    tensors_among,
    value_of,
)
from specfx.lowering.segments import fuse_segments

_MOVES = {aten._to_copy, aten.cat, aten.stack, aten.index_select, aten.gather, aten.repeat}
_FILLS = {aten.full, aten.zeros, aten.ones, aten.zeros_like, aten.arange, aten.scalar_tensor}
_SUMS = {aten.sum, aten.mean, aten.amax, aten._softmax}
# It rounds where eager mode does, and times no choice that would give the ranks different bits.
_OPTIONS: dict[str, Any] = {"emulate_precision_casts": True, "deterministic": True}


def fusable(graph: Graph, device: torch.device) -> set[Node]:
    return {node for node in graph.nodes if _can_fuse(node, device)}


def _can_fuse(node: Node, device: torch.device) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not (is_pointwise or packet_of(node) in _MOVES | _FILLS | _SUMS) or node.is_impure():
        return False
    values = value_of([node, *(each for each in node.all_input_nodes if not is_number(each))])
    return all(
        isinstance(x, Tensor)
        and (x.device, x.layout, x.is_complex()) == (device, torch.strided, False)
        for x in values
    )


def fuse(graph: Graph, device: torch.device) -> None:
    known: dict[str, Fused] = {}

    def build(segment: Graph) -> Fused:
        shapes = (x.shape for x in value_of(tensors_among(inputs_of(segment))))
        dynamic = [[at for at, n in enumerate(own) if static_int(n) is None] for own in shapes]
        return known.setdefault(_spelling(segment), Fused(segment, dynamic, compiles_for(device)))

    fuse_segments(graph, fusable(graph, device), build, least=2)


def _spelling(segment: Graph) -> str:
    """The same for the layers that do the same, which so share their kernels."""
    places: Any = {node: f"%{at}" for at, node in enumerate(segment.nodes)}
    calls = (
        value_of(n)
        if n.op == "placeholder"
        else (n.target, map_arg((n.args, n.kwargs), places.get))
        for n in segment.nodes
    )
    return repr([*calls])


def compiles_for(device: torch.device) -> bool:
    """Under Triton's interpreter, Inductor would write C++."""
    return device.type == "cuda"


class Fused:
    """A segment that is compiled in its first call, and has guards of its own."""

    def __init__(self, segment: Graph, dynamic: Sequence[list[int]], compiles: bool) -> None:
        self.__name__ = "fused"  # how FX prints the call
        self.graph, self._dynamic, self._compiles = segment, dynamic, compiles
        self._compiled: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.graph, self._dynamic, self._compiles)

    @cached_property
    def op_by_op(self) -> Callable[..., Any]:
        return GraphModule({}, self.graph).forward

    def __call__(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Any:
        if self._compiles:
            given = [*map(Tensor.detach, tensors)]  # or Dynamo would tell weights and views apart
            try:
                return (
                    self._compiled(*given, *numbers)
                    if self._compiled
                    else self._first(given, numbers)
                )
            except torch._dynamo.exc.TorchDynamoException as error:
                self._compiles = False
                message = f"specfx: some ops are launched one by one: {summarise(error)}"
                warnings.warn(message, SpecfxWarning, stacklevel=1)
        return self.op_by_op(*tensors, *numbers)

    def _first(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Any:
        """For every token count at once, so that a token's bits do not depend on it."""
        for tensor, dims in zip(tensors, self._dynamic, strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, dims)
        self._compiled = torch.compile(self.op_by_op, options=_OPTIONS)
        names = [*inspect.signature(self.op_by_op).parameters][len(tensors) :]
        sizes = ",".join(f"L['{name}']" for name in names)
        with (
            shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            torch.compiler.config.patch(dynamic_sources=sizes),  # type: ignore[attr-defined]
        ):
            return self._compiled(*tensors, *numbers)
