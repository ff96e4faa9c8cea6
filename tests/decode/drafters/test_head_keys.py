"""Each key of an EAGLE or DFlash config that vLLM acts on is applied, or refused by name."""

import json

import pytest
import torch

import specfx
from tests.support.head_pairs import TAPS, assert_drafts_as, load
from tests.support.heads import THETA, WIDTH, DFlash, Eagle1, Eagle3, flat
from tests.support.models import tiny

pytestmark = pytest.mark.usefixtures("no_grad")


def at_top(head, **keys):
    head.config |= keys
    return head


def without(head, *keys):
    """At whichever level they are."""
    for section in (head.config, head.config.get("dflash_config", {})):
        for key in keys:
            section.pop(key, None)
    return head


def unnamed():
    return Eagle3("SafeAILab", (2, 1))


def windowed():
    """Its two layers slide, and the reference sees ahead in neither."""
    head = DFlash().changed(3, sliding_window=3, use_sliding_window=True, max_window_layers=0)
    return head.meaning(use_swa=True, causal=True)


def plain_qwen3():
    return Eagle3().changed(model_type="qwen3", qk_norm=False)


APPLIED = {
    "norm_output, false": lambda: at_top(flat(), norm_output=False),
    "norm_output, true": lambda: at_top(flat(), norm_output=True).meaning(norm_output=True),
    "norm_output, at the top before eagle_config": lambda: at_top(
        flat(), norm_output=False, eagle_config={"norm_output": True}
    ),
    "norm_before_fc, in eagle_config before the top": lambda: at_top(
        Eagle3("SafeAILab", norm_before_fc=True, **{TAPS: [0, 1, 2]}),
        norm_before_fc=False,
        eagle_config={"norm_before_fc": True},
    ),
    "taps, at the top before eagle_config": lambda: at_top(flat(), eagle_config={TAPS: [0, 0, 1]}),
    "taps, beside a null in eagle_config": lambda: at_top(flat(), eagle_config={TAPS: None}),
    "target_layer_ids of eagle3": lambda: at_top(unnamed(), target_layer_ids=[1, 0]),
    "layer_ids of eagle3": lambda: at_top(unnamed(), eagle_config={"layer_ids": [2, 1]}),
    "eagle3's taps in dflash": lambda: at_top(
        without(DFlash(), "target_layer_ids"), **{TAPS: [1, 2]}
    ),
    "layer_ids of dflash": lambda: without(DFlash(layer_ids=[1, 2]), "target_layer_ids"),
    "logit_scale of eagle": lambda: Eagle1().changed(logit_scale=0.5).meaning(logit_scale=0.5),
    "logit_scale of eagle3": lambda: flat().changed(logit_scale=0.5).meaning(logit_scale=0.5),
    "logit_scale among speculators' layers": lambda: (
        Eagle3().changed(logit_scale=0.5).meaning(logit_scale=0.5)
    ),
    "logit_scale of dflash": lambda: DFlash().changed(logit_scale=0.5).meaning(logit_scale=0.5),
    "logit_scale beside an equal output_multiplier": lambda: DFlash(output_multiplier=0.5).changed(
        logit_scale=0.5
    ),
    "is_neox_style": lambda: DFlash().changed(is_neox_style=False).meaning(is_neox_style=False),
    "is_neox_style among speculators' layers": lambda: (
        DFlash("speculators").changed(is_neox_style=False).meaning(is_neox_style=False)
    ),
    "attention_value_scale": lambda: DFlash(attention_value_scale=0.6),
    "is_causal before causal": lambda: (
        DFlash(causal=False).changed(is_causal=True).meaning(causal=True)
    ),
    "is_causal among speculators' layers": lambda: (
        DFlash("speculators").changed(is_causal=True).meaning(is_causal=True)
    ),
    "max_window_layers": windowed,
    "ptd_token_id": lambda: at_top(without(DFlash(), "mask_token_id"), ptd_token_id=DFlash.MASK),
    "rotary_emb_base": lambda: at_top(without(flat(), "rope_theta"), rotary_emb_base=THETA),
    "qk_norm": plain_qwen3,
}


@pytest.mark.parametrize("name", APPLIED)
def test_a_key_is_applied(name, tmp_path):
    head = APPLIED[name]()
    assert_drafts_as(load(head, tmp_path), head)


def test_a_flag_serves_a_head_that_was_trained_without_the_norm_before_its_output(tmp_path):
    head = at_top(flat(), norm_output=False).meaning(norm_before_head=False)
    assert_drafts_as(load(head, tmp_path, draft_flags={"norm_before_head": False}), head)


_GEMMA4 = {"head_dim": 16, "num_key_value_heads": 2, "hidden_size_per_layer_input": 0}


