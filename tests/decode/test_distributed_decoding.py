"""A Speculator on several ranks gives one process's tokens, whatever the ranks would each do."""

import copy
import tempfile
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import specfx
from specfx.backend.replay import obstacles
from specfx.decode.confidence import Calibration, EarlyStop
from specfx.decode.draft_length import AutoLength
from specfx.parallel.replication import sharding_group
from tests.support.cluster import on_ranks, same_everywhere, shared_folder
from tests.support.graphs import CpuGraph, graphs_on_the_cpu
from tests.support.models import noisy_copy, plain_decoding, random_prompt, tiny
from tests.support.ranks import as_if_on_several_hosts, one_folder

PROMPTS = [random_prompt(4), random_prompt(13), random_prompt(28)]


def pair(**overrides):
    target = tiny(**overrides)
    return target, noisy_copy(target)


def expected(count, prompts=PROMPTS, **overrides):
    whole = tiny(**overrides)
    return [plain_decoding(whole, prompt, count) for prompt in prompts]


def counts(stats):
    return stats.num_drafts, stats.num_draft_tokens, stats.num_accepted_by_position


def on_all(*models, **settings):
    return specfx.Speculator(*models, mesh=dist.group.WORLD, **settings)


@contextmanager
def as_if_on_devices():
    """Whose collectives a graph can hold."""
    no_obstacle = dict.fromkeys(["{} is a collective that needs the host"], lambda _: False)
    with graphs_on_the_cpu() as graphs, mock.patch.dict(obstacles.OBSTACLES, no_obstacle):
        yield graphs


@on_ranks(2)
def test_steps_with_collectives_are_recorded_by_all_ranks_at_once_and_for_one_call():
    with as_if_on_devices() as graphs:
        speculator = on_all(*pair(), 2, lowering="reference")
        replays = speculator._pair.target._replays
        with speculator.stream(PROMPTS[:1], 40) as stream:
            for turn, _ in enumerate(stream):
                if turn == 6 and dist.get_rank():  # as if this rank's weights had moved
                    replays.forget()
            assert stream.result().tokens == expected(40, PROMPTS[:1])
        reports = [runner.reporter.reports[-1] for runner in speculator._pair.runners]
        assert same_everywhere([report.replays for report in reports])
        assert (bool(reports[0].collectives), graphs.replays > 15) == (True, True)
        assert not replays._recordings._recordings  # which would keep NCCL from ending


@on_ranks(2)
def test_if_one_rank_cannot_capture_none_replays():
    fails = mock.patch.object(CpuGraph, "capture_end", autospec=True, side_effect=capture_fails)
    with as_if_on_devices() as graphs, fails if dist.get_rank() else nullcontext():
        with pytest.warns(specfx.SpecfxWarning, match="CPU graphs: capturing failed"):
            result = on_all(tiny(), lowering="reference").generate(PROMPTS[:1], 8)
        assert (result.tokens, graphs.replays) == (expected(8, PROMPTS[:1]), 0)


def capture_fails(graph, end=CpuGraph.capture_end):
    end(graph)
    raise RuntimeError("planted")


@on_ranks(4)
def test_sequence_parallel_changes_neither_tokens_nor_acceptance():
    """Two draft tokens make steps of 3 and 9 tokens, which 4 ranks do not divide."""
    mesh, before = init_device_mesh("cpu", (4,)), len(specfx.reports())
    sharded = specfx.Speculator(*pair(), 2, mesh=mesh, sequence_parallel=True)
    alone = specfx.Speculator(*pair(), 2, eager=True)
    for prompts in (PROMPTS, PROMPTS[:1], [[5]]):
        result, reference = sharded.generate(prompts, 12), alone.generate(prompts, 12)
        assert result.tokens == expected(12, prompts)
        assert counts(result.stats) == counts(reference.stats)
    assert result.stats.num_accepted_tokens > 0
    reports = specfx.reports()[before:]
    assert [report.role for report in reports] == ["target", "draft"]
    for report in reports:
        assert report.collectives == {"reduce_scatter": 5, "all_gather": 6}
        assert (report.calls["plain"], report.declined) == (0, ())


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["gpt2", "phi3"])
@on_ranks(2)
def test_a_speculator_needs_no_declarations(family):
    speculator = on_all(tiny(family), "ngram", 2, sequence_parallel=True)
    assert speculator.generate(PROMPTS, 9).tokens == expected(9, family=family)
    assert specfx.reports()[-1].collectives == {"reduce_scatter": 5, "all_gather": 6}


