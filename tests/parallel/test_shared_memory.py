"""Ranks on one host: their segment, its rounds, and collectives as kernels of a plan."""

import os
import signal
import stat
import subprocess
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import specfx
from specfx.decode.steps.runner import ModelRunner
from specfx.ir import ops
from specfx.ir.comm import collectives, segment
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.expert_exchange import gather_together
from specfx.lowering.cpu import CpuLowering
from specfx.options import parse_options
from specfx.parallel import cores
from specfx.parallel.launch import launch
from tests.support.blocks import assert_close
from tests.support.cluster import Cluster, on_ranks, run_on
from tests.support.models import random_prompt
from tests.support.ranks import (
    as_if_on_several_hosts,
    fails_with,
    group_of_its_own,
    sharded,
    small,
    world,
)


def shared(group=None):
    channel_of(group := group or world()).barrier("a test")
    assert channel_of(group).shares_memory
    return group


def as_kernels(group, function, *inputs):
    """The function, as one native call that serves any sizes."""
    module = make_fx(function, tracing_mode="symbolic")(*inputs)
    record = CpuLowering(group=group).lower(module.graph)
    module.recompile()
    assert not record.declined
    assert module.code.count("cpu_program(") == 1
    assert "torch.ops.specfx" not in module.code
    return module


def every_collective(name, x, residual, weight, ids):
    count, size = x.shape[0], dist.get_world_size()
    shard = collectives.reduce_scatter(x, 1, name)
    own = [collectives.split_tokens(each, 1, name) for each in (residual, ids)]
    return (
        collectives.all_reduce(x, name),
        collectives.all_reduce(x.t(), name),
        shard,
        collectives.gather_tokens(shard, [count], name),
        collectives.gather_features(x, size * x.shape[1], name),
        *gather_together([shard, own[1]], count, name),
        *ops.add_rms_norm(residual, collectives.all_reduce(x, name), weight, 1e-5, 0.0, True),
        *ops.add_layer_norm(collectives.reduce_scatter(x, 1, name), own[0], weight, None, 1e-5),
    )


def operands(count, dtype):
    residual, weight, ids = torch.randn(count, 40), torch.randn(40), torch.randint(9, (count, 3))
    x = torch.randn(dist.get_world_size(), count, 40)[dist.get_rank()]
    return x.to(dtype).clone(), residual.to(dtype), weight.to(dtype), ids


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@on_ranks(2, 3, 4)
def test_kernels_give_the_bits_of_gloo_and_can_meet_an_eager_rank(dtype):
    """The longest inputs take several pieces, and an all-reduce of them two rounds."""
    name, over_gloo = shared().name, as_if_on_several_hosts().name
    eager = partial(every_collective, name)
    kernels = as_kernels(world(), lambda *inputs: eager(*inputs), *operands(7, dtype))
    (program,) = (node.target for node in kernels.graph.nodes if hasattr(node.target, "graph"))
    assert sum("sum_add" in str(node.target) for node in program.graph.nodes) == 2
    for count, threads in ((1, 1), (2, 3), (7, 2), (2001, 1), (30011, 2)):
        inputs = operands(count, dtype)
        torch.set_num_threads(threads)
        ours, mixed = kernels(*inputs), [kernels, eager][dist.get_rank() == 1](*inputs)
        torch.set_num_threads(1)
        results = zip(ours, mixed, every_collective(over_gloo, *inputs), strict=True)
        for place, (own, met, expected) in enumerate(results):
            if place in (7, 9):  # a norm's kernel sums its squares in another order
                torch.testing.assert_close(own, expected)
            else:
                assert torch.equal(own, expected), (count, place)
                assert torch.equal(met, expected), (count, place)


def two_sums(group):
    def function(x):
        return collectives.all_reduce(collectives.all_reduce(x, group.name), group.name)

    return as_kernels(group, function, torch.ones(3, 4))


@on_ranks(2, 3)
def test_kernels_stop_for_whatever_another_rank_does_instead():
    channel, rank = channel_of(group := shared()), dist.get_rank()
    kernels, x = two_sums(group), torch.ones(3, 4)
    right = x * group.size**2
    with pytest.raises(specfx.RankError, match=r"of 3 x 4 float32, and rank 1 to .* 5 x 4"):
        kernels(torch.ones(5 if rank == 1 else 3, 4))
    assert torch.equal(kernels(x), right)

    with fails_with(MemoryError, on=1), channel.call():
        if rank == 1:
            collectives.all_reduce(x, group.name)
            raise MemoryError
        kernels(x)
    assert torch.equal(kernels(x), right)

    # An offer that nobody takes up is void, and the kernels go on where they were.
    if rank == 1:
        total = collectives.all_reduce(x, group.name)
        assert not channel.offer("a test")
    assert torch.equal(
        collectives.all_reduce(total, group.name) if rank == 1 else kernels(x), right
    )

    with channel.call():
        channel.note({f"what only rank {rank} knows": "x"})
        assert torch.equal(kernels(x), right)
    with pytest.raises(specfx.RankError, match="the same input"), channel.call():  # noqa: PT012
        channel.note({"input": str(rank)})
        kernels(x)


