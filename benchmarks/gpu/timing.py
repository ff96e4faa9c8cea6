"""Time kernels on the device, apart from their launches and with nothing in its cache."""

from functools import cache
from statistics import median

import torch

CALLS = 24
COLD_BYTES = 400e6  # eight times an H100's L2


def copies_for(nbytes):
    return max(2, min(CALLS, int(COLD_BYTES // nbytes) + 1))


def microseconds(function, input_sets):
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
    return median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1000 / CALLS


@cache
def bytes_per_microsecond():
    """The roofline: the faster of a large copy, counting both directions, and a large sum."""
    x, y = torch.randn(2, 1 << 28, device="cuda")
    copying, summing = microseconds(torch.neg, [(x,), (y,)]), microseconds(torch.sum, [(x,), (y,)])
    return max(2 * x.nbytes / copying, x.nbytes / summing)