@on_ranks(2)
def test_only_a_long_prefill_is_sequence_parallel_by_default():
    sizes = {"max_position_embeddings": 4096, "num_hidden_layers": 1}
    prompts = [random_prompt(2048)]
    assert on_all(tiny(**sizes)).generate(prompts, 4).tokens == expected(4, prompts, **sizes)
    assert specfx.reports()[-1].calls == {"plain": 4, "sequence_parallel": 1}


@pytest.mark.parametrize("limits", [(32, 32), (256, 32), (256, 1)])
@on_ranks(2)
def test_a_sharded_drafter_is_skipped_by_all_ranks_or_none(limits):
    """First for the longest sequence, then for all; in two cases only one rank wants to."""
    target, draft = pair()
    speculator = on_all(target, draft, 5, eager=True, draft_max_len=limits[dist.get_rank()])
    result = speculator.generate(PROMPTS, 64)
    assert sharding_group(draft) is not None
    assert result.tokens == expected(64)
    alone = specfx.Speculator(*pair(), 5, eager=True, draft_max_len=min(limits))
    assert counts(result.stats) == counts(alone.generate(PROMPTS, 64).stats)


@pytest.mark.parametrize("lengths", [(1, 4), (3, 0), ("auto", "auto")])
@on_ranks(2)
def test_the_draft_length_is_one_decision(lengths):
    result = on_all(*pair(), lengths[dist.get_rank()], eager=True).generate(PROMPTS, 30)
    assert result.tokens == expected(30)
    assert same_everywhere(counts(result.stats))
    if "auto" not in lengths:
        assert len(result.stats.num_accepted_by_position) == min(lengths)


@on_ranks(2)
def test_a_tie_that_breaks_differently_on_each_rank():
    torch.manual_seed(dist.get_rank())

    def tie(_, __, logits):
        top = logits.topk(2).indices.sort().values
        best = logits.amax(-1, keepdim=True)
        logits.scatter_(-1, top, best.expand_as(top))
        if dist.get_rank() == 1:
            logits.scatter_(-1, top[..., 1:], best.nextafter(best + 1))

    models = pair()
    for model in models:
        model.lm_head.register_forward_hook(tie)
    result = on_all(*models, 3, eager=True, draft_tp=1).generate(PROMPTS, 20)
    assert same_everywhere((result.tokens, counts(result.stats)))
    assert result.stats.num_accepted_tokens > 0
    if dist.get_rank() == 0:
        whole = tiny()
        whole.lm_head.register_forward_hook(tie)
        assert result.tokens == [plain_decoding(whole, prompt, 20) for prompt in PROMPTS]


@on_ranks(2)
def test_a_drafter_whose_heads_do_not_divide_runs_whole():
    odd = {"num_attention_heads": 3, "num_key_value_heads": 3}
    for draft in (tiny(**odd), tiny("olmo2")):
        assert on_all(tiny(), draft, 2, eager=True).generate(PROMPTS, 6).tokens == expected(6)
        assert sharding_group(draft) is None
    assert on_all(tiny(), "ngram", 3, eager=True).generate(PROMPTS, 40).tokens == expected(40)
    with pytest.raises(specfx.ArgumentError, match="the drafter cannot be sharded over 2 ranks"):
        on_all(tiny(), tiny(**odd), draft_tp=2)
    with pytest.raises(specfx.ArgumentError, match="draft_tp must be 1 or the mesh's size, 2"):
        on_all(*pair(), draft_tp=4)


@pytest.mark.usefixtures("own_graphs")
@pytest.mark.parametrize("where", ["in Dynamo", "in the backend"])
@on_ranks(2)
def test_a_drafter_that_fails_to_compile_on_one_rank_runs_eagerly_on_all(where):
    target, draft = pair(num_hidden_layers=1)
    settings = {"eager": True, "draft_options": {"eager": False}, "sequence_parallel": True}

    def broken(*_):
        raise RuntimeError("planted fault")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1 and where == "in Dynamo":
            draft.lm_head.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        elif dist.get_rank() == 1:
            patch.setattr("specfx.backend.pipeline.lower", broken)
        with pytest.warns(specfx.SpecfxWarning, match="runs eagerly"):
            result = on_all(target, draft, 3, **settings).generate(PROMPTS, 12)
    assert result.tokens == expected(12, num_hidden_layers=1)
    assert result.stats.num_accepted_tokens > 0
    assert specfx.reports()[-1].lowering == "eager"
    if dist.get_rank() == 0:
        assert "rank 1 failed to compile" in specfx.reports()[-1].declined[-1].reason


