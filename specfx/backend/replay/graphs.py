"""One lowered graph, replayed for the sizes and addresses that recur."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.backend.replay.recordings import Recordings
from specfx.ir.graph import (
    base_of,
    main_device,
    tensors_among,
    written_by,
)

_MAX_SEEN = 1024


def _written(graph: Graph) -> set[Node]:
    return {base_of(target) for node in graph.nodes for target in written_by(node)}


def replayed(
    function: Callable[..., Any],
    graph: Graph,
    static: Collection[int],
    recordings: Recordings,
    counts: dict[str, int],
) -> Callable[..., Any]:
    """`static` inputs and those that are written to are used where they lie; others are copied.

    `graph` is the function's from before lowering, when every write had a schema that shows it.
    """
    inputs, written = list(graph.find_nodes(op="placeholder")), _written(graph)
    tensors = set(tensors_among(inputs))
    stays = [place in static or node in written for place, node in enumerate(inputs)]
    places = [place for place, node in enumerate(inputs) if node in tensors and not stays[place]]
    device = main_device(graph)
    is_capturing = torch.get_device_module(device).is_current_stream_capturing
    seen: set[Hashable] = set()

    def describe(given: Any, is_in_place: bool) -> Hashable:
        if not isinstance(given, Tensor):
            return given  # type: ignore[no-any-return]
        return given.shape, given.stride(), given.dtype, is_in_place and given.data_ptr()

    def run(*arguments: Any) -> Any:
        if is_capturing():  # the caller's own graph takes the kernels
            return function(*arguments)
        key = torch.is_inference_mode_enabled(), *map(describe, arguments, stays)
        moving = [arguments[place] for place in places]
        if (result := recordings.replay(key, moving, device)) is not None:
            counts["replayed"] += 1
            return result

        def call(*copies: Tensor) -> Any:
            own = dict(zip(places, copies, strict=True))
            return function(*(own.get(place, given) for place, given in enumerate(arguments)))

        result = function(*arguments)
        if key in seen:
            counts["captured"] += recordings.record(key, call, moving, device)
        elif len(seen) >= _MAX_SEEN:
            seen.clear()
        seen.add(key)
        return result

    return run
