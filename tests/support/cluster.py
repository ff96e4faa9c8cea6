"""Run test code on real gloo ranks. The processes are kept from test to test."""

import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import specfx
from specfx.ir.comm.groups import Group
from specfx.parallel.ledger import next_epoch

GROUP_TIMEOUT = 60
TEST_TIMEOUT = 240

_clusters = {}

# Tracing makes many objects that live long. Pytest and every rank import this.
gc.set_threshold(100_000)


def _serve(rank, size, store, pipe):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size)
    )
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=GROUP_TIMEOUT), size, rank)
    while True:
        module, name, args, kwargs = pipe.recv()
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            torch.manual_seed(0)
            next_epoch(Group(dist.group.WORLD.group_name))  # past what earlier tests compiled
            with warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("error", specfx.SpecfxWarning)
                pipe.send((True, function(*args, **kwargs)))
        except BaseException:
            pipe.send((False, "".join([traceback.format_exc(), *map(str, specfx.reports()[-1:])])))


class Cluster:
    def __init__(self, size):
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, f"{self._folder.name}/store", theirs
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, function, args, kwargs):
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, args, kwargs))
        results = {}
        while pending := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(pending, TEST_TIMEOUT)
            assert ready, f"the ranks hung for {TEST_TIMEOUT} s"
            for pipe in ready:
                passed, results[pipe] = pipe.recv()
                if not passed:
                    pytest.fail(f"on rank {self._pipes.index(pipe)}:\n{results[pipe]}", False)
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def run_on(size, function, /, *args, **kwargs):
    """Each rank's result. After a failure the group may be out of step, so it is replaced."""
    if size not in _clusters:
        _clusters[size] = Cluster(size)
    try:
        return _clusters[size].run(function, args, kwargs)
    except BaseException:
        _clusters.pop(size).close()
        raise


def close_all():
    while _clusters:
        _clusters.popitem()[1].close()


def on_ranks(*sizes):
    """Make a test's body run on every rank, once for each group size."""

    def decorate(body):
        @functools.wraps(body)
        def test(size, **arguments):
            run_on(size, body, **arguments)

        formals = inspect.signature(body).parameters.values()
        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([size, *formals])
        return each_size(*sizes)(test)

    return decorate


def each_size(*sizes):
    """More than two ranks take long on few cores, so they run with the sweeps."""
    cases = [pytest.param(size, marks=[pytest.mark.sweep] * (size > 2)) for size in sizes]
    return pytest.mark.parametrize("size", cases)


def shared_folder(folder):
    """The first rank's, since transformers saves only there."""
    folders = [folder]
    dist.broadcast_object_list(folders)
    return folders[0]


def same_everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return all(each == value for each in values)
