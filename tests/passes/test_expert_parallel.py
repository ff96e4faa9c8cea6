"""Experts spread over real ranks give the whole model's result, by every method."""

import copy
import itertools
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import specfx
from specfx.backend import pipeline
from specfx.decode.steps.runner import ModelRunner
from specfx.ir import ops
from specfx.ir.comm import collectives, expert_exchange, transport
from specfx.ir.comm.expert_exchange import (
    combine_tokens,
    dispatch_tokens,
    experts_of,
    gather_together,
)
from specfx.ir.comm.fused import unfuse
from specfx.ir.graph import copy_of
from specfx.ir.machines import OVER_GLOO
from specfx.lowering.base import Lowering
from specfx.options import parse_options
from specfx.passes.expert_parallel import FEW_TOKENS
from tests.support.aten_work import declined_unexpectedly
from tests.support.blocks import assert_close
from tests.support.cluster import on_ranks, same_everywhere
from tests.support.models import MIXTURES, VOCAB, noisy_copy, plain_decoding, random_prompt, tiny

METHODS = ("all_gather", "all_to_all", "all_to_all_fixed")
COUNTS = (1, 2, 3, 4, 5, 7, 48, FEW_TOKENS, FEW_TOKENS + 1)


def one_layer(family="qwen3_moe", **settings):
    return tiny(family, **{"num_hidden_layers": 1, "max_position_embeddings": 1024, **settings})


def runner_of(whole, **options):
    """One graph, for every count."""
    sharded = specfx.shard(copy.deepcopy(whole), dist.group.WORLD)
    always = {} if "sequence_parallel" in options else {"sp_min_tokens": 1}
    runner = ModelRunner(sharded, parse_options(always | options))
    runner.warm_up()
    return runner


def thin_link():
    """One on which an all-to-all pays for a tiny model."""
    machine = replace(OVER_GLOO, link_bandwidth=1e7, latency=1e-3)
    return mock.patch.object(Lowering, "machine", machine)


def logits(runner, count):
    ids = torch.tensor(random_prompt(count))
    return runner.run(runner.new_cache([count]), [0], [count], ids, list(range(count))).logits


def assert_whole(runner, whole, counts=COUNTS):
    for count in counts:
        assert_close(logits(runner, count), whole(torch.tensor([random_prompt(count)])).logits[0])


