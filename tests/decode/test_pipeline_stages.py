"""A target in pipeline stages gives the tokens of one process, with every kind of drafter."""

import copy
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import specfx
from specfx.decode.loading.stored_weights import StoredWeights
from specfx.decode.pipeline.plan import layers_by_stage
from specfx.parallel.meshes import Grid, new_grid
from tests.support.cluster import on_ranks, same_everywhere
from tests.support.families import CASES, assert_decodes_right, assert_right_or_refused, tiny_model
from tests.support.head_pairs import pair_of
from tests.support.heads import assert_same_logits
from tests.support.models import noisy_copy, plain_decoding, random_prompt, tiny
from tests.support.ranks import fails_with, one_folder, raising, world

PROMPTS = [random_prompt(7), random_prompt(2)]


def stages():
    return Grid(pp=world())


def expected(model, prompts=PROMPTS, count=8):
    return [plain_decoding(model, prompt, count) for prompt in prompts]


def test_the_last_stage_never_has_more_layers_than_another():
    assert layers_by_stage(61, 4) == [range(16), range(16, 31), range(31, 46), range(46, 61)]
    assert layers_by_stage(2, 2) == [range(1), range(1, 2)]


@pytest.mark.slow
@on_ranks(2, 3)
def test_each_stage_reads_only_its_layers_and_all_stream_the_tokens_of_one_process():
    whole, rank, size = tiny(num_hidden_layers=3, max_position_embeddings=2048), *place()
    prompts, chunks = [random_prompt(1000), *PROMPTS], []  # the first takes three pieces
    mapped = mock.patch.object(
        StoredWeights, "mapped", autospec=True, side_effect=StoredWeights.mapped
    )
    with one_folder() as folder:
        whole.save_pretrained(folder)
        dist.barrier()
        with mapped as reads:
            mesh = init_device_mesh("cpu", (size,), mesh_dim_names=("pp",))
            speculator = specfx.Speculator(folder, noisy_copy(whole), mesh=mesh, draft_eager=True)
    keys = {call.args[1] for call in reads.call_args_list}
    assert {int(k.split(".")[2]) for k in keys if ".layers." in k} == {
        *layers_by_stage(3, size)[rank]
    }
    assert ("model.embed_tokens.weight" in keys) == (rank == 0)
    assert ("lm_head.weight" in keys) == (speculator.draft_model is not None) == (rank == size - 1)

    out = speculator.generate(prompts, 24, on_chunk=chunks.append)
    assert out.tokens == expected(whole, prompts, 24)
    assert same_everywhere((out.stats.num_accepted_by_position, len(chunks)))
    report = specfx.reports()[-1]
    assert report.kernels["cached_attention"] == len(layers_by_stage(3, size)[rank])
    assert "sin" not in report.aten_ops  # a stand-in's, since the rotary table's has a kernel
    assert not [each for each in report.declined if each.what == "storing the graph"]


def place():
    return dist.get_rank(), dist.get_world_size()


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
@on_ranks(2)
def test_a_seed_gives_the_text_of_one_process_and_the_model_stays_whole(acceptance):
    whole, settings = tiny("gpt2"), {"acceptance": acceptance, "eager": True}
    staged = specfx.Speculator(whole, noisy_copy(whole), 3, mesh=stages(), **settings)
    alone = specfx.Speculator(whole, noisy_copy(whole), 3, **settings)
    ours, theirs = (each.generate(PROMPTS, 12, 0.9, seed=3) for each in (staged, alone))
    assert ours.tokens == theirs.tokens
    assert ours.stats.num_accepted_by_position == theirs.stats.num_accepted_by_position
    assert ours.stats.num_accepted_tokens


def by_name(name, folder):
    with mock.patch.object(
        dist, "is_initialized", return_value=False
    ):  # or only one rank would save
        target, head, (given, draft) = pair_of(name, folder)
        if isinstance(given, torch.nn.Module):
            target.save_pretrained(given := folder / "target")
    return target, head, (given, draft)


