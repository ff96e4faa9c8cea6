"""Ranks shard one and the same model, and save and load only whole weights."""

import gc
import io
import json
import logging
import shutil
import tempfile
import weakref
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import specfx
from specfx.parallel.replication import sharding_group
from tests.support.blocks import assert_close
from tests.support.cluster import on_ranks
from tests.support.heads import Eagle3
from tests.support.models import (
    FAMILIES,
    MIXTURES,
    VOCAB,
    noisy_copy,
    plain_decoding,
    random_prompt,
    tiny,
)
from tests.support.ranks import one_folder

PROMPT = random_prompt(6)


def on_all(*models, **settings):
    return specfx.Speculator(*models, mesh=dist.group.WORLD, eager=True, **settings)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def save(model, folder):
    """From this rank, whichever it is."""
    with mock.patch.object(dist, "is_initialized", return_value=False):
        model.save_pretrained(folder)
    return folder


def changed_on_rank_1(name, family="llama"):
    model = tiny(family)
    model.get_parameter(name).view(-1)[0] += dist.get_rank()
    return model


@on_ranks(2, 4)
def test_a_state_dict_has_the_whole_weights():
    for family in FAMILIES | MIXTURES:
        whole, sharded = tiny(family), specfx.shard(tiny(family), dist.group.WORLD)
        assert_equal(sharded.state_dict(), whole.state_dict())
    assert_equal(sharded.lm_head.state_dict(), whole.lm_head.state_dict())
    wrapper = torch.nn.Sequential(specfx.compile(sharded))
    assert_equal(wrapper.state_dict(), whole.state_dict(prefix="0."))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@on_ranks(2)
def test_a_model_saved_over_its_own_checkpoint_is_whole(family):
    whole = tiny(family, tie_word_embeddings=True)
    with one_folder() as folder:
        whole.save_pretrained(folder)
        dist.barrier()
        before = (folder / "model.safetensors").read_bytes()
        model = AutoModelForCausalLM.from_pretrained(folder)
        speculator = on_all(model)
        model.save_pretrained(folder)
        assert (folder / "model.safetensors").read_bytes() == before
        assert speculator.generate([PROMPT], 4).tokens == [plain_decoding(whole, PROMPT, 4)]
        model.model.save_pretrained(folder / "trunk")
        trunk = type(whole.model).from_pretrained(folder / "trunk")
        assert_equal(trunk.state_dict(), whole.model.state_dict())


@on_ranks(2)
def test_one_rank_alone_is_refused_before_a_byte_is_written():
    model, ids = specfx.shard(tiny(), dist.group.WORLD), torch.tensor([PROMPT])
    if dist.get_rank() == 0:
        patience = mock.patch("specfx.parallel.ledger._PATIENCE", 0.05)
        with patience, tempfile.TemporaryDirectory() as folder:
            with pytest.raises(specfx.RankError, match="every rank must call save_pretrained"):
                model.save_pretrained(folder)
            with pytest.raises(specfx.RankError, match="every rank must call state_dict"):
                torch.save(model.state_dict(), Path(folder, "model.pt"))
            with pytest.raises(specfx.ArgumentError, match="is it one rank's slice"):
                model.save_pretrained(folder, state_dict=dict(model.named_parameters()))
            assert not list(Path(folder).iterdir())
        mlp = model.model.layers[0].mlp
        for part in (model, mlp, mlp.up_proj, mlp.down_proj, specfx.compile(model)):
            with pytest.raises(specfx.SpecfxError, match="cannot be pickled"):
                torch.save(part, io.BytesIO())
    assert_close(model(ids).logits, tiny()(ids).logits)
    assert_equal(model.state_dict(), tiny().state_dict())


@on_ranks(2)
def test_a_sharded_model_loads_whole_weights_and_no_slices():
    model, other = specfx.shard(tiny(), dist.group.WORLD), noisy_copy(tiny(), 0.5)
    ids = torch.randint(VOCAB, (1, 5))
    with pytest.raises(specfx.ArgumentError, match="is it one rank's slice"):
        model.load_state_dict(dict(model.named_parameters()))
    model.load_state_dict(other.state_dict())
    assert_close(model(ids).logits, other(ids).logits)
    model.load_state_dict(changed_on_rank_1("lm_head.weight").state_dict())
    with pytest.raises(specfx.RankError, match=r"the same lm_head\.weight"):
        model(ids)