@pytest.mark.parametrize(
    ("layout", "keys", "flags", "scale"),
    [
        ("z-lab", {}, {}, WIDTH**0.5),
        ("z-lab", {}, {"scale_embedding": False}, 1),
        ("z-lab", {"input_embedding_scale": 3.0}, {}, 3),
        ("speculators", {}, {}, 1),
        ("speculators", {}, {"scale_embedding": True}, WIDTH**0.5),
    ],
)
def test_dflash_on_gemma_gets_the_embedding_that_it_was_trained_on(
    layout, keys, flags, scale, tmp_path
):
    target, head = tiny("gemma4_text", **_GEMMA4), DFlash(layout, **keys)
    speculator = load(head, tmp_path, target, draft_flags=flags)
    assert speculator.wiring.flags["scale_embedding"] == (scale == WIDTH**0.5)
    assert_drafts_as(speculator, head.meaning(input_embedding_scale=scale), target)


def test_a_mask_embedding_may_be_a_bare_tensor_of_another_dtype(tmp_path):
    head = DFlash().with_mask_embedding()
    torch.save(head.mask_embedding[0].double(), head.save(tmp_path) / "mask_embedding.pt")
    assert_drafts_as(specfx.Speculator(tiny(), tmp_path, eager=True), head)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"mask_token_id": 8, "embedding": torch.ones(WIDTH)}, "is for the mask token 8"),
        ({"weight": torch.ones(WIDTH)}, "must hold an embedding of 48 floats"),
        (torch.ones(WIDTH + 1), "must hold an embedding of 48 floats"),
        (torch.full([WIDTH], torch.nan), "holds numbers that are not finite"),
        (json.JSONDecoder, "is truncated or damaged, or a pickle that holds more than tensors"),
    ],
)
def test_a_faulty_mask_embedding_is_refused(content, message, tmp_path):
    torch.save(content, DFlash().save(tmp_path) / "mask_embedding.pt")
    with pytest.raises(specfx.ArgumentError, match=f"mask_embedding.pt {message}"):
        specfx.Speculator(tiny(), tmp_path, eager=True)


def rope(**keys):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": THETA, **keys}}


REFUSED = [  # the head, keys for its layers, and the error
    (flat, {"is_causal": False}, "is_causal is False.*attention that sees ahead"),
    (Eagle1, {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling is"),
    (Eagle3, {"rotary_pct": 0.5}, "rotary_pct is 0.5.*only part of each head"),
    (flat, {"rope_scaling": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "only part"),
    (DFlash, rope(rope_dim=8), "rope_dim is 8"),
    (flat, rope(use_fope=True), "use_fope is True"),
    (flat, rope(rope_type="dynamic", factor=1.0, alpha=1000.0), "alpha is 1000.0"),
    (flat, {"quantization_config": {"transform_config": {"groups": 1}}}, "transform_config is"),
    (DFlash, {"layer_types": ["chunked_attention"] * 2}, "layer_types has 'chunked_attention'"),
    (DFlash, {"add_swa_attention_sink_bias": True}, "add_swa_attention_sink_bias is True"),
    (lambda: DFlash(attention_sink_bias=True), {}, "attention_sink_bias is True"),
    (DFlash, {"use_aux_hidden_state": False}, "use_aux_hidden_state is False"),
    (DFlash, {"has_own_lm_head": True}, "has_own_lm_head, but lm_head.weight is missing"),
    (lambda: DFlash(sample_from_anchor=True), {"sample_from_anchor": False}, "anchor differs"),
    (lambda: DFlash(output_multiplier=2), {"logit_scale": 3}, "and output_multiplier differ"),
    (DFlash, {"architectures": ["DSpineDraftModel"]}, "DSpine drafters"),
    (DFlash, {"architectures": ["DFlashLagunaForCausalLM"]}, "DFlashLaguna drafters"),
    (DFlash, {"architectures": ["Qwen3XPressModel"]}, "XPress drafters"),
    (flat, {"logit_scale": 0}, "logit_scale must be above 0"),
    (flat, {"rms_norm_eps": float("nan")}, "rms_norm_eps must be finite"),
    (flat, {"rope_theta": -1}, "rope_theta must be above 0"),
    (flat, {"num_labels": 10**9}, "num_labels is 1000000000, and the limit is 65536"),
    (flat, {"num_attention_heads": 10**9}, "num_attention_heads is 1000000000, and the limit"),
    (flat, {"sliding_window": 10**30, "use_sliding_window": True}, "the limit is 1073741824"),
    (flat, {TAPS: [1] * 10**5, "fc_norm": True}, "100000 taps, and a head may have 256"),
    (lambda: DFlash(block_size=10**9), {}, "block_size is 1000000000, and the limit is 128"),
    (flat, {"notes": "x" * 2**23}, "larger than the limit of 8 MiB"),
]


@pytest.mark.parametrize(("make", "keys", "message"), REFUSED, ids=[row[-1] for row in REFUSED])
def test_a_key_is_refused_by_name(make, keys, message, tmp_path):
    with pytest.raises(specfx.ArgumentError, match=message):
        load(make().changed(**keys), tmp_path)


@pytest.mark.parametrize(
    "keys",
    [
        {"num_hidden_layers": 40},  # EAGLE3-Vicuna's
        {"rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}},
    ],
)
def test_a_targets_keys_in_an_eagle3_config_change_nothing(keys, tmp_path):
    head = Eagle3()
    head.config |= keys
    assert_drafts_as(load(head, tmp_path), head)
