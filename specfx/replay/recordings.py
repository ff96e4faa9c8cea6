"""CUDA graphs of one function, each with its own copies of the inputs that move."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from specfx.ir.errors import summarise

MAX_RECORDINGS = 128


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any


class Recordings:
    """Results are copied out at once, so the graphs of a stream can share their working memory."""

    def __init__(self, on_failure: Callable[[str], object]) -> None:
        self._on_failure, self._has_failed = on_failure, False
        self._lock = threading.Lock()
        self._recordings: dict[Hashable, _Recording] = {}
        self._pools: dict[torch.cuda.Stream, tuple[Any, torch.cuda.Stream]] = {}

    def clear(self) -> None:
        self._recordings, self._pools = {}, {}

    def record(
        self,
        key: Hashable,
        call: Callable[..., Any],
        moving: Sequence[Tensor],
        device: torch.device,
    ) -> bool:
        """Capture `call(*moving)`, which must have run before. This runs none of its kernels."""
        if self._has_failed:
            return False
        with self._lock, torch.cuda.device(device):
            if len(self._recordings) >= MAX_RECORDINGS:
                self.clear()  # those in use are soon made again
            stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
            if stream not in self._pools:
                self._pools[stream] = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            pool, side_stream = self._pools[stream]
            inputs = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
                for x in moving
            ]
            try:
                # `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
                with torch.cuda.stream(side_stream):
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        result = call(*inputs)
                    finally:
                        graph.capture_end()
            except RuntimeError as error:
                self._has_failed = True
                self._on_failure(f"capturing failed ({summarise(error)})")
                return False
            self._recordings[key, stream] = _Recording(graph, list(map(_span, inputs)), result)
            return True

    def replay(self, key: Hashable, moving: Sequence[Tensor], device: torch.device) -> Any:
        """The result, or None if there is no such recording."""
        with self._lock:
            if not (recording := self._recordings.get((key, torch.cuda.current_stream(device)))):
                return None
            for own, given in zip(recording.inputs, moving, strict=True):
                own.copy_(_span(given))
            recording.graph.replay()
            return tree_map_only(Tensor, _copy, recording.result)


def _span(x: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last, whatever its strides."""
    if x.ndim == 1 and x.is_contiguous():
        return x
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((last + 1 if x.numel() else 0,), (1,))


def _copy(x: Tensor) -> Tensor:
    """With the same strides and offset, from which AOTAutograd may make further views."""
    size = x.untyped_storage().nbytes() // x.itemsize
    return (
        x.as_strided((size,), (1,), 0).clone().as_strided(x.shape, x.stride(), x.storage_offset())
    )
