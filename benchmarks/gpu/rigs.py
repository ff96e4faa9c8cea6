"""Where the report runs: on a GPU, or as a rehearsal that shows slips and measures nothing."""

from functools import cached_property
from time import perf_counter

import torch

from specfx.cli.estimates import Estimate

CALLS = 24
COLD_BYTES = 400e6  # eight times an H100's L2


class Gpu:
    """Times kernels apart from their launches, and with nothing in the device's cache."""

    device, is_rehearsal, repeats = "cuda", False, 15

    def __str__(self):
        return torch.cuda.get_device_name()

    def size(self, real, tiny):
        return real

    def normal(self, *shape, scale=1.0):
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device).normal_(0, scale)

    def inductor(self, function, **settings):
        return torch.compile(function, dynamic=False, **settings)

    def input_sets(self, make, nbytes):
        return [make() for _ in range(max(2, min(CALLS, int(COLD_BYTES // nbytes) + 1)))]

    def microseconds(self, function, input_sets):
        """The median for one call, in a CUDA graph of many that take the sets in turn."""
        function(*input_sets[0])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in range(CALLS):
                function(*input_sets[call % len(input_sets)])
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        replays = map(torch.cuda.Event.elapsed_time, marks, marks[1:])
        return Estimate.median_of([1000 * each / CALLS for each in replays])

    @cached_property
    def bytes_per_microsecond(self):
        """The roofline: the faster of a large copy, counting both directions, and a large sum."""
        x, y = torch.randn(2, self.size(1 << 28, 1 << 10), device=self.device)
        copying, summing = (self.microseconds(f, [(x,), (y,)]) for f in (torch.neg, torch.sum))
        return max(2 * x.nbytes / copying.value, x.nbytes / summing.value)

    def of_roofline(self, nbytes, microseconds):
        return f"{nbytes / microseconds / self.bytes_per_microsecond:.0%}"


class Rehearsal(Gpu):
    """Kernels run once, in the interpreter. Peers are traced by Dynamo, and not compiled."""

    device, is_rehearsal, repeats = "cpu", True, 1

    def __str__(self):
        return "A rehearsal, whose figures mean nothing"

    def size(self, real, tiny):
        return tiny

    def inductor(self, function, mode=None, **settings):
        return super().inductor(function, backend="eager", **settings)

    def input_sets(self, make, nbytes):
        return [make()]

    def microseconds(self, function, input_sets):
        started = perf_counter()
        function(*input_sets[0])
        return Estimate.median_of([1e6 * (perf_counter() - started)])