@on_ranks(2)
def test_a_sharded_model_is_freed_without_a_collection():
    gc.disable()
    try:
        assert weakref.ref(specfx.shard(tiny(), dist.group.WORLD))() is None
    finally:
        gc.enable()


@on_ranks(2)
def test_models_that_differ_are_refused_by_name_and_left_whole():
    name = "model.layers.1.self_attn.v_proj.weight"
    for use in (on_all, lambda m: on_all(tiny(), m), lambda m: specfx.shard(m, dist.group.WORLD)):
        with pytest.raises(specfx.RankError, match=f"the same {name}, but ranks 0 and 1 differ"):
            use(model := changed_on_rank_1(name))
        assert sharding_group(model) is None
    with pytest.raises(specfx.RankError, match=r"the same config\.rms_norm_eps"):
        on_all(tiny(rms_norm_eps=0.1 + dist.get_rank()))
    with pytest.raises(specfx.RankError, match=r"the same model\.embed_tokens\.weight"):
        on_all(tiny(dtype=[torch.float32, torch.float64][dist.get_rank()]))

    # A whole drafter only proposes, and the first rank's proposals count.
    target = tiny()
    speculator = on_all(target, noisy_copy(tiny(), dist.get_rank()), 2, draft_tp=1)
    assert speculator.generate([PROMPT], 8).tokens == [plain_decoding(tiny(), PROMPT, 8)]
    target.model.norm.weight += dist.get_rank()
    with pytest.raises(specfx.RankError, match=r"the same model\.norm\.weight in the target"):
        speculator.generate([PROMPT], 8)


@on_ranks(2)
def test_a_head_is_compared_and_its_state_dict_is_whole():
    head, name = Eagle3(), "model.layers.0.self_attn.q_proj.weight"
    with tempfile.TemporaryDirectory() as own:
        whole = specfx.Speculator(tiny(), head.save(Path(own)), eager=True).draft_model
        sharded = on_all(tiny(), own).draft_model
        assert len(sharded.get_parameter(name)) < len(whole.get_parameter(name))
        assert_equal(sharded.state_dict(), whole.state_dict())
    next(each for key, each in head.tensors.items() if "q_proj" in key)[0, 0] += dist.get_rank()
    with tempfile.TemporaryDirectory() as own, pytest.raises(specfx.RankError, match=name):
        on_all(tiny(), head.save(Path(own)))


@on_ranks(2)
def test_checkpoints_are_compared_unless_they_are_the_same_files():
    name, whole = "model.layers.0.mlp.experts.gate_up_proj", tiny("mixtral")
    right = [plain_decoding(whole, PROMPT, 4)]
    with tempfile.TemporaryDirectory() as own, one_folder() as common:
        with pytest.raises(specfx.RankError, match=f"the same {name}"):
            on_all(save(changed_on_rank_1(name, "mixtral"), own))
        assert on_all(save(whole, own)).generate([PROMPT], 4).tokens == right
        assert on_all([own, tiny("mixtral")][dist.get_rank()]).generate([PROMPT], 4).tokens == right
        if dist.get_rank() == 0:
            shutil.copytree(own, common, dirs_exist_ok=True)
        dist.barrier()
        with mock.patch("specfx.decode.loading.slices.digest_of_parts", side_effect=AssertionError):
            assert on_all(common).generate([PROMPT], 4).tokens == right


@on_ranks(2)
def test_sliced_loading_reports_the_unused_weights_that_whole_loading_does():
    def said_by(load):
        logger, handler = logging.getLogger("transformers"), BufferingHandler(99)
        with (
            mock.patch.object(logger, "handlers", [handler]),
            mock.patch.object(logger, "level", 30),
        ):
            logger.manager._clear_cache()
            load()
        return sorted(line for each in handler.buffer for line in each.getMessage().splitlines())

    with tempfile.TemporaryDirectory() as folder:
        config = Path(save(tiny(num_hidden_layers=3), folder), "config.json")
        assert said_by(lambda: on_all(folder)) == []
        config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
        sliced = said_by(lambda: on_all(folder))
        assert any("model.layers.2.mlp.up_proj.weight" in line for line in sliced)
        assert sliced == said_by(lambda: specfx.Speculator(folder, eager=True))
