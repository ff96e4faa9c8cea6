"""Ranks on several hosts, which hide their collectives behind matmuls."""

import copy
import subprocess
import time
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

import specfx
from benchmarks.two_hosts import group_across, two_hosts
from specfx.decode.loading.arguments import Loading
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.comm import collectives
from specfx.ir.comm.channel import channel_of
from specfx.options import parse_options
from specfx.parallel.meshes import Grid
from tests.support.blocks import assert_close
from tests.support.cluster import on_ranks, run_on
from tests.support.models import plain_decoding, random_prompt, tiny
from tests.support.ranks import as_if_on_several_hosts, fails_with, one_folder

SIZES = {"num_hidden_layers": 1, "max_position_embeddings": 1024}
SIZES |= {"num_attention_heads": 12, "num_key_value_heads": 12}


def logits(runner, count):
    ids = torch.tensor(random_prompt(count))
    return runner.run(runner.new_cache([count]), [0], [count], ids, [*range(count)]).logits


def assert_overlaps(model, whole=None):
    plain, parallel = (
        ModelRunner(model, parse_options({"sequence_parallel": on})) for on in (False, True)
    )
    for runner in (plain, parallel):
        runner.warm_up()
    report = specfx.reports()[-1]
    assert report.kernels["overlapped collectives"] == 4
    assert "the ranks are on several hosts, so Python runs them" in str(report)
    for count in (1, 5, 129, 1001):
        assert torch.equal(logits(parallel, count), logits(plain, count))
    if whole:
        assert_close(logits(parallel, 600), whole(torch.tensor([random_prompt(600)])).logits[0])


@pytest.mark.slow
@on_ranks(2, 3)
def test_pieces_give_the_bits_of_the_plain_graph():
    whole = tiny(**SIZES)
    assert_overlaps(specfx.shard(copy.deepcopy(whole), as_if_on_several_hosts().handle), whole)


@pytest.mark.sweep
@on_ranks(2)
def test_with_packed_weights_too():
    with one_folder() as folder:
        tiny(**SIZES, hidden_size=384, intermediate_size=128).save_pretrained(folder)
        dist.barrier()
        checkpoint = Checkpoint(folder, "target", Loading(weights="q4_0"))
        assert_overlaps(checkpoint.load(as_if_on_several_hosts()))


@on_ranks(2)
def test_data_moves_while_a_rank_computes_and_an_error_there_loses_none():
    channel, rank = channel_of(as_if_on_several_hosts()), dist.get_rank()
    own, theirs = torch.full((1 << 20,), rank + 1.0), torch.zeros(1 << 20)

    def until_it_has_come():
        deadline = time.monotonic() + 30
        while not theirs[-1] and time.monotonic() < deadline:
            time.sleep(0.01)
        assert theirs[-1] == 2 - rank

    channel.exchange("a test", [own] * 2, [theirs] * 2, until_it_has_come)
    with fails_with(ZeroDivisionError, on=0), channel.call():
        channel.exchange("a test", [own] * 2, [theirs] * 2, lambda: 1 / rank)
        channel.barrier("a test")
    assert channel.all_gather_object(rank, "a test") == [0, 1]


def decode_across(hosts):
    whole, prompt = tiny(**SIZES | {"num_hidden_layers": 2}), random_prompt(600)
    group = group_across(hosts)
    for grid in (Grid(pp=group), Grid(tp=group)):
        out = specfx.Speculator(copy.deepcopy(whole), "ngram", mesh=grid).generate([prompt], 8)
        assert out.tokens == [plain_decoding(whole, prompt, 8)]
    return channel_of(grid.tp).why_gloo


@pytest.mark.slow
def test_two_network_namespaces_are_two_hosts():
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts(500, delay=1e-3))
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"this needs root, iproute2 and /dev/net/tun ({error})")
        assert run_on(2, decode_across, hosts) == ["the ranks are on several hosts"] * 2


@on_ranks(2)
def test_a_gather_that_the_model_wrote_can_still_meet_an_eager_rank():
    group, weight = as_if_on_several_hosts(), torch.randn(8, 8)

    def block(x):
        shard = specfx.split_tokens(collectives.all_reduce(x, group.name), group.handle)
        return specfx.gather_tokens(shard, x.shape[0], group.handle) @ weight.T

    x = torch.randn(300, 8)
    options = {"sequence_parallel": False, "lowering": ["cpu", "reference"][dist.get_rank()]}
    assert_close(specfx.compile(block, **options)(x), 2 * x @ weight.T)
