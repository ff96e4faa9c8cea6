"""`specfx.shard`, loading slices, and the collectives under them."""

import copy
import re
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh

import specfx
from specfx.decode.loading.arguments import Loading
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import DIRECT, NATIVE, parts_of
from specfx.parallel.communicator import GroupCommunicator
from tests.support.blocks import assert_close
from tests.support.cluster import on_ranks, same_everywhere, shared_folder
from tests.support.models import FAMILIES, MIXTURES, VOCAB, tiny


def world():
    return Group(dist.group.WORLD.group_name)


def weights(model):
    return sum(p.untyped_storage().nbytes() for p in model.parameters())


@on_ranks(2, 4)
def test_a_sharded_model_gives_the_whole_ones_logits():
    ids = torch.randint(VOCAB, (2, 9))
    for family in FAMILIES | MIXTURES:
        whole = tiny(family, intermediate_size=70 if family in FAMILIES else 72)
        sharded = specfx.shard(copy.deepcopy(whole), dist.group.WORLD)
        assert_close(sharded(ids).logits, whole(ids).logits)
        assert_close(copy.deepcopy(sharded)(ids).logits, whole(ids).logits)
        assert list(sharded.state_dict()) == list(whole.state_dict())
        # Norms are whole, and so is a key/value head that several ranks need.
        shared = {"gpt2": "wpe", "olmoe": "[qk]_proj", "deepseek_v3": "_a_proj"}.get(family, "^$")
        kept = sum(p.nbytes for name, p in whole.named_parameters() if re.search(shared, name))
        share = (weights(sharded) - kept) / (weights(whole) - kept)
        assert share < 1 / dist.get_world_size() + 0.08, family


@on_ranks(3)
def test_tied_weights_stay_tied_and_bad_ids_fail_on_every_rank():
    whole = tiny(num_attention_heads=6, num_key_value_heads=3, tie_word_embeddings=True)
    sharded = specfx.shard(copy.deepcopy(whole), init_device_mesh("cpu", (3,)))
    assert sharded.lm_head.weight is sharded.model.embed_tokens.weight
    ids = torch.arange(VOCAB)[None]
    assert_close(sharded(ids).logits, whole(ids).logits)
    for bad in (-1, VOCAB):
        with pytest.raises(IndexError):
            sharded(torch.tensor([[bad]]))


@on_ranks(2)
def test_it_runs_with_gradients_on_but_gives_none():
    ids, sharded = torch.randint(VOCAB, (1, 5)), specfx.shard(tiny(), dist.group.WORLD)
    with torch.enable_grad():
        logits = sharded(ids).logits
        assert_close(logits, tiny()(ids).logits)
        with pytest.raises(specfx.SpecfxError, match="no gradients"):
            logits.sum().backward()


@on_ranks(2)
def test_an_mlp_that_mixes_its_features_stays_whole():
    whole = tiny()
    for layer in whole.model.layers:
        layer.mlp.act_fn = torch.nn.Softmax(-1)
    with pytest.warns(specfx.SpecfxWarning, match="no rule to slice model.layers.0.mlp"):
        sharded = specfx.shard(copy.deepcopy(whole), dist.group.WORLD)
    ids = torch.randint(VOCAB, (1, 5))
    assert_close(sharded(ids).logits, whole(ids).logits)


@on_ranks(4)
def test_what_cannot_be_sharded_is_refused_by_name():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    refused = {
        r"mesh of dp=2 x tp=2 .* mesh\[\"tp\"\]": (tiny(), mesh),
        "'dp' is for data parallelism": (tiny(), mesh["dp"]),
        "not 4": (tiny(), 4),
        "6 attention heads .* are 1, 2, 6": (tiny(num_attention_heads=6), dist.group.WORLD),
        "Olmo2ForCausalLM cannot be sharded": (tiny("olmo2"), mesh["tp"]),
        "takes a transformers model": (torch.nn.Linear(4, 4), mesh["tp"]),
        "already sharded": (specfx.shard(tiny(), mesh["tp"]), dist.group.WORLD),
    }
    for message, (model, over) in refused.items():
        before = weights(model)
        with pytest.raises(specfx.ArgumentError, match=message):
            specfx.shard(model, over)
        assert weights(model) == before

    # Two groups of two, each with its own inputs.
    torch.manual_seed(mesh["dp"].get_local_rank())
    ids, sharded = torch.randint(VOCAB, (1, 5)), specfx.shard(tiny(), mesh["tp"])
    compiled = specfx.compile(sharded, sequence_parallel=True)
    assert_close(compiled(ids, use_cache=False).logits, tiny()(ids).logits)
    assert specfx.reports()[-1].calls["sequence_parallel"] == 1


