"""Ranks that compile at different times, differently, or not at all."""

import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import specfx
from tests.support.blocks import (
    DECLARED,
    Stack,
    assert_close,
    sum_functionally,
    tokens,
    whole_and_sliced,
)
from tests.support.cluster import on_ranks
from tests.support.models import VOCAB, tiny

OPTIONS = {"sequence_parallel": True, "replicated": DECLARED}


@on_ranks(2)
def test_one_rank_may_recompile_alone():
    whole, sliced = whole_and_sliced(Stack(2))
    compiled, before = specfx.compile(sliced, **OPTIONS), len(specfx.reports())
    for call, count in enumerate((5, 7, 3)):
        x = tokens(count)
        if dist.get_rank() == 1 and call == 1:
            x = x.T.contiguous().T
        assert_close(compiled(x), whole(x))
    reports = specfx.reports()[before:]
    assert len(reports) == [1, 2][dist.get_rank()]
    assert sum(report.calls["sequence_parallel"] for report in reports) == 3


@pytest.mark.slow
@on_ranks(2)
def test_one_rank_may_have_a_static_graph_and_another_a_dynamic_one():
    whole, sharded = (
        tiny(num_hidden_layers=1),
        specfx.shard(tiny(num_hidden_layers=1), dist.group.WORLD),
    )
    compiled = specfx.compile(sharded, sequence_parallel=True)
    for count in (5, 7):
        ids = torch.randint(VOCAB, (2, count))
        assert_close(compiled(ids, use_cache=False).logits, whole(ids).logits)
        if dist.get_rank() == 1:
            compiled = torch.compile(sharded, backend="specfx", options={"sequence_parallel": True})
    assert specfx.reports()[-1].calls["sequence_parallel"] == [2, 1][dist.get_rank()]


@pytest.mark.parametrize("in_a_loop", [False, True])
@on_ranks(3)
def test_a_graph_break_on_one_rank_turns_sequence_parallel_off_on_all(in_a_loop):
    """A break in a loop makes Dynamo give up on that function, and compile its callees."""
    whole, sliced = whole_and_sliced(Stack(1))
    logs = dist.get_rank() == 1

    def straight(x):
        x = sliced(x)
        if logs:
            torch._dynamo.graph_break()
        return sliced(x)

    def looped(x):
        for _ in range(2):
            x = sliced(x)
            if logs:
                torch._dynamo.graph_break()
        return x

    options = OPTIONS | {"replicated": [*DECLARED, "*.x"]}
    compiled, x = specfx.compile(looped if in_a_loop else straight, **options), tokens(5)
    with pytest.warns(specfx.SpecfxWarning, match="graphs break at different places"):
        assert_close(compiled(x), whole(whole(x)))
    assert_close(compiled(x), whole(whole(x)))


@pytest.mark.parametrize("peer", ["eager", "late"])
@on_ranks(2)
def test_a_plain_call_does_not_insist_on_meeting(peer):
    whole, sliced = whole_and_sliced(Stack(6))
    compiled = specfx.compile(sliced, replicated=DECLARED, sp_min_tokens=[9, 10][peer == "late"])
    short, long = tokens(5), tokens(11)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", specfx.SpecfxWarning)
        patch.setattr("specfx.parallel.ledger._PATIENCE", 0.1)
        if dist.get_rank() == 1 and peer == "late":
            time.sleep(3)
        for x in (short, long):
            model = sliced if dist.get_rank() == 1 and peer == "eager" else compiled
            assert_close(model(x), whole(x))
    if peer == "late":
        assert specfx.reports()[-1].calls == {"plain": 1, "sequence_parallel": 1}
    elif dist.get_rank() == 0:
        assert "rank 1 runs this code without specfx" in str(caught[-1].message)


@on_ranks(2)
def test_ranks_with_different_thresholds_run_plain():
    whole, sliced = whole_and_sliced(Stack(1))
    threshold, x = [1, 100][dist.get_rank()], tokens(5)
    with pytest.warns(specfx.SpecfxWarning, match="give them the same options"):
        result = specfx.compile(sliced, replicated=DECLARED, sp_min_tokens=threshold)(x)
    assert_close(result, whole(x))


@on_ranks(2)
def test_ranks_that_each_return_to_options_that_all_once_had_run_plain():
    whole, sliced = whole_and_sliced(Stack(1))
    thresholds, x = (2, 101), tokens(5)
    for threshold in thresholds:
        specfx.compile(sliced, replicated=DECLARED, sp_min_tokens=threshold)(x)
    compiled = specfx.compile(
        sliced, replicated=DECLARED, sp_min_tokens=thresholds[dist.get_rank()]
    )
    with pytest.warns(specfx.SpecfxWarning, match="give them the same options"):
        assert_close(compiled(x), whole(x))


@pytest.mark.parametrize("failing", [(1,), (0, 1, 2)])
@on_ranks(3)
def test_a_failure_to_compile_is_shared(failing):
    whole, sliced = whole_and_sliced(Stack(len(failing) + 3))
    x = tokens(5)

    def broken(*_):
        raise RuntimeError("planted fault")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() in failing:
            patch.setattr("specfx.backend.pipeline.recognise", broken)
        with pytest.raises(specfx.CompileError, match="planted fault"):
            specfx.compile(sliced, **OPTIONS)(x)
        compiled = torch.compile(sliced, backend="specfx", options={**OPTIONS, "role": "draft"})
        with pytest.warns(specfx.SpecfxWarning, match="runs eagerly.*planted fault"):
            assert_close(compiled(x), whole(x))
        assert_close(compiled(x), whole(x))
    assert_close(specfx.compile(sliced, **OPTIONS)(x), whole(x))
    assert specfx.reports()[-1].calls["sequence_parallel"] == 1


@on_ranks(2)
def test_a_rank_that_never_comes_is_named_within_the_groups_timeout():
    group = dist.new_group(timeout=timedelta(seconds=1))
    dist.barrier()
    if dist.get_rank() == 0:

        def function(x):
            return specfx.gather_tokens(x, 6, group)

        def summed(x):
            return sum_functionally(x, group).tanh()

        with pytest.raises(specfx.RankError, match="waited 1 s for rank 1 during the check"):
            specfx.compile(summed, sequence_parallel=True)(tokens(3))
        with pytest.raises(specfx.RankError, match="waited 1 s for rank 1 during an all-gather"):
            function(tokens(3))
    dist.barrier()
