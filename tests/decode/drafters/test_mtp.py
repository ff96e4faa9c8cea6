"""MTP modules of each family, against transformers' `MtpModel` on the same checkpoint."""

import json
import re

import pytest
import torch
from torch.func import functional_call
from transformers import AutoModelForCausalLM
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

import specfx
from tests.support.families import tiny_model
from tests.support.heads import (
    WIDTH,
    Stored,
    assert_same_logits,
    matrix,
    read_tensors,
    scales,
    states_of,
)
from tests.support.models import MIXTURES, plain_decoding, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")

PROMPT = random_prompt(12)
FULL, SLIDING = "full_attention", "sliding_attention"

_DEEPSEEK = "{0}enorm", "{0}hnorm", "{0}eh_proj", "{0}shared_head.norm", "{0}"
_QWEN = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
_QWEN += ("mtp.layers.{1}.",)
_ERNIE = (*(f"model.mtp_{part}.0" for part in ("emb_norm", "hidden_norm", "linear_proj")), None)
_ERNIE += ("model.mtp_block.0.",)

_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_WINDOWS = {**_HEADS, "sliding_window": 4, "layer_types": [SLIDING, FULL]}
_SPARSE, _DENSE = {"mlp_layer_types": ["sparse"]}, {"mlp_layer_types": ["dense"]}
_GLM = {**_HEADS, **_EXPERTS, "n_routed_experts": 4, "first_k_dense_replace": 1}
_HYBRID = {**_HEADS, "layer_types": ["linear_attention", FULL], "head_dim": 32}
_HYBRID |= {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
FAMILIES = {  # the names of a module's parts, the target's sizes, and what differs in a module
    "deepseek_v3": (_DEEPSEEK, {"first_k_dense_replace": 1}, {"first_k_dense_replace": 0}),
    "glm4_moe": (_DEEPSEEK, _GLM, {"first_k_dense_replace": 0}),
    "glm4_moe_lite": (_DEEPSEEK, MIXTURES["deepseek_v3"], _SPARSE),
    "sarvam_moe": (_DEEPSEEK, _GLM, {"first_k_dense_replace": 0}),
    "sarvam_mla": (_DEEPSEEK, MIXTURES["deepseek_v3"], {}),
    "hy_v3": (_DEEPSEEK, {**_HEADS, **_EXPERTS, "num_experts": 4}, _SPARSE),
    "ernie4_5_moe": (
        _ERNIE,
        {"num_key_value_heads": 2, "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 24},
        {},
    ),
    "mellum": (_QWEN, {**_WINDOWS, **_EXPERTS, "num_experts": 4}, {"layer_types": [FULL]}),
    "exaone_moe": (
        _QWEN,
        {**_WINDOWS, **_EXPERTS, "num_experts": 4},
        {"layer_types": [FULL], **_DENSE},
    ),
    "exaone4": (_QWEN, _WINDOWS, {"layer_types": [FULL]}),
    "qwen3_5_text": (_QWEN, _HYBRID, {"layer_types": [FULL]}),
    "qwen3_next": (_QWEN, {**_HYBRID, **_EXPERTS, "num_experts": 4}, {"layer_types": [FULL]}),
    "qwen2": (_QWEN, {}, {}),
    "llama": (_DEEPSEEK, {}, {}),
}


def checkpoint(folder, family, modules=1, **keys):
    """Each module's block is the layer of a one-layer model, as transformers saves that."""
    names, sizes, differences = FAMILIES[family]
    tiny(family, **sizes).save_pretrained(folder)
    config, tensors = json.loads((folder / "config.json").read_text()), read_tensors(folder)
    for index in range(modules):
        donor = tiny(family, seed=index + 1, **sizes | differences, num_hidden_layers=1)
        donor.save_pretrained(folder / "donor")
        *parts, block = (
            name and name.format(f"model.layers.{2 + index}.", index) for name in names
        )
        own = scales(), scales(), matrix(WIDTH, 2 * WIDTH), scales()
        tensors |= {f"{part}.weight": each for part, each in zip(parts, own, strict=True) if part}
        for name, tensor in read_tensors(folder / "donor").items():
            if name.startswith("model.layers.0."):
                tensors[name.replace("model.layers.0.", block)] = tensor
    config.pop("num_mtp_layers", None)
    return Stored(config | {"num_nextn_predict_layers": modules} | keys, tensors, ("final",))


def oracle_logits(stored, folder, **for_oracle):
    """`for_oracle` tells transformers what it cannot read from this family's config."""
    target = AutoModelForCausalLM.from_pretrained(stored.save(folder))
    count = stored.config["num_nextn_predict_layers"]
    target._keys_to_ignore_on_load_unexpected = ["mtp", r"layers\.[2-9]"]
    states = states_of(target, PROMPT[:-1], ["final"]).transpose(0, 1).float()
    target.config.update({"num_mtp_layers": count, **for_oracle})
    oracle, ids = MtpModel.from_pretrained(target).eval(), torch.tensor([PROMPT[1:]])
    positions = torch.arange(1, len(PROMPT))[None]
    return oracle(ids, states, None, positions, MtpCache(config=oracle.config))[1][0].double()


def assert_drafts(stored, folder, expected):
    speculator = specfx.Speculator(stored.save(folder), "mtp", eager=True)
    assert expected.std() > 0.5
    assert_same_logits(speculator.draft_logits(PROMPT, len(expected)), expected)


def exaone(kind, window):
    return {"mtp_layer_types": [kind], "mtp_mlp_layer_types": ["dense"], "sliding_window": window}


CASES = {  # by family: the number of modules, keys of its config, and what the oracle is told
    "deepseek_v3": (1, {}, {}),
    "deepseek_v3, two modules": (2, {}, {}),
    "glm4_moe": (1, {}, {}),
    "glm4_moe, the state first": (1, {"mtp_hidden_states_first": True}, {}),
    "glm4_moe_lite": (1, {}, {"mtp_mlp_layer_types": ["sparse"]}),
    "ernie4_5_moe": (1, {}, {}),
    "sarvam_mla": (1, {}, {}),
    "mellum, which slides by default": (1, {}, {}),
    "mellum, full": (1, {"mtp_layer_types": [FULL]}, {}),
    # Full attention with RoPE is, to transformers' EXAONE, a window that holds everything.
    "exaone_moe, full": (
        1,
        {"mtp_layer_types": [FULL], "mtp_sliding_windows": [0]},
        exaone(SLIDING, 100),
    ),
    "exaone_moe, with a window of its own": (
        1,
        {"mtp_layer_types": [SLIDING], "mtp_sliding_windows": [6]},
        exaone(SLIDING, 6),
    ),
    "exaone_moe, like its first layer": (1, {}, exaone(SLIDING, 4)),
    "exaone4, like its first layer": (1, {}, exaone(SLIDING, 4)),
}


@pytest.mark.parametrize("name", CASES)
def test_draft_logits_equal_those_of_transformers(name, tmp_path):
    modules, keys, for_oracle = CASES[name]
    stored = checkpoint(tmp_path, name.split(",")[0], modules, **keys)
    assert_drafts(stored, tmp_path, oracle_logits(stored, tmp_path, **for_oracle))


def test_hy_v3_has_its_own_name_for_the_last_norm(tmp_path):
    stored = checkpoint(tmp_path, "hy_v3")
    expected = oracle_logits(stored, tmp_path, mtp_mlp_layer_types=["sparse"])
    stored.tensors = {
        name.replace("shared_head.norm", "final_layernorm"): tensor
        for name, tensor in stored.tensors.items()
    }
    assert_drafts(stored, tmp_path / "published", expected)


def test_several_modules_in_qwens_layout_share_their_ends_and_each_has_its_attention(tmp_path):
    """transformers reads only one module in that layout, so it gets them in DeepSeek's."""
    stored = checkpoint(tmp_path, "qwen2", 2, mtp_layer_types=[FULL, SLIDING])
    renamed = {
        re.sub(r"^mtp\.layers\.(\d)", lambda found: f"model.layers.{2 + int(found[1])}", name): each
        for name, each in stored.tensors.items()
        if not re.match(r"mtp\.(?!layers)", name)
    }
    for start in ("model.layers.2.", "model.layers.3."):
        for theirs, ours in zip(_DEEPSEEK[:4], _QWEN, strict=False):
            renamed[f"{theirs.format(start)}.weight"] = stored.tensors[f"{ours}.weight"]
    expected = oracle_logits(Stored(stored.config, renamed, stored.taps), tmp_path / "renamed")
    assert_drafts(stored, tmp_path, expected)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("qwen2", {}, "both sliding and full attention, and its config has no mtp_layer_types"),
        ("llama", {"mtp_layer_types": [SLIDING]}, "the layers of this llama model cannot have"),
        ("llama", {"mtp_layer_types": ["linear_attention"]}, "mtp_layer_types has 'linear_"),
        ("mellum", {"mtp_mlp_layer_types": ["dense"]}, "mlp.gate_proj.weight is missing"),
        ("sarvam_moe", {}, "q_proj.weight is missing"),  # it stores fused projections
        ("llama", {"chain_hidden_post_norm": False}, "chain_hidden_post_norm is False"),
        ("llama", {"unpadded_vocab_size": 90}, "unpadded_vocab_size is 90"),
        ("llama", {"num_nextn_predict_layers": 100}, "100 modules, and a head may have 64"),
        ("glm4_moe", {"n_routed_experts": 10**9}, "n_routed_experts is 1000000000, and the limit"),
    ],
)
def test_what_cannot_be_wired_is_refused_by_name(family, keys, message, tmp_path):
    with pytest.raises(specfx.ArgumentError, match=message):
        specfx.Speculator(checkpoint(tmp_path, family, **keys).save(tmp_path), "mtp", eager=True)


