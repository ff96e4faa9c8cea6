"""Qwen3.5 and its MTP module, in files that llama.cpp's converter wrote."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import specfx
from specfx.decode.loading.arguments import Loading
from specfx.decode.loading.opening import open_checkpoint
from tests.support import STORED
from tests.support.cluster import on_ranks
from tests.support.heads import assert_same_logits

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = [*range(3, 15)]
LOGITS = safetensors.torch.load_file(STORED / "quantised/qwen35-logits.safetensors")
PLAINLY = {"dtype": "float32", "eager": True}


def file_of(name):
    return STORED / f"quantised/{name}-Q8_0.gguf"


# The second has value heads that are narrower than a block, so its inputs stay in the file's order.
@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_the_model_and_its_module_are_those_that_were_converted(name):
    model = open_checkpoint(file_of(name), "target", Loading(dtype=torch.float32)).load()
    assert_same_logits(model(torch.tensor([IDS])).logits[0], LOGITS[name].double())
    assert hasattr(model.model.layers[0].linear_attn.out_proj, "input_order") == ("moe" in name)
    speculator = specfx.Speculator(file_of(name), "mtp", 3, **PLAINLY)
    assert_same_logits(speculator.draft_logits(IDS), LOGITS[f"{name} drafts"].double())
    assert speculator.draft_model.fc.weight_packing[0] == "q8_0"


def test_a_file_of_the_module_alone_drafts():
    speculator = specfx.Speculator(file_of("qwen35"), file_of("qwen35-mtp"), 3, **PLAINLY)
    assert_same_logits(speculator.draft_logits(IDS), LOGITS["qwen35 drafts"].double())


def test_a_file_without_a_module_says_so():
    with pytest.raises(specfx.ArgumentError, match="it has no MTP module"):
        specfx.Speculator(STORED / "quantised/tiny-Q4_K_M.gguf", "mtp", **PLAINLY)


@pytest.mark.slow
def test_compiled_drafts_change_no_token():
    speculator = specfx.Speculator(file_of("qwen35moe"), "mtp", 3, on_error="raise")
    with_drafts = speculator.generate([IDS], 12)
    speculator.num_draft_tokens = 0
    assert with_drafts.stats.num_drafts
    assert with_drafts.tokens == speculator.generate([IDS], 12).tokens


@on_ranks(2)
def test_each_rank_takes_the_blocks_of_its_own_heads():
    sharded = {"mesh": dist.group.WORLD, **PLAINLY}
    speculator = specfx.Speculator(file_of("qwen35"), "mtp", 3, **sharded)
    assert_same_logits(speculator.draft_logits(IDS), LOGITS["qwen35 drafts"].double())
    with pytest.raises(specfx.SpecfxError, match="groups its inputs out of order"):
        specfx.Speculator(file_of("qwen35moe"), **sharded)
