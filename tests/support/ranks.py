"""What tests do on each rank: shard a small model, share a folder, and fail on one rank."""

import tempfile
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import specfx
from specfx.ir.comm import segment
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from tests.support.cluster import shared_folder
from tests.support.models import tiny


def small(family="llama"):
    return tiny(family, num_hidden_layers=1)


def sharded(family="llama"):
    return specfx.shard(small(family), dist.group.WORLD)


def world():
    return Group(dist.group.WORLD.group_name)


def fails_with(error, on, match=""):
    """Where it was raised. The others hear of it."""
    if dist.get_rank() == on:
        return pytest.raises(error)
    return pytest.raises(specfx.RankError, match=f"on rank {on}: {error.__name__}{match}")


@contextmanager
def raising(error, module, on, after=0):
    calls = iter(range(after))

    def hook(*_):
        if next(calls, None) is None and dist.get_rank() == on:
            raise error

    with module.register_forward_hook(hook):
        yield


@contextmanager
def one_folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(shared_folder(name))
        dist.barrier()


def group_of_its_own(seconds=60):
    """Of all ranks, for a test that breaks it or that chooses its wire."""
    return Group(dist.new_group(timeout=timedelta(seconds=seconds)).group_name)


def as_if_on_several_hosts():
    with mock.patch.object(segment, "host_identity", return_value=(dist.get_rank(),)):
        channel_of(group := group_of_its_own()).barrier("a test")
    return group