def check_every_method(family):
    whole, size, results = one_layer(family), dist.get_world_size(), []
    for method in METHODS:
        earlier, runner = len(specfx.reports()), runner_of(whole, moe_comm=method)
        assert_whole(runner, whole)
        report, *others = specfx.reports()[earlier:]
        assert len(others) == (family == "deepseek_v3")  # whose attention guards on a single token
        assert all(other.forward_context.moe_comm == method for other in others)
        assert (report.sp_min_tokens, report.moe_comm) == (1, {method: 1})
        assert not declined_unexpectedly(report, family)
        assert report.calls["plain"] == 0
        assert report.collectives.get("all_to_all", 0) == (0 if method == "all_gather" else 2)
        assert "all_reduce" not in report.collectives
        padded = -(-COUNTS[-1] // size) * size
        assert report.forward_context == specfx.ForwardContext(
            "target", True, COUNTS[-1], padded, True, method, dist.group.WORLD.group_name
        )
        assert report.forward_context.group is dist.group.WORLD
        results.append(torch.cat([logits(runner, count) for count in (5, COUNTS[-1])]))
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.slow
@on_ranks(2, 4)
def test_every_method_equals_the_whole_model_and_all_give_the_same_bits():
    check_every_method("qwen3_moe")


@pytest.mark.sweep
@pytest.mark.parametrize("family", [family for family in MIXTURES if family != "qwen3_moe"])
@on_ranks(2)
def test_in_every_family(family):
    check_every_method(family)


@on_ranks(4)
def test_the_hardest_families_on_four_ranks_and_in_batches():
    for family, method in (("deepseek_v3", "all_to_all"), ("olmoe", "all_gather")):
        whole = one_layer(family)
        sharded = specfx.shard(copy.deepcopy(whole), dist.group.WORLD)
        compiled = specfx.compile(sharded, moe_comm=method)
        for shape in ((3, 5), (2, 3), (1, 1)):
            ids = torch.randint(VOCAB, shape)
            assert_close(compiled(ids, use_cache=False).logits, whole(ids).logits)
            assert specfx.reports()[-1].forward_context.moe_comm == method


@on_ranks(3)
def test_the_rule_picks_at_call_time_and_each_rank_routes_only_its_own_tokens():
    whole = one_layer(num_attention_heads=6, num_key_value_heads=3)  # 8 experts, top 2
    with thin_link():
        runner, routed = runner_of(whole, lowering="reference"), []
    report = specfx.reports()[-1]
    assert report.moe_comm == {"all_gather": 1, "all_to_all": 128}
    assert "experts by all_gather, all_to_all from 128 tokens up" in str(report)
    # The embedding, attention and experts; then attention, experts, the last norm and the head.
    assert report.collectives == {"reduce_scatter": 3, "all_gather": 4}

    softmax = ops.SCORINGS["softmax"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ops.SCORINGS, "softmax", lambda x: routed.append(len(x)) or softmax(x))
        for count, method in ((7, "all_gather"), (128, "all_to_all"), (127, "all_gather")):
            assert_whole(runner, whole, [count])
            assert report.forward_context.moe_comm == method
    assert routed == [3, 43, 43]
    assert specfx.reports()[-1] is report


@on_ranks(2)
def test_without_sequence_parallelism_a_method_is_declined_aloud():
    whole = one_layer()
    with pytest.warns(specfx.SpecfxWarning, match="moe_comm='all_to_all'.* an all-reduce"):
        runner = runner_of(whole, moe_comm="all_to_all", sequence_parallel=False)
    assert_whole(runner, whole, [1, 5])
    report = specfx.reports()[-1]
    assert (report.moe_comm, report.forward_context.moe_comm) == ({"all_reduce": 0}, "all_reduce")


@pytest.mark.slow
@on_ranks(2)
def test_ranks_with_different_methods_use_none():
    whole = one_layer()
    with pytest.warns(specfx.SpecfxWarning, match="same options"):
        runner = runner_of(whole, moe_comm=METHODS[1 + dist.get_rank()])
    assert_whole(runner, whole, [1, FEW_TOKENS + 1])


@on_ranks(4)
def test_fewer_experts_than_ranks_and_all_tokens_on_one():
    for experts, method in ((3, "all_to_all"), (6, "all_gather")):
        whole = one_layer(num_experts=experts, num_experts_per_tok=1)
        whole.model.layers[0].mlp.gate.weight.zero_()
        assert_whole(runner_of(whole, moe_comm=method), whole)


def exchange(tables, count, fixed_up_to, stacked):
    """A rank's part in one layer: its shard of the result, and the ids that reached it."""
    group, experts = dist.group.WORLD.group_name, len(stacked[0])
    share = experts_of(dist.get_rank(), dist.get_world_size(), experts)
    shards = [collectives.split_tokens(table, 1, group) for table in tables]
    *arrived, places, sizes = dispatch_tokens(*shards, count, experts, fixed_up_to, group)
    own = [weight[share.start : share.stop] for weight in stacked]
    results = ops.moe_experts(*arrived, *own, "silu", share.start, experts)
    shard = combine_tokens(results, places, sizes, count, fixed_up_to, group)
    return shard, arrived[-1]


@on_ranks(2, 3, 4)
def test_the_exchange_with_idle_ranks_idle_experts_and_padding():
    group = dist.group.WORLD
    cases = itertools.product(
        (0, 1, 2, 5, 9), (1, 2, 7), (False, True), (0, 99), ("DIRECT", "NATIVE")
    )
    for count, experts, is_lopsided, fixed_up_to, way in cases:
        ids = (
            torch.full((count, 2), experts - 1)
            if is_lopsided
            else torch.randint(experts, (count, 2))
        )
        tables = torch.randn(count, 5), torch.rand(count, 2).half(), ids
        stacked = torch.randn(experts, 6, 5), torch.randn(experts, 5, 3)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(expert_exchange, "transport_for", lambda *_, w=way: getattr(transport, w))
            shard, arrived = exchange(tables, count, fixed_up_to, stacked)
            shards = [collectives.split_tokens(table, 1, group.group_name) for table in tables]
            assert all(map(torch.equal, gather_together(shards, count, group.group_name), tables))
        expected = ops.moe_experts(*tables, *stacked, "silu", 0, experts)
        assert_close(shard, specfx.split_tokens(expected, group))

        # Padding's ids are zeros, which name an expert: each must get its real tokens and no more.
        share = experts_of(dist.get_rank(), dist.get_world_size(), experts)
        assert [(arrived == e).sum() for e in share] == [(ids == e).sum() for e in share]
        if not fixed_up_to:
            wanted = ((ids >= share.start) & (ids < share.stop)).any(1)
            assert (arrived >= 0).any(1).sum() == wanted.sum()


@on_ranks(2)
def test_the_fixed_form_never_reads_a_value_on_the_host():
    """Meta tensors have no values, so this runs only if every size is known beforehand."""
    group, dispatch = dist.group.WORLD.group_name, expert_exchange._dispatch_tokens
    with torch.device("meta"):
        tables = torch.empty(3, 8), torch.empty(3, 2), torch.empty(3, 2, dtype=torch.int64)
    x, _, _, places, sizes = dispatch(*tables, 5, 4, 5, group)
    assert expert_exchange._combine_tokens(x, places, sizes.to("meta"), 5, 5, group).shape == (3, 8)
    with pytest.raises(NotImplementedError):
        dispatch(*tables, 5, 4, 4, group)


def only(graph, op):
    (node,) = graph.find_nodes(op="call_function", target=op)
    return node


def counts_padding(graph):
    for op in (dispatch_tokens, combine_tokens):
        only(graph, op).update_arg(3, 1 << 20)


def dispatches_all_tokens(graph):
    only(graph, dispatch_tokens).update_arg(0, only(graph, ops.embedding))


def holds_other_experts(graph):
    layer = only(graph, ops.moe_experts)
    layer.update_arg(6, 4 - layer.args[6])


def skips_the_experts(graph):
    only(graph, combine_tokens).update_arg(0, only(graph, ops.moe_experts).args[0])


def mixes_the_forms(graph):
    only(graph, combine_tokens).update_arg(4, 7)


def gathers_too_many(graph):
    only(graph, gather_together).update_arg(1, 1 << 20)


def forgets_the_sum(graph):
    (scatter,) = only(graph, ops.moe_experts).users
    scatter.target = collectives.split_tokens


FAULTS = {
    counts_padding: "padding reaches an expert",
    dispatches_all_tokens: "other than this rank's own tokens",
    holds_other_experts: "takes back something other",
    skips_the_experts: "takes back something other",
    mixes_the_forms: "takes back something other",
    gathers_too_many: "gathers another number of tokens",
    forgets_the_sum: "uses a partial value as whole",
}


@on_ranks(2)
def test_the_verifier_refuses_each_planted_fault():
    verify, planted = pipeline.verify_variant, []

    def plant_faults(variant, *rest):
        verify(variant, *rest)
        dispatches = bool(variant.find_nodes(op="call_function", target=dispatch_tokens))
        for plant, message in FAULTS.items():
            if dispatches != (plant in (gathers_too_many, forgets_the_sum)):
                mutant = copy_of(variant)
                unfuse(mutant)
                plant(mutant)
                with pytest.raises(specfx.VerificationError, match=rf"\.py:\d+: .*{message}"):
                    verify(mutant, *rest)
                planted.append(plant)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "verify_variant", plant_faults)
        with thin_link():
            runner_of(one_layer(num_experts_per_tok=1))
    assert set(planted) == set(FAULTS)