@on_ranks(2)
def test_a_sharded_step_is_one_native_call():
    whole, ids = small("qwen2_moe"), torch.tensor(random_prompt(5))
    runner = ModelRunner(sharded("qwen2_moe"), parse_options({"sp_min_tokens": 5}))
    runner.warm_up()
    report = specfx.reports()[-1]
    assert [code.count("cpu_program(") for code in report.code.values()] == [1, 1]
    assert not any("torch.ops.specfx" in code for code in report.code.values())
    # The embedding, attention, and both kinds of experts together. Then their gathers and the head.
    assert report.collectives == {"reduce_scatter": 3, "all_gather": 4}
    plain, parallel = (
        runner.run(runner.new_cache([n]), [0], [n], ids[:n], [0, 3]).logits for n in (4, 5)
    )
    assert torch.equal(plain, parallel)
    assert_close(plain, whole(ids[None]).logits[0, [0, 3]])


@on_ranks(2, 3)
def test_a_stalled_rank_ends_the_wait_and_then_learns_of_it():
    kernels, rank = two_sums(group := shared(group_of_its_own(seconds=3))), dist.get_rank()
    channel_of(group)._wire.link.timeout = 0.3 if rank == 0 else 60  # the others see it give up
    if rank == 1:
        dist.barrier()
    said = (
        "given up waiting for rank 1" if rank == 1 else "for rank 1 during an all-reduce of 3 x 4"
    )
    with pytest.raises(specfx.RankError, match=said):
        kernels(torch.ones(3, 4))
    if rank != 1:
        dist.barrier()
    with pytest.raises(specfx.RankError, match="cannot be used any more"):
        channel_of(group).barrier("a test")


def outlive_a_killed_rank():
    before = set(os.listdir(segment.FOLDER))
    kernels, wire = two_sums(group := shared()), channel_of(group)._wire
    status = os.fstat(wire.link.descriptor)
    assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)
    assert not {name for name in os.listdir(segment.FOLDER) if "sem." not in name} - before
    pids = channel_of(group).all_gather_object(os.getpid(), "a test")
    if dist.get_rank() == 0:
        return pids[0]
    time.sleep(0.3)
    os.kill(pids[0], signal.SIGKILL)  # the rank that made the segment
    with pytest.raises(specfx.RankError, match="lost its connection to rank 0 during an all-red"):
        kernels(torch.ones(3, 4))
    return None


@pytest.mark.slow
def test_the_segment_has_no_name_and_a_killed_rank_is_noticed_before_the_timeout():
    cluster = Cluster(2)
    try:
        cluster.run(outlive_a_killed_rank, (), {})
    finally:
        cluster.close()


def fall_back(folder):
    with mock.patch.object(segment, "FOLDER", folder):
        model = specfx.shard(small(), (group := group_of_its_own()).handle)
    ids = torch.tensor([random_prompt(4)])
    assert_close(specfx.compile(model)(ids, use_cache=False).logits, small()(ids).logits)
    assert not channel_of(group).shares_memory
    return str(specfx.reports()[-1])


@pytest.mark.slow
def test_a_small_folder_falls_back_to_gloo_and_the_report_says_so(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("mounting needs root")
    try:
        reports = run_on(2, fall_back, str(tmp_path))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
    said = f"collectives in the plan: on rank 0, {tmp_path} cannot hold 4 MiB (No space left"
    assert all(said in report for report in reports)


@on_ranks(2)
def test_an_interrupt_in_the_search_for_shared_memory_leaves_the_ranks_together():
    channel = channel_of(group_of_its_own())
    fault = mock.patch.object(segment.Segment, "join", side_effect=KeyboardInterrupt)
    with fault if dist.get_rank() else nullcontext(), fails_with(KeyboardInterrupt, on=1):  # noqa: SIM117
        with channel.call():
            channel.barrier("a test")
    assert channel.all_gather_object(dist.get_rank(), "a test") == [0, 1]
    assert channel.shares_memory


def topology(folder, nodes, cores_in_each):
    """As Linux numbers them: every core's first thread, and then every core's second."""
    count = nodes * cores_in_each
    for cpu in range(2 * count):
        (folder / f"cpu{cpu}/node{cpu % count // cores_in_each}").mkdir(parents=True)
        (folder / f"cpu{cpu}/topology").mkdir()
        siblings = f"{cpu % count},{cpu % count + count}"
        (folder / f"cpu{cpu}/topology/thread_siblings_list").write_text(siblings)


def test_ranks_get_whole_cores_of_one_memory_node(tmp_path):
    topology(tmp_path, nodes=2, cores_in_each=3)
    with mock.patch.object(cores, "CPUS", tmp_path):
        assert cores.shares_of(range(12), 2) == [[0, 6, 1, 7, 2, 8], [3, 9, 4, 10, 5, 11]]
        assert cores.shares_of(range(12), 4) == [[0, 6], [1, 7, 2, 8], [3, 9], [4, 10, 5, 11]]
        assert cores.shares_of(range(12), 3) == [[0, 6, 1, 7], [2, 8, 3, 9], [4, 10, 5, 11]]
        assert cores.shares_of([0, 3, 4, 5], 2) == [[0], [3, 4, 5]]
        assert cores.shares_of(range(12), 7) is None
    with mock.patch.object(cores, "CPUS", Path("/nowhere")):
        assert cores.shares_of([2, 5], 2) == [[2], [5]]


@pytest.mark.slow
def test_launched_ranks_are_pinned(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    found = launch(partial(os.sched_getaffinity, 0), 2, timeout=60)
    assert found == [set(cpus) for cpus in cores.shares_of(allowed, 2) or [allowed] * 2]
