"""One lowered graph, replayed for the sizes and addresses that recur."""

from collections.abc import Callable, Hashable, Set
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from specfx.backend.replay.recordings import Recordings
from specfx.ir.graph import base_of, inputs_of, written_by


def inputs_in_place(graph: Graph, weights: Set[int]) -> set[int]:
    """Weights, and inputs that are written to. Only before lowering does every write show."""
    written = {base_of(target) for node in graph.nodes for target in written_by(node)}
    inputs = enumerate(inputs_of(graph))
    return {*weights, *(place for place, node in inputs if node in written)}


def replayed(
    function: Callable[..., Any],
    device: torch.device,
    in_place: Set[int],
    recordings: Recordings,
    counts: dict[str, int],
) -> Callable[..., Any]:
    """The inputs `in_place` are used where they lie, and the other tensors are copied."""
    is_capturing = torch.get_device_module(device).is_current_stream_capturing

    def describe(place: int, given: Any) -> Hashable:
        if not isinstance(given, Tensor):
            return given  # type: ignore[no-any-return]
        return given.shape, given.stride(), given.dtype, place in in_place and given.data_ptr()

    def run(*arguments: Any) -> Any:
        if is_capturing():  # the caller's own graph takes the kernels
            return function(*arguments)
        key = torch.is_inference_mode_enabled(), *starmap(describe, enumerate(arguments))
        places = [
            at for at, x in enumerate(arguments) if at not in in_place and isinstance(x, Tensor)
        ]
        moving = [arguments[place] for place in places]
        if (result := recordings.replay(key, moving, device)) is not None:
            counts["replayed"] += 1
            return result

        def call(*copies: Tensor) -> Any:
            own = dict(zip(places, copies, strict=True))
            return function(*(own.get(place, given) for place, given in enumerate(arguments)))

        result = function(*arguments)
        if recordings.count_sight(key) > 1:
            counts["captured"] += recordings.record(key, call, moving, device)
        return result

    return run
