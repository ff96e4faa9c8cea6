"""CUDA or NPU graphs of one function, each with its own copies of the inputs that move."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from specfx.errors import summarise
from specfx.ir.devices import graphs_on
from specfx.ir.report import Declined
from specfx.ir.shapes import span_of

MAX_RECORDINGS = 128
_MAX_SEEN = 1024


@dataclass(frozen=True)
class _Recording:
    graph: Any
    inputs: list[Tensor]
    result: Any


class Recordings:
    """Results are copied out at once, so the graphs of a stream can share their working memory."""

    def __init__(self, on_failure: Callable[[Declined], object]) -> None:
        self._on_failure, self.has_failed = on_failure, False
        self._lock = threading.Lock()
        self._recordings: dict[Hashable, _Recording] = {}
        self._pools: dict[Hashable, tuple[Any, Any]] = {}  # by stream: memory, and a side stream
        self._has_dead_pools = False
        self._seen = Counter[Hashable]()

    def count_sight(self, key: Hashable) -> int:
        """How often `key` has come lately, this time included. A rare one is not worth a graph."""
        if key not in self._seen and len(self._seen) >= _MAX_SEEN:
            self._seen.clear()
        self._seen[key] += 1
        return self._seen[key]

    def clear(self) -> None:
        self._has_dead_pools |= bool(self._pools)
        self._recordings, self._pools = {}, {}

    def stop(self, cause: Declined) -> None:
        """For good."""
        self.clear()
        if not self.has_failed:
            self.has_failed = True
            self._on_failure(cause)

    def has(self, key: Hashable, device: torch.device) -> bool:
        return (key, torch.get_device_module(device).current_stream(device)) in self._recordings

    def record(
        self,
        key: Hashable,
        call: Callable[..., Any],
        moving: Sequence[Tensor],
        device: torch.device,
    ) -> bool:
        """Capture `call(*moving)`, which must have run before. This runs none of its kernels."""
        if self.has_failed:
            return False
        runtime = torch.get_device_module(device)
        with self._lock, runtime.device(device):
            if len(self._recordings) >= MAX_RECORDINGS:
                self.clear()  # those in use are soon made again
            if self._has_dead_pools:  # nothing else frees them while a capture is under way
                runtime.empty_cache()
                self._has_dead_pools = False
            stream = runtime.current_stream()
            graph = getattr(runtime, f"{device.type.upper()}Graph")()
            if stream not in self._pools:
                self._pools[stream] = runtime.graph_pool_handle(), runtime.Stream()
            pool, side_stream = self._pools[stream]
            inputs = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
                for x in moving
            ]
            try:
                # `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
                with runtime.stream(side_stream):
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        result = call(*inputs)
                    finally:
                        graph.capture_end()
            except RuntimeError as error:
                self.stop(Declined(graphs_on(device), f"capturing failed ({summarise(error)})"))
                return False
            self._recordings[key, stream] = _Recording(graph, list(map(_span, inputs)), result)
            return True

    def replay(self, key: Hashable, moving: Sequence[Tensor], device: torch.device) -> Any:
        """The result, or None if there is no such recording."""
        stream = torch.get_device_module(device).current_stream(device)
        with self._lock:
            if not (recording := self._recordings.get((key, stream))):
                return None
            for own, given in zip(recording.inputs, moving, strict=True):
                own.copy_(_span(given), non_blocking=True)
            recording.graph.replay()
            return tree_map_only(Tensor, _copy, recording.result)


def _span(x: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last, whatever its strides."""
    if x.ndim == 1 and x.is_contiguous():
        return x
    return x.as_strided((span_of(x) if x.numel() else 0,), (1,))


def _copy(x: Tensor) -> Tensor:
    """With the same strides and offset, from which AOTAutograd may make further views."""
    size = x.untyped_storage().nbytes() // x.itemsize
    return (
        x.as_strided((size,), (1,), 0).clone().as_strided(x.shape, x.stride(), x.storage_offset())
    )
