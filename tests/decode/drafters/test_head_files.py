"""How a head's checkpoint is read: its taps, its vocabulary, what it borrows, and its faults."""

import copy
import json
import warnings

import pytest
import safetensors.torch
import torch

import specfx
from tests.support.head_pairs import PROMPT, TAPS, assert_drafts_as, load
from tests.support.heads import (
    WIDTH,
    DFlash,
    Eagle1,
    Eagle3,
    Mtp,
    flat,
    matrix,
    scales,
)
from tests.support.models import VOCAB, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")


def with_markers():
    """Layer i adds 2^i to the residual stream, and nothing else."""
    target = tiny(num_hidden_layers=8, mlp_bias=True)
    for index, layer in enumerate(target.model.layers):
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
        layer.mlp.down_proj.bias.fill_(2**index)
    return target


@pytest.mark.parametrize(
    ("kind", "layout", "taps", "guess"),
    [
        (Eagle3, "SafeAILab", (2, 4, 5), r"EAGLE-3's usual \[2, 4, 5\].*pass draft_taps"),
        (Eagle3, "SpecForge", (2, 4, 5), None),
        (Eagle3, "speculators", (2, 4, 5), None),
        (Eagle3, "SpecForge", (1, 4, 8), r"taps are \[1, 4, 8\]; other trainers mean \[0, 3, 7\]"),
        (Eagle3, "speculators", (0, 4, 8), None),
        (DFlash, "z-lab", (1, 4, 8), None),
        (DFlash, "speculators", (1, 4, 8), None),
    ],
)
def test_every_layout_taps_the_same_states(kind, layout, taps, guess, tmp_path):
    target, head = with_markers(), kind(layout, taps)
    with pytest.warns(specfx.SpecfxWarning, match=guess) if guess else warnings.catch_warnings():
        speculator = load(head, tmp_path, target)
    assert (speculator.wiring.taps, len(speculator.wiring.guesses)) == (taps, bool(guess))
    seen = []
    speculator.draft_model.fc.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert_drafts_as(speculator, head, target)
    added = seen[0].unflatten(1, (3, WIDTH)) - target.model.embed_tokens.weight[PROMPT[:-1], None]
    assert added.round().flatten(0, 0).mean((0, 2)).tolist() == [2**tap - 1 for tap in taps]


def test_a_nested_list_that_names_the_last_boundary_is_not_shifted(tmp_path):
    head = Eagle3("SpecForge", (4, 6, 8))
    head.config["eagle_config"][TAPS] = [4, 6, 8]
    assert load(head, tmp_path, with_markers()).wiring.taps == (4, 6, 8)


def test_an_override_takes_a_guesss_place_and_silences_it(tmp_path):
    head = Eagle3(taps=(2, "final", 0), norm_before_residual=True)
    del head.config[TAPS], head.config["norm_before_residual"]
    with pytest.warns(specfx.SpecfxWarning, match=r"no norm_before_residual.*vLLM takes True"):
        assert not load(head, tmp_path, draft_taps=[0, 1, 2]).wiring.flags["norm_before_residual"]
    settled = {"draft_taps": [2, "final", 0], "draft_flags": {"norm_before_residual": True}}
    assert_drafts_as(load(head, tmp_path, **settled), head)


def test_mtp_can_go_by_the_states_before_the_norms(tmp_path):
    head = Mtp(tiny("qwen3"), tmp_path, "Qwen")
    head.taps, head.flags = (2,), {"norm_output": False}
    settings = {"draft_taps": [2], "draft_flags": head.flags, "eager": True}
    assert_drafts_as(specfx.Speculator(head.save(tmp_path), "mtp", **settings), head, tiny("qwen3"))


