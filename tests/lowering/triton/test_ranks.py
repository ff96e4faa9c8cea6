"""Sharded graphs with `lowering="triton"`, and their matmuls that overlap a collective."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed import _symmetric_memory as torchs

import specfx
from specfx.ir.comm import collectives
from specfx.ir.comm.groups import Group
from specfx.lowering.triton import kernels, overlap, symmetric_memory
from tests.support.cluster import on_ranks
from tests.support.devices import TRITON_DEVICE, needs_gpu, ops_run_by, triton_group
from tests.support.models import VOCAB, noisy_copy, plain_decoding, random_prompt, tiny

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@contextmanager
def symmetric_kernels():
    """A CPU has none, so there PyTorch's own definitions of them run."""
    if TRITON_DEVICE != "cpu":
        yield
        return
    with (
        torch.library._scoped_library("symm_mem", "IMPL") as library,
        mock.patch.object(symmetric_memory, "obstacle", return_value=None),
    ):
        for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
            library.impl(name, getattr(torchs, f"_{name}_fallback"), "CPU")
        yield


@pytest.mark.slow
@on_ranks(2)
def test_a_sequence_parallel_graph_runs_on_the_kernels():
    group = triton_group()
    whole = tiny(num_hidden_layers=1).to(TRITON_DEVICE)
    sharded = specfx.shard(copy.deepcopy(whole), group)
    compiled = specfx.compile(
        sharded, lowering="triton", sequence_parallel=True, replicated=["inputs_embeds"]
    )
    earlier = len(specfx.reports())
    for count in (5, 4):
        embedded = torch.randn(1, count, 48).to(TRITON_DEVICE)
        result = compiled(inputs_embeds=embedded, use_cache=False).logits
        assert_close(result, whole(inputs_embeds=embedded).logits)
    report, *later = specfx.reports()[earlier:]
    fused = {"split_tokens": 1, "linear_reduce_scatter": 2, "gather_gated_mlp": 1}
    assert fused.items() <= report.kernels.items()
    assert report.calls["sequence_parallel"] == 2
    if TRITON_DEVICE == "cpu":
        (declined,) = (each for report in later for each in report.declined)
        assert str(declined).startswith("symmetric memory: the ranks are not on NVIDIA GPUs")


@pytest.mark.parametrize("has_bias", [False, True])
@on_ranks(2)
def test_many_rows_overlap_their_collective_and_few_do_not(has_bias):
    group = triton_group()
    name, first = group.group_name, 2 * overlap.MIN_ROWS - 1
    torch.manual_seed(group.rank())
    with torch.device(TRITON_DEVICE):
        weights = list(torch.randn(2, 24, 16))
        biases = list(torch.randn(2, 24)) if has_bias else [None, None]
        inputs = [torch.randn(*tokens, 16) for tokens in ([1, 3], [7, first // 7], [2, first])]
    for x in inputs:
        shard, tokens = collectives.split_tokens(x, 2, name), x.shape[:2]
        gate, up = zip(weights, biases, strict=True)
        for op, arguments in {
            collectives.linear_reduce_scatter: (x, *gate, name),
            collectives.gather_linear: (shard, tokens, weights, biases, name),
            collectives.gather_gated_mlp: (shard, tokens, *gate, *up, "silu", name),
        }.items():
            with symmetric_kernels():
                result, calls = ops_run_by(
                    partial(kernels.KERNELS[op].emit, *arguments), "symm_mem"
                )
                obstacle = symmetric_memory.obstacle(Group(name), x.device)
            assert_close(result, op(*arguments))
            overlapped = any(each.startswith("fused_") for each in calls)
            assert overlapped == (tokens.numel() >= first and obstacle is None)


@needs_gpu
@pytest.mark.parametrize("moe_comm", ["all_gather", "all_to_all"])
@on_ranks(2)
def test_a_sharded_mixture_decodes_over_nccl(moe_comm):
    group, target, prompt = triton_group(), tiny("qwen3_moe", num_hidden_layers=1), random_prompt(7)
    expected = plain_decoding(target, prompt, 8)
    models = [model.cuda() for model in (target, noisy_copy(target))]
    speculator = specfx.Speculator(*models, 2, mesh=group, moe_comm=moe_comm)
    assert speculator.generate([prompt], 8).tokens == [expected]
    assert any(moe_comm in report.moe_comm for report in specfx.reports()[-4:])


@on_ranks(2)
def test_an_id_beyond_a_sharded_vocabulary_is_nan_and_not_zeros():
    group = triton_group()
    table = specfx.shard(tiny(num_hidden_layers=1).to(TRITON_DEVICE), group).get_input_embeddings()
    ids = torch.tensor([[0, VOCAB - 1, VOCAB, -1]], device=TRITON_DEVICE)
    rows = specfx.compile(table, lowering="triton")(ids)
    assert specfx.reports()[-1].kernels == {"embedding": 1}
    assert rows[0].isnan().all(-1).tolist() == [False, False, True, True]
