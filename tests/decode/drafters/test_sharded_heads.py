"""Heads under a sharded target: sharded too, or whole on every rank."""

import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers

import specfx
from tests.support.cluster import on_ranks, same_everywhere, shared_folder
from tests.support.head_pairs import pair_of
from tests.support.heads import (
    WIDTH,
    Eagle1,
    Eagle3,
    assert_same_logits,
    checking_every_round,
    matrix,
)
from tests.support.models import plain_decoding, random_prompt, tiny

PROMPTS = [random_prompt(7), random_prompt(2)]
RICH_DFLASH = "dflash with a mask embedding, scaled values and interleaved RoPE"


def sharded_pair(name, folder, **options):
    with pytest.MonkeyPatch.context() as patch:  # transformers saves only on the first rank
        patch.setattr(dist, "is_initialized", lambda: False)
        target, head, arguments = pair_of(name, Path(folder))
    return target, head, specfx.Speculator(*arguments, 3, mesh=dist.group.WORLD, **options)


def assert_drafts_right(target, head, speculator):
    rounds = checking_every_round(speculator, head, target)
    assert speculator.generate(PROMPTS, 6).tokens == [plain_decoding(target, p, 6) for p in PROMPTS]
    assert rounds
    assert same_everywhere(speculator.wiring)


@on_ranks(2, 4)
def test_every_kind_drafts_as_on_one_rank():
    names = (
        "eagle",
        "eagle3 with a reduced vocabulary",
        "dflash with a window",
        RICH_DFLASH,
        "deepseek",
        "qwen, moe",
    )
    for name in names:
        for draft_tp in (1, None):
            with tempfile.TemporaryDirectory() as folder:
                pair = _, _, speculator = sharded_pair(name, folder, draft_tp=draft_tp, eager=True)
            assert_drafts_right(*pair)
            own, theirs = speculator.draft_model, speculator._pair.target.model
            assert own.model.embed_tokens.weight is theirs.model.embed_tokens.weight
            assert hasattr(own.model.layers[0].self_attn.o_proj, "group_name") == (not draft_tp)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "draft_tp"),
    [
        ("dflash with a window", 2),
        pytest.param(RICH_DFLASH, 2, marks=pytest.mark.sweep),
        ("qwen, moe", 2),
        ("eagle", 1),
    ],
)
@on_ranks(2)
def test_compiled_and_sequence_parallel(name, draft_tp):
    options = {"eager": False, "sequence_parallel": True, "on_error": "raise"}
    with tempfile.TemporaryDirectory() as folder:
        pair = sharded_pair(name, folder, draft_tp=draft_tp, eager=True, draft_options=options)
    assert_drafts_right(*pair)
    report = specfx.reports()[-1]
    assert (report.role, report.is_moe) == ("draft", "moe" in name)
    assert [variant for variant, count in report.calls.items() if count] == [
        "sequence_parallel"
    ] * (draft_tp > 1)


@on_ranks(2)
def test_a_row_that_differs_in_one_shard_keeps_the_embedding_on_both():
    target, head = tiny(), Eagle3()
    head.tensors["embed_tokens.weight"] = target.model.embed_tokens.weight.clone()
    head.tensors["embed_tokens.weight"][PROMPTS[0][-1]] = matrix(1, WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        speculator = specfx.Speculator(
            tiny(), head.save(Path(folder)), mesh=dist.group.WORLD, eager=True
        )
    assert [binding.action for binding in speculator.wiring.bindings] == ["kept", "borrowed"]
    assert_same_logits(
        speculator.draft_logits(PROMPTS[0]), head.draft_logits(target, PROMPTS[0], 3)
    )


@on_ranks(2)
def test_a_whole_head_does_not_get_the_scale_of_a_sharded_targets_embedding():
    whole, head = tiny("gemma2"), Eagle1()
    with tempfile.TemporaryDirectory() as folder:
        arguments = tiny("gemma2"), head.save(Path(folder)), 3
        speculator = specfx.Speculator(*arguments, mesh=dist.group.WORLD, draft_tp=1, eager=True)
    assert_drafts_right(whole, head, speculator)


@pytest.mark.slow
@on_ranks(2)
def test_under_a_target_that_transformers_sharded():
    whole, head = tiny(vocab_size=98), Eagle3()
    head.config["transformer_layer_config"]["vocab_size"] = 98
    with tempfile.TemporaryDirectory() as folder:
        whole.save_pretrained(folder)
        settings = transformers.distributed.DistributedConfig(tp_plan="auto")
        target = transformers.AutoModelForCausalLM.from_pretrained(
            shared_folder(folder), distributed_config=settings
        )
        dist.barrier()
        head.tensors["lm_head.weight"] = whole.lm_head.weight
        options = {"eager": False, "on_error": "raise"}
        speculator = specfx.Speculator(
            target, head.save(Path(folder, "head")), 2, eager=True, draft_options=options
        )
    assert [binding.action for binding in speculator.wiring.bindings] == ["borrowed"] * 2
    assert_drafts_right(whole, head, speculator)