def test_a_folder_with_an_mtp_module_is_a_head_unless_it_is_another_whole_model(tmp_path):
    head = Mtp(tiny(), tmp_path / "whole", "DeepSeek")
    whole = head.save(tmp_path / "whole")
    assert specfx.Speculator(whole, whole, eager=True).wiring.kind == "mtp"
    assert specfx.Speculator(tiny(), whole, eager=True).wiring is None
    head.tensors = {k: v for k, v in head.tensors.items() if k.startswith("model.layers.2.")}
    assert_drafts_as(load(head, tmp_path / "alone"), head)


def test_mtp_weights_in_fp8_are_read_with_their_scales(tmp_path):
    head, name = Mtp(tiny(), tmp_path, "DeepSeek"), "model.layers.2.eh_proj.weight"
    head.tensors = {k: v for k, v in head.tensors.items() if k.startswith("model.layers.2.")}
    narrow, factors = head.tensors[name].to(torch.float8_e4m3fn), torch.rand(2, 3) + 0.5
    head.modules[0][3].copy_(narrow.float() * torch.kron(factors, torch.ones(32, 32))[:WIDTH])
    head.config["quantization_config"], head.tensors[name] = {"weight_block_size": [32, 32]}, narrow
    with pytest.raises(specfx.ArgumentError, match=r"eh_proj.weight_scale is missing"):
        load(head, tmp_path)
    head.tensors[f"{name}_scale_inv"] = factors
    assert_drafts_as(load(head, tmp_path), head)