def by_hand(trunk, norm, weights, target, is_state_first=False):
    """The first draft's logits. `weights` are of the two norms and of the projection."""
    states = target.get_decoder()(torch.tensor([PROMPT[:-1]])).last_hidden_state[0]
    inputs = target.get_input_embeddings()(torch.tensor(PROMPT[1:])), states
    both = [functional_call(norm, {"weight": w}, x) for w, x in zip(weights, inputs, strict=False)]
    joined = torch.cat(both[::-1] if is_state_first else both, -1) @ weights[2].T
    hidden = trunk(inputs_embeds=joined[None], use_cache=False).last_hidden_state
    return target.lm_head(hidden[0, -1:]).double()


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_a_hybrid_drafts_with_its_own_module_of_full_attention(family, tmp_path):
    stored = checkpoint(tmp_path, family)
    donor, target = (
        AutoModelForCausalLM.from_pretrained(tmp_path / each) for each in ("donor", "")
    )
    *weights, donor.model.norm.weight.data = (stored.tensors[f"{n}.weight"] for n in _QWEN[:4])
    assert_drafts(stored, tmp_path, by_hand(donor.model, donor.model.norm, weights, target))
    tokens = specfx.Speculator(tmp_path, "mtp", 2, eager=True).generate([PROMPT], 6).tokens
    assert tokens == [plain_decoding(target, PROMPT, 6)]