@on_ranks(2)
def test_one_ranks_mistake_is_an_error_on_all_and_harms_nothing():
    rank = dist.get_rank()
    with pytest.raises(specfx.ArgumentError, match="no such folder"):
        on_all([tiny(), "/nowhere"][rank])
    with pytest.raises(specfx.ArgumentError, match="same kind of drafter"):
        on_all(tiny(), [None, "ngram"][rank])
    speculator = on_all(*pair(), 2, eager=True)
    with pytest.raises(specfx.ArgumentError, match="same prompts, but ranks 0 and 1 differ"):
        speculator.generate([[1, 2, rank]])
    with pytest.raises(specfx.ArgumentError, match="max_new_tokens must be"):
        speculator.generate(PROMPTS, -rank)
    with pytest.raises((ZeroDivisionError, specfx.RankError)[rank], match="division by zero"):
        speculator.generate(PROMPTS, 5, on_chunk=None if rank else lambda _: 1 / 0)
    assert speculator.generate(PROMPTS, 5).tokens == expected(5)


@on_ranks(2)
def test_after_a_step_was_cut_short_on_all_ranks_it_works_again():
    target = tiny()
    speculator = on_all(target, eager=True)
    hook = target.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        speculator.generate(PROMPTS, 5)
    hook.remove()
    assert speculator.generate(PROMPTS, 5).tokens == expected(5)


@pytest.mark.slow
@on_ranks(2)
def test_a_model_that_transformers_sharded_brings_its_own_mesh():
    sizes = {"vocab_size": 98, "tie_word_embeddings": True}
    with tempfile.TemporaryDirectory() as folder:
        tiny(**sizes).save_pretrained(folder)
        settings = transformers.distributed.DistributedConfig(tp_plan="auto")
        target = transformers.AutoModelForCausalLM.from_pretrained(
            shared_folder(folder), distributed_config=settings
        )
        dist.barrier()
    speculator = specfx.Speculator(target, "ngram", 3, sequence_parallel=True)
    assert speculator.generate(PROMPTS, 9).tokens == expected(9, **sizes)
    assert specfx.reports()[-1].collectives["reduce_scatter"] == 5


@on_ranks(2)
def test_a_drafter_whose_heads_do_not_divide_is_sliced_but_for_its_attention():
    whole = tiny(num_hidden_layers=1)
    draft = tiny(num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=3)
    prompt = random_prompt(6)
    right = specfx.Speculator(whole, draft, eager=True).draft_logits(prompt)
    with one_folder() as folder:
        draft.save_pretrained(folder)
        dist.barrier()
        for mesh, is_sliced in ((dist.group.WORLD, True), (as_if_on_several_hosts().handle, False)):
            speculator = specfx.Speculator(copy.deepcopy(whole), folder, mesh=mesh, eager=True)
            layer = speculator.draft_model.model.layers[0]
            assert layer.mlp.up_proj.out_features == (36 if is_sliced else 72)
            assert layer.self_attn.q_proj.out_features == 48
            torch.testing.assert_close(speculator.draft_logits(prompt), right, atol=1e-4, rtol=1e-4)


@on_ranks(2)
def test_a_draft_ends_where_any_rank_finds_that_more_would_not_pay():
    whole, prompt = tiny(num_hidden_layers=1), random_prompt(6)
    right, rank = [plain_decoding(whole, prompt, 12)], dist.get_rank()
    speculator = specfx.Speculator(whole, noisy_copy(whole), mesh=dist.group.WORLD, eager=True)
    speculator._pair._lookup = None

    def choose(self, batch):  # to rank 1, a third token costs more than it could gain
        self.early_stop = EarlyStop(Calibration(), 0.9, [0, 0, 0, 99 * rank, 99 * rank], batch.rows)
        return 4

    with mock.patch.object(AutoLength, "choose", choose):
        out = speculator.generate([prompt], 12)
    assert (out.tokens, len(out.stats.num_accepted_by_position)) == (right, 2)