def stray():
    """Dense, whatever its config says."""
    return tiny(num_hidden_layers=1, num_experts=8, num_local_experts=8, moe_intermediate_size=8)


@pytest.mark.slow
@pytest.mark.parametrize("draft_is_moe", [False, True])
@pytest.mark.parametrize("target_is_moe", [False, True])
@on_ranks(2)
def test_each_model_of_a_pair_runs_by_its_own_nature(target_is_moe, draft_is_moe):
    whole = one_layer() if target_is_moe else stray()
    draft = noisy_copy(one_layer() if draft_is_moe else stray())
    prompts = [random_prompt(8), random_prompt(5), random_prompt(1)]
    expected = [plain_decoding(whole, prompt, 12) for prompt in prompts]
    # A method for the experts makes a mixture sequence parallel, and means nothing to the others.
    speculator = specfx.Speculator(whole, draft, 2, mesh=dist.group.WORLD, moe_comm="all_gather")
    out = speculator.generate(prompts, 12)
    assert out.tokens == expected
    assert same_everywhere(out.stats.num_accepted_by_position)
    for report, is_moe in zip(specfx.reports()[-2:], (target_is_moe, draft_is_moe), strict=True):
        assert (report.is_moe, report.sp_min_tokens) == (is_moe, 1 if is_moe else 2048)
        assert report.calls["plain" if is_moe else "sequence_parallel"] == 0
        context = report.forward_context
        assert (context.is_moe, context.sequence_parallel) == (is_moe, is_moe)
        assert context.moe_comm == ("all_gather" if is_moe else None)


@on_ranks(2)
def test_an_eager_drafter_runs_on_whole_tensors_even_if_one_rank_alone_asks():
    ids, seen = torch.randint(VOCAB, (1, 5)), []
    for whole, moe_comm in ((one_layer(), "all_reduce"), (stray(), None)):
        sharded = specfx.shard(copy.deepcopy(whole), dist.group.WORLD)
        if dist.get_rank() == 1:
            sharded.register_forward_pre_hook(lambda *_: seen.append(specfx.forward_context()))
        drafter = specfx.compile(sharded, role="draft", eager=True)
        assert_close(drafter(ids).logits, whole(ids).logits)
        name = dist.group.WORLD.group_name
        expected = specfx.ForwardContext("draft", bool(moe_comm), 5, 5, False, moe_comm, name)
        assert seen == [expected] * dist.get_rank()
        seen.clear()


@pytest.mark.slow
@on_ranks(2)
def test_experts_that_specfx_cannot_spread_stay_whole_and_see_no_padding():
    whole = one_layer(hidden_act="tanh", experts_implementation="grouped_mm")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runner = runner_of(whole)
    assert any("no rule to slice model.layers.0.mlp.experts" in str(w.message) for w in caught)
    assert_whole(runner, whole, [1, 5])
    assert specfx.reports()[-1].is_moe