@pytest.mark.parametrize("form", ["pickle", "under model.", "shards"])
def test_other_forms_of_a_checkpoint(form, tmp_path):
    head = Eagle1()
    tensors = head.tensors | {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    (head.save(tmp_path) / "model.safetensors").unlink()
    if form == "pickle":
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    elif form == "shards":
        files = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        for file in set(files.values()):
            safetensors.torch.save_file(
                {k: v for k, v in tensors.items() if files[k] == file}, tmp_path / file
            )
    else:
        safetensors.torch.save_file(
            {f"model.{k}": v for k, v in tensors.items()}, tmp_path / "model.safetensors"
        )
    assert_drafts_as(specfx.Speculator(tiny(), tmp_path, eager=True), head)


@pytest.mark.parametrize("output", ["absent", "equal", "different"])
@pytest.mark.parametrize("embedding", ["absent", "equal", "different"])
def test_embedding_and_head_are_shared_unless_they_differ(embedding, output, tmp_path):
    target, head = tiny(), Eagle3()
    parts = {
        "embed_tokens": (embedding, target.model.embed_tokens),
        "lm_head": (output, target.lm_head),
    }
    for name, (state, theirs) in parts.items():
        if state != "absent":
            head.tensors[f"{name}.weight"] = (
                theirs.weight if state == "equal" else matrix(VOCAB, WIDTH)
            )
    speculator = load(head, tmp_path, target)
    assert_drafts_as(speculator, head)
    own = speculator.draft_model.get_input_embeddings(), speculator.draft_model.lm_head
    for ours, (state, theirs), binding in zip(
        own, parts.values(), speculator.wiring.bindings, strict=True
    ):
        is_shared = ours.weight.data_ptr() == theirs.weight.data_ptr()
        assert is_shared == (state != "different") == (binding.action == "borrowed")


def test_a_head_that_ties_its_own_embedding_keeps_both(tmp_path):
    head = flat().changed(tie_word_embeddings=True)
    head.tensors["embed_tokens.weight"] = matrix(VOCAB, WIDTH)
    speculator = load(head, tmp_path)
    head.tensors["lm_head.weight"] = head.tensors["embed_tokens.weight"]
    assert_drafts_as(speculator, head)


def test_d2t_holds_offsets(tmp_path):
    head = Eagle3().reduce_vocabulary([1, 4, 5, 9])
    assert head.tensors["d2t"].tolist() == [1, 3, 3, 6]
    head.tensors["lm_head.weight"][[0, 1, 3]] = 0
    logits = load(head, tmp_path).draft_logits(PROMPT, 1)[0]
    assert logits.isfinite().nonzero()[:, 0].tolist() == [1, 4, 5, 9]
    assert logits.nan_to_num(neginf=0).nonzero()[:, 0].tolist() == [5]


def test_a_whole_vocabulary_is_not_mapped(tmp_path):
    assert load(Eagle3().reduce_vocabulary(range(VOCAB)), tmp_path).draft_model.target_ids is None


def test_a_rotated_target_keeps_its_text_and_the_collapse_is_reported(tmp_path):
    """The drafter is the target's own only layer, which an EAGLE head can be."""
    target, head = (
        tiny(num_hidden_layers=1, head_dim=16, intermediate_size=56, rope_theta=500.0),
        Eagle3(taps=(0,)),
    )
    for name, norm in target.named_parameters():
        if "norm" in name:
            norm.fill_(1)
    own = {name.removeprefix("model."): weight for name, weight in target.named_parameters()}
    head.tensors |= {
        name: weight
        for name, weight in own.items()
        if "_proj" not in name or "mlp" in name or "o_" in name
    }
    head.tensors["fc.weight"] = torch.zeros(WIDTH, WIDTH)
    for name in "qkv":
        key = f"layers.0.self_attn.{name}_proj.weight"
        head.tensors[key] = torch.cat([own[key], torch.zeros_like(own[key])], 1)
    del head.tensors["embed_tokens.weight"]
    target.model.embed_tokens.weight.mul_(0.05)  # the head's residual lacks it

    rotated, turn = copy.deepcopy(target), torch.linalg.qr(torch.randn(WIDTH, WIDTH))[0]
    for name, weight in rotated.named_parameters():
        if weight.ndim == 2:
            weight.copy_(turn.T @ weight if "o_proj" in name or "down" in name else weight @ turn)
    prompts = [random_prompt(n) for n in (30, 40)]
    plain, turned = (
        load(head, tmp_path, t, num_draft_tokens=1).generate(prompts, 30) for t in (target, rotated)
    )
    assert plain.tokens == turned.tokens
    assert (plain.stats.mean_acceptance_length > 1.4, plain.stats.notes) == (True, [])
    assert turned.stats.notes[0].startswith("acceptance has collapsed")


def small():
    return Eagle3().reduce_vocabulary([1, 4, 5, 9])


FAULTS = [  # the head, changes to its tensors and to its config, and the error
    (
        flat,
        {"midlayer.mlp.up_proj.weight": None},
        {},
        "tensor midlayer.mlp.up_proj.weight is missing",
    ),
    (Eagle1, {"fc.weight": None}, {}, "tensor fc.weight is missing"),
    (Eagle1, {}, {"bias": False}, "no use for the tensor fc.bias"),
    (Eagle3, {"mask_hidden": scales()}, {}, "no use for the tensor mask_hidden"),
    (Eagle3, {}, {"fc_norm": True}, "tensor fc_norm.0.weight is missing"),
    (Eagle3, {"norm.weight": scales(5)}, {}, r"norm.weight is \[5\], and should be \[48\]"),
    (Eagle3, {"norm.weight": scales().long()}, {}, "norm.weight is quantised"),
    (Eagle3, {}, {TAPS: [0, 1]}, r"fc.weight is \[48, 144\], and should be \[48, 96\] for 2 taps"),
    (Eagle3, {}, {TAPS: [0, 1, 3]}, "the target has no tap 3"),
    (Eagle3, {}, {TAPS: "0,1,2"}, "must be a list of integers"),
    (Eagle3, {}, {"norm_output": "false"}, "norm_output must be true or false"),
    (Eagle3, {}, {"target_hidden_size": 64}, "a hidden size of 64, and this target's is 48"),
    (Eagle3, {}, {"transformer_layer_config": None}, "has no transformer_layer_config"),
    (flat, {}, {"vocab_size": 50}, "a vocabulary of 50, and this target's is 97"),
    (flat, {}, {"model_type": "gemma2"}, "of the family 'gemma2'"),
    (flat, {}, {"partial_rotary_factor": 0.5}, "rotate only part of each head"),
    (DFlash, {}, {"num_hidden_layers": 10**9}, "a head may have 64"),
    (flat, {}, {"intermediate_size": 10**12}, "gate_proj.weight is"),
    (small, {"d2t": None}, {}, "d2t is missing"),
    (small, {"lm_head.weight": None}, {}, r"lm_head.weight is missing.*not \[4, 48\]"),
    (small, {"d2t": torch.tensor([1, 4, 5, 9])}, {}, "d2t and t2d do not name the same"),
    (small, {"d2t": torch.tensor([1, 3, 3, 96])}, {}, "d2t must hold offsets"),
    (small, {"d2t": torch.ones(4)}, {}, "d2t is torch.float32"),
    (DFlash, {"refiner.weight": scales()}, {}, "no use for the tensor refiner.weight"),
    (DFlash, {}, {"dflash_config": {"mask_token_id": 7}}, "which layers to tap; pass draft_taps"),
    (DFlash, {}, {"dflash_config": {"target_layer_ids": [0, 1]}}, "has no mask_token_id"),
    (DFlash, {}, {"dflash_config": {"mask_token_id": 97}}, "97, is not in the vocabulary"),
    (DFlash, {}, {"num_target_layers": 36}, "a target of 36 layers, not 2"),
    (
        DFlash,
        {},
        {"architectures": ["Gemma4DSparkModel"]},
        "Gemma4DSpark drafters are not supported",
    ),
    (Eagle3, {}, {"speculators_model_type": "peagle"}, "peagle drafters in the speculators layout"),
    (Eagle1, {}, {"medusa_num_heads": 4}, "Medusa drafters are not supported"),
]


@pytest.mark.parametrize(
    ("make", "tensors", "config", "message"), FAULTS, ids=[f[-1] for f in FAULTS]
)
def test_a_faulty_checkpoint_is_refused_by_name(make, tensors, config, message, tmp_path):
    head = make()
    head.tensors = {k: v for k, v in (head.tensors | tensors).items() if v is not None}
    head.config |= config
    with pytest.raises(specfx.ArgumentError, match=message):
        load(head, tmp_path)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "config.json"])
