"""A plan is used only if no rank would need what another computes."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import specfx
from specfx.parallel.sharding import attention_plans
from specfx.parallel.sharding.plans import CannotShard, plan_for
from tests.support.blocks import assert_close
from tests.support.cluster import on_ranks
from tests.support.families import tiny_model
from tests.support.models import VOCAB, plain_decoding, random_prompt, tiny

SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
GEMMAS = [
    ("gemma4_text", SHARING),
    ("gemma3n_text", SHARING),
    *(
        ("gemma4_text", SHARING | {"attention_k_eq_v": True, "num_global_key_value_heads": heads})
        for heads in (1, 4)
    ),
]


@on_ranks(2)
def test_layers_that_read_another_layers_keys_are_split_by_the_same_heads():
    ids, prompt = torch.randint(VOCAB, (1, 20)), random_prompt(20)
    for family, settings in GEMMAS:
        whole = tiny_model(family, **settings)
        with mock.patch("specfx.parallel.sharding.shard._warn_of_whole_weights"):
            sharded = specfx.shard(copy.deepcopy(whole), dist.group.WORLD)
        for ours, theirs in zip(sharded.model.layers, whole.model.layers, strict=True):
            assert 2 * len(ours.self_attn.q_proj.weight) == len(theirs.self_attn.q_proj.weight)
        assert_close(sharded(ids).logits, whole(ids).logits)
        tokens = specfx.Speculator(sharded, "ngram", 3, eager=True).generate([prompt], 6).tokens
        assert tokens == [plain_decoding(whole, prompt, 6)]


def test_a_whole_block_that_reads_a_sliced_ones_keys_is_refused():
    with mock.patch.dict(attention_plans.ATTENTION):
        del attention_plans.ATTENTION["q_proj", "o_proj"]
        with pytest.raises(CannotShard, match=r"layers\.2\.self_attn\.o_proj reads features that"):
            plan_for(tiny_model("gemma4_text", **SHARING), 0, 2)


class AcrossHeads(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(-2, keepdim=True)


@pytest.mark.parametrize("rank", [0, 1])
def test_attention_that_mixes_its_heads_without_a_weight_is_refused(rank):
    model = tiny("qwen3")
    assert plan_for(model, rank, 2)
    model.model.layers[1].self_attn.q_norm = AcrossHeads()
    with pytest.raises(CannotShard, match=r"layers\.1\.self_attn\.o_proj reads features that"):
        plan_for(model, rank, 2)


def test_a_plan_needs_no_weights_and_runs_no_hook():
    config = tiny("mixtral").config
    config.update({"hidden_size": 8192, "intermediate_size": 1 << 20, "vocab_size": 1 << 20})
    with torch.device("meta"):
        model = type(tiny("mixtral", num_hidden_layers=1))(config)
    model.model.norm.register_forward_hook(lambda *_: pytest.fail("the hook ran"))
    assert plan_for(model, 0, 2)