def with_module(target, donor, folder, names, rename):
    """`names` are of the two norms and the projection, and `rename` gives the donor's tensors'."""
    donor.save_pretrained(folder)
    tensors = {new: t for name, t in read_tensors(folder).items() if (new := rename(name))}
    width = donor.config.hidden_size
    weights = torch.rand(width) + 0.5, torch.rand(width) + 0.5, matrix(width, 2 * width)
    target.save_pretrained(folder)
    tensors |= read_tensors(folder) | {
        f"{n}.weight": w for n, w in zip(names, weights, strict=True)
    }
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    return Stored(config, tensors, ("final",)), weights


def test_mimos_module_takes_the_state_first(tmp_path):
    target, donor = (
        tiny("qwen2", use_sliding_window=False),
        tiny("qwen2", seed=1, num_hidden_layers=1),
    )
    start = "model.mtp_layers.0."

    def rename(name):
        name = name.replace("model.layers.0.", start).replace(
            "model.norm", f"{start}final_layernorm"
        )
        return name.startswith(start) and name

    names = [start + name for name in ("token_layernorm", "hidden_layernorm", "input_proj")]
    stored, weights = with_module(target, donor, tmp_path, names, rename)
    assert_drafts(stored, tmp_path, by_hand(donor.model, donor.model.norm, weights, target, True))


def test_nemotrons_module_is_attention_and_then_experts(tmp_path):
    target = tiny_model("nemotron_h")
    donor = tiny_model("nemotron_h", layer_types=[FULL, "moe"], layers_block_type=[FULL, "moe"])

    def rename(name):
        name = re.sub(r"^\w+\.layers", "mtp.layers", name)
        name = re.sub(r"^\w+\.norm_f", "mtp.layers.1.final_layernorm", name)
        return name.startswith("mtp.") and name

    names = [f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")]
    stored, weights = with_module(target, donor, tmp_path, names, rename)
    trunk = donor.get_decoder()
    assert_drafts(stored, tmp_path, by_hand(trunk, trunk.norm_f, weights, target))