@pytest.mark.parametrize("kind", [Eagle1, Eagle3])
def test_a_truncated_file_is_named(kind, file, tmp_path):
    head = kind()
    head.save(tmp_path)
    if file.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(head.tensors, tmp_path / file)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-9])
    with pytest.raises(specfx.ArgumentError, match=f"cannot load the draft.*{file}"):
        specfx.Speculator(tiny(), tmp_path)


def test_faults_of_an_mtp_module_are_named(tmp_path):
    head, name = (
        Mtp(tiny("qwen3_moe"), tmp_path, "Qwen"),
        "mtp.layers.0.mlp.experts.5.up_proj.weight",
    )
    del head.tensors[name]
    with pytest.raises(specfx.ArgumentError, match=f"the tensor {name} is missing"):
        specfx.Speculator(head.save(tmp_path), "mtp")
    tiny().save_pretrained(tmp_path)
    with pytest.raises(specfx.ArgumentError, match="it has no MTP module"):
        specfx.Speculator(tmp_path, "mtp")
    with pytest.raises(specfx.ArgumentError, match="a target that was loaded from a checkpoint"):
        specfx.Speculator(tiny(), "mtp")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_taps": 2}, "draft_taps must be a list"),
        ({"draft_taps": [0, -1, 2]}, "no tap -1"),
        ({"draft_flags": {"norm_ouput": True}}, "did you mean 'norm_output'"),
        ({"draft_flags": {"norm_output": 1}}, "must be True or False"),
        ({"draft": "ngram", "draft_taps": [1]}, "are for EAGLE, MTP and DFlash heads"),
    ],
)
def test_bad_overrides_are_refused(settings, message, tmp_path):
    with pytest.raises(specfx.ArgumentError, match=message):
        specfx.Speculator(tiny(), **{"draft": Eagle3().save(tmp_path)} | settings)
