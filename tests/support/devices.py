"""Triton's kernels run on a GPU where there is one, and else in its interpreter."""

import functools
import os
from collections import Counter
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.cluster import GROUP_TIMEOUT

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LARGE_VOCABULARY = 2500 if TRITON_DEVICE == "cpu" else 151_936

needs_gpu = pytest.mark.skipif(TRITON_DEVICE == "cpu", reason="there is no GPU")
expects_a_reference = pytest.mark.filterwarnings("ignore:.*runs its reference")  # on a GPU
# The interpreter computes masked lanes too, with NumPy.
quiet_interpreter = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def ops_run_by(function, library="specfx"):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        result = function()
    names = (event.name.partition("::") for event in recording.events())
    return result, Counter(name for own, _, name in names if own == library)


@functools.cache
def triton_group():
    """The test's ranks, over NCCL if there is a GPU. Where there are too few, they share."""
    if TRITON_DEVICE == "cpu":
        return dist.group.WORLD
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if dist.get_world_size() > torch.cuda.device_count():
        os.environ.update(
            NCCL_HOSTID=f"rank {dist.get_rank()}",  # it takes one rank for a GPU from each host
            NCCL_IB_DISABLE="1",
            TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1",
            TORCH_SYMM_MEM_DISABLE_MULTICAST="1",
        )
    return dist.new_group(backend="nccl", timeout=timedelta(seconds=GROUP_TIMEOUT))