@pytest.mark.parametrize("name", ["eagle", "eagle3", "dflash", "deepseek"])
@on_ranks(2)
def test_a_head_drafts_on_the_last_stage_from_the_taps_of_all(name):
    with tempfile.TemporaryDirectory() as folder:
        target, head, arguments = by_name(name, Path(folder))
        speculator = specfx.Speculator(*arguments, 3, mesh=stages(), eager=True)
    assert speculator.generate(PROMPTS, 8).tokens == expected(target)
    assert_same_logits(
        speculator.draft_logits(PROMPTS[0]), head.draft_logits(target, PROMPTS[0], 3)
    )
    assert same_everywhere(speculator.wiring)

    # The last stage holds a replica of the embedding only for a head that has none.
    binding, *_ = speculator.wiring.bindings
    embedding = speculator._pair.target.model.get_input_embeddings().weight
    assert bool(embedding.numel()) == (dist.get_rank() == 0 or binding.action == "borrowed")
    if name == "dflash":
        assert binding.action == "borrowed"
    if binding.action == "kept":
        assert binding.reason == "the target's is on the first pipeline stage"


@on_ranks(2)
def test_a_failure_on_either_stage_ends_the_call_on_both_and_the_next_works():
    target, draft = tiny(), noisy_copy(tiny())
    speculator = specfx.Speculator(target, draft, 2, mesh=stages(), eager=True)
    for module, on in ((target.model.layers[0], 0), (target.lm_head, 1), (draft.model.norm, 1)):
        with raising(KeyboardInterrupt, module, on, after=1), fails_with(KeyboardInterrupt, on):
            speculator.generate(PROMPTS, 8)
        assert speculator.generate(PROMPTS, 8).tokens == expected(tiny())
    with pytest.raises(specfx.RankError, match="the same prompts"):
        speculator.generate(PROMPTS[dist.get_rank() :], 8)


@on_ranks(2)
def test_what_cannot_be_cut_is_refused_by_name():
    class Shortcut(type(tiny().model.layers[1])):
        def forward(self, hidden_states, **rest):
            return super().forward(hidden_states + seen[-1], **rest)

    leaking, seen = tiny(), []
    leaking.model.layers[1].__class__ = Shortcut

    class Noting(type(leaking.model.layers[0].input_layernorm)):
        def forward(self, x):
            seen.append(x)
            return super().forward(x)

    leaking.model.layers[0].input_layernorm.__class__ = Noting
    for model, said in (
        (leaking, "its layers from 1 on read more of the earlier ones than their result"),
        (
            tiny_model(*CASES["gemma4_text-shared"][:1], **CASES["gemma4_text-shared"][1]),
            "between layers 1 and 2",
        ),
        (tiny(num_hidden_layers=1), "it has 1 layers, and there are 2 stages"),
    ):
        with pytest.raises(
            specfx.ArgumentError, match=f"cannot be cut into pipeline stages: .*{said}"
        ):
            specfx.Speculator(model, mesh=stages(), eager=True)
    with pytest.raises(specfx.RankError, match=r"the same model\.embed_tokens\.weight"):
        specfx.Speculator(tiny(seed=dist.get_rank()), mesh=stages(), eager=True)


@on_ranks(4)
def test_stages_of_several_ranks_and_a_failure_in_one_corner():
    whole, rank = tiny("qwen3_moe"), dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
    for grid, eager in ((mesh, False), (new_grid(2, 2), True)):
        target, options = copy.deepcopy(whole), {"eager": True} if eager else {"sp_min_tokens": 4}
        speculator = specfx.Speculator(target, noisy_copy(whole), 2, mesh=grid, **options)
        assert speculator.generate(PROMPTS, 8).tokens == expected(whole)
    for on in range(4):
        failing = raising(MemoryError, target.model.layers[on // 2].mlp.gate, on, after=1)
        with failing, pytest.raises(MemoryError if rank == on else specfx.RankError):
            speculator.generate(PROMPTS, 8)
        assert speculator.generate(PROMPTS, 8).tokens == expected(whole)


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
@on_ranks(2)
def test_every_family_is_right_or_refused(case):
    assert_right_or_refused(case, stages(), eager=True)


@pytest.mark.sweep
@pytest.mark.parametrize("case", ["qwen3_5_text", "mamba2", "deepseek_v3", "gpt_oss", "gemma2"])
@on_ranks(2)
def test_each_kind_of_state_compiles_in_stages(case):
    assert_decodes_right(*CASES[case], stages())