def load_part(folder, dtype=None):
    return Checkpoint(folder, "target", Loading(dtype=dtype)).load(world())


@on_ranks(2)
def test_a_rank_loads_exactly_its_slices():
    for family in FAMILIES:
        whole = tiny(family, dtype=torch.bfloat16)
        whole.generation_config.eos_token_id = 7
        with tempfile.TemporaryDirectory() as folder:
            whole.save_pretrained(folder, max_shard_size="20KB" if family == "llama" else "1GB")
            loaded = load_part(shared_folder(folder), None if family == "gpt2" else torch.float32)
            dist.barrier()
        assert loaded.dtype == (torch.bfloat16 if family == "gpt2" else torch.float32)
        expected = specfx.shard(whole, dist.group.WORLD).to(loaded.dtype)
        torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert (weights(loaded), loaded.training) == (weights(expected), False)
        assert loaded.generation_config.eos_token_id == 7


@on_ranks(2)
def test_a_rank_loads_only_its_experts_however_they_are_stored():
    for family in MIXTURES:
        with tempfile.TemporaryDirectory() as name:
            tiny(family).save_pretrained(name)
            folder = shared_folder(name)
            assert not any("gate_up" in key for key in load_file(Path(folder, "model.safetensors")))
            loaded = load_part(folder, torch.bfloat16)
            whole = Checkpoint(folder, "target", Loading(dtype=torch.bfloat16)).load()
            dist.barrier()
        expected = specfx.shard(whole, dist.group.WORLD)
        torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


@on_ranks(2)
def test_other_checkpoints_are_loaded_whole_or_refused():
    whole = tiny()
    with tempfile.TemporaryDirectory() as name:
        file = Path(name, "model.safetensors")
        whole.config.to_json_file(Path(name, "config.json"))
        torch.save(whole.state_dict(), Path(name, "pytorch_model.bin"))
        with pytest.warns(specfx.SpecfxWarning, match="loaded all of .* not in safetensors"):
            assert weights(load_part(name)) < 0.6 * weights(whole)

        save_file({**whole.state_dict(), "model.norm.weight": torch.ones(3)}, file)
        with pytest.raises(specfx.ArgumentError, match=r"misshapen weights: model\.norm\.weight"):
            load_part(name)
        save_file({k: v for k, v in load_file(file).items() if "norm" not in k}, file)
        with pytest.raises(specfx.ArgumentError, match="missing or misshapen"):
            load_part(name)
        file.write_bytes(file.read_bytes()[:-99])
        with pytest.raises(specfx.ArgumentError, match="cannot load the target"):
            load_part(name)


@on_ranks(2, 3)
def test_both_transports_move_every_row_count():
    group = world()
    for transport in (DIRECT, NATIVE):
        for count in (1, 2, 3, 7, 9001):
            torch.manual_seed(count)
            terms = torch.randn(group.size, count, 8)
            own, total = terms[group.rank].clone(), terms.sum(0)
            shard = transport.reduce_scatter(own, group)
            mine = parts_of(total, group.size)[group.rank]
            assert_close(shard[: len(mine)], mine)
            assert not shard[len(mine) :].any()
            assert_close(transport.all_gather(shard, count, group), total)
            assert_close(transport.all_reduce(own, group), total)
            assert torch.equal(own, terms[group.rank])

        # Each rank sends as many rows to a peer as that peer's number.
        sent, received = list(range(group.size)), [group.rank] * group.size
        arrived = transport.all_to_all(
            torch.full((sum(sent), 2), group.rank), sent, received, group
        )
        assert arrived[:, 0].tolist() == [rank for rank in sent for _ in range(group.rank)]


@on_ranks(3)
def test_a_rows_sum_has_the_same_bits_however_it_is_computed():
    torch.manual_seed(dist.get_rank())
    group, term = world(), torch.randn(20000, 8).bfloat16()
    total = DIRECT.all_reduce(term, group)
    assert torch.equal(DIRECT.all_reduce(term[-3:], group), total[-3:])
    assert torch.equal(DIRECT.all_gather(DIRECT.reduce_scatter(term, group), 20000, group), total)
    assert same_everywhere(total.float().sum().item())


@on_ranks(3)
def test_ranks_agree_over_a_group_made_for_host_values():
    ranks, rank = GroupCommunicator(world().twin("gloo")), dist.get_rank()
    assert ranks.all_reduce_min([rank + 1, 5 - rank]) == [1, 3]
    assert ranks.broadcast([rank + 7]) == [7]
    assert ranks.all_gather_object({"rank": rank}) == [{"rank": each} for each in range(3)]
