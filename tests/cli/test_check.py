"""`specfx check` names each fault that is planted, and finds none without."""

import json
import re
import shutil
from dataclasses import replace
from unittest import mock

import founding_bug
import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from specfx.cli.check import correctness
from specfx.cli.check.reference import Reference
from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.lowering.cpu import kernels
from specfx.passes.recognise import RULES
from tests.support.checks import check, faults_of
from tests.support.cluster import on_ranks
from tests.support.families import tiny_model
from tests.support.models import (
    FAMILIES,
    MIXTURES,
    byte_tokenizer,
    noisy_copy,
    sweep_of,
    tiny,
)

_HYBRID = ["linear_attention", "full_attention"]


@pytest.mark.parametrize("family", sweep_of([*FAMILIES, *MIXTURES], "llama"))
def test_a_right_model_passes_every_stage(family):
    results = check(tiny(family, torch.bfloat16), "ngram")
    stages = ["traced", "recognise", "in_place", "lower"]
    assert faults_of(results) == {}
    assert [each.topic for each in results.correctness] == [
        *(f"target: {s}" for s in stages),
        "tokens",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_recurrent_state_is_put_back_before_each_stage_runs(is_wrong):
    right = kernels.KERNELS[ops.delta_rule]

    def emit(out, query, key, **rest):
        return right.emit(out, query=key, key=query, **rest)

    model = tiny_model("qwen3_5_text", num_hidden_layers=2, layer_types=_HYBRID)
    planted = {ops.delta_rule: replace(right, emit=emit)} if is_wrong else {}
    with mock.patch.dict(kernels.KERNELS, planted):
        faults = faults_of(check(model, "ngram"))
    assert list(faults) == (["target: lower", "tokens"] if is_wrong else [])
    assert not is_wrong or faults["target: lower"].startswith("delta_rule in layer 0")


def test_the_sample_prompts_are_cut_to_a_short_context():
    model = tiny(vocab_size=256, max_position_embeddings=32)
    results = check(model, "ngram", prompts=[], tokenizer=byte_tokenizer(), eager=True)
    assert faults_of(results) == {}
    assert results.correctness[-1].text == "all 48 are those that eager mode picks"


def test_a_wrong_rule_is_named_with_its_op_and_layer():
    right, seen = RULES["gated_mlp"], []

    def wrong(node):
        if (found := right(node)) is not None and not seen:  # rules start from the last layer
            seen.append(found.update_arg(5, "relu"))
        return found

    with mock.patch.dict(RULES, gated_mlp=wrong):
        faults = faults_of(check(tiny()))
    assert list(faults) == ["target: recognise", "tokens"]
    assert re.match(
        r"gated_mlp in layer 1 \(.*modeling_llama.py:\d+\) is off", faults["target: recognise"]
    )
    assert faults["tokens"].endswith("a bug")


def test_a_rule_that_gives_nan_is_named_too():
    right = RULES["rms_norm"]

    def wrong(node):
        if (found := right(node)) is not None:
            found.update_arg(2, -1e9)
        return found

    with mock.patch.dict(RULES, rms_norm=wrong):
        faults = faults_of(check(tiny(num_hidden_layers=1)))
    assert faults["target: recognise"].startswith("rms_norm in layer 0")
    assert faults["tokens"].endswith("Eager mode's are finite")


@pytest.mark.parametrize("count", [1, 26])  # the longer text, but for its last step
def test_a_kernel_that_is_wrong_for_one_token_count_is_named(count):
    right = kernels.KERNELS[ops.rope]

    def emit(out, x, cos, sin):
        return right.emit(out, x, *((sin, cos) if x.shape[1] == count else (cos, sin)))

    with mock.patch.dict(kernels.KERNELS, {ops.rope: replace(right, emit=emit)}):
        faults = faults_of(check(tiny(num_hidden_layers=1)))
    assert re.match(rf"rope in layer 0 .* in a step of {count} tokens?;", faults["target: lower"])


def test_a_fault_in_the_cache_shows_against_eager_mode():
    with mock.patch("specfx.decode.steps.probe.reach_of", return_value=(3, False, 0)):
        faults = faults_of(check(tiny("mistral", num_hidden_layers=1)))
    assert "from eager mode's" in faults["target: traced"]


@pytest.mark.slow
@on_ranks(2)
def test_a_wrong_shard_on_one_rank_is_named_on_all():
    settings = {"mesh": dist.group.WORLD, "tokens": 6}
    results = check(tiny("qwen3_moe", num_hidden_layers=1), **settings)
    assert faults_of(results) == {}
    topics = {each.topic.removeprefix("target: ") for each in results.correctness}
    assert {"expert_parallel.all_gather", "sequence parallel on and off"} <= topics

    right = collectives.transport_for

    def rolling(tensor, group):
        own = right(tensor, group)
        return own._replace(
            reduce_scatter=lambda *a: own.reduce_scatter(*a).roll(dist.get_rank(), 0)
        )

    with mock.patch.object(collectives, "transport_for", rolling):
        faults = faults_of(check(tiny(num_hidden_layers=1), **settings))
    assert list(faults) == ["target: sequence_parallel"]
    assert faults["target: sequence_parallel"].startswith("reduce_scatter (")


@pytest.mark.parametrize(("dtype", "verdict"), [(torch.bfloat16, "note"), (torch.float32, "fault")])
def test_the_same_margin_is_a_near_tie_in_bfloat16_and_a_bug_in_float32(dtype, verdict):
    logits = torch.randn(3, 50).to(dtype)
    logits[:, :2] = torch.tensor([16.125, 16.0])
    found = correctness.check_tokens([[0, 0, 0], [0, 0, 1]], [Reference(logits)] * 2, False, True)
    assert found.verdict == verdict
    assert "at token 3 of answer 2 it prefers another by 0.125" in found.text


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    founding_bug.train_pair(folder := tmp_path_factory.mktemp("pair"))
    return folder


def faults_with(trained, folder, damage=lambda config, tensors: None, **settings):
    head = shutil.copytree(trained / "head", folder / "head")
    config = json.loads((head / "config.json").read_text())
    tensors = safetensors.torch.load((head / "model.safetensors").read_bytes())
    damage(config, tensors)
    (head / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, head / "model.safetensors")
    torch.manual_seed(1)
    prompts = founding_bug.sentences(8, 8).tolist()
    return faults_of(check(trained / "target", head, prompts, 20, **{"eager": True, **settings}))


def taps_too_high(config, _):
    config["eagle_aux_hidden_state_layer_ids"] = [1, 2, 2]


def wrong_norm(config, _):
    config["norm_before_residual"] = True


def tied_to_its_embedding(config, tensors):
    config["tie_word_embeddings"] = True
    del tensors["lm_head.weight"]


def untrained_embedding(_, tensors):
    tensors["embed_tokens.weight"].normal_(std=0.02)


def never_loaded(_, tensors):
    tensors["fc.weight"].zero_()


def shifted_map(_, tensors):
    tensors["d2t"] = torch.arange(32).roll(1) - torch.arange(32)


def few_tokens(config, tensors):
    config["draft_vocab_size"] = 8
    tensors.update({name: tensors[name][:8] for name in ("d2t", "lm_head.weight")})
    del tensors["t2d"]


def short_context(config, _):
    config["transformer_layer_config"]["max_position_embeddings"] = 8


def another_target(_, tensors):
    for name in tensors:
        if "proj" in name or name == "fc.weight":
            tensors[name].normal_()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "topic", "words"),
    [
        (taps_too_high, "taps", "--draft-taps 0,1,"),
        (wrong_norm, "flags", "--draft-flag norm_before_residual=false"),
        (tied_to_its_embedding, "sharing", "tie_word_embeddings"),
        (untrained_embedding, "sharing", "the target's embedding in place of the head's own"),
        (never_loaded, "weights", "fc.weight is all zeros"),
        (shifted_map, "vocabulary", "check its d2t"),
        (few_tokens, "vocabulary", "8 tokens hold only"),
        (short_context, "context", "prompt 1 alone has 8; --draft-max-len"),
        (another_target, "fit", "was it trained for this target?"),
    ],
)
def test_each_cause_in_a_head_is_named(trained, tmp_path, damage, topic, words):
    faults = faults_with(trained, tmp_path, damage)
    assert (list(faults), words in faults.get(topic, "")) == ([topic], True), faults


@pytest.mark.slow
def test_a_right_head_has_no_fault_compiled(trained, tmp_path):
    assert faults_with(trained, tmp_path, eager=False) == {}


def test_a_small_model_with_other_ids_and_no_tokenizer():
    target = tiny(num_hidden_layers=1, vocab_size=12)
    draft = noisy_copy(target, 0)
    draft.lm_head.weight.data = draft.lm_head.weight.data.roll(1, 0)
    faults = faults_of(check(target, draft, [[1, 2, 3], [7, 5]], 40, eager=True))
    assert "check its tokenizer" in faults["vocabulary"]


def test_the_command_exits_with_1_on_a_fault_and_still_checks_the_target(run, tmp_path):
    request = "--prompt", "hello", "--max-new-tokens", 6, "--option", "eager=true"
    code, out, err = run("check", "target", "--draft", "ngram", *request)
    assert (code, out.splitlines()[-1], "Decoding..." in err) == (0, "No faults.", True)

    tiny(vocab_size=256).save_pretrained(tmp_path)
    byte_tokenizer(reverse=True).save_pretrained(tmp_path)
    code, out, _ = run("check", "target", "--draft", tmp_path, *request, "--json")
    document = json.loads(out)
    assert (code, document["format_version"], document["num_faults"]) == (1, 1, 1)
    assert "another tokenizer" in document["acceptance"][0]["text"]
    assert document["correctness"][-1]["verdict"] == "ok"


def test_only_speed_leaves_out_the_stages_and_the_causes(run):
    flags = "check", "target", "--only-speed", "--prompt", "Hi", "--max-new-tokens", 12, "--json"
    found = json.loads(run(*flags, "--draft", "draft")[1])
    assert (found["correctness"], found["num_drafts"] > 0) == ([], True)
    assert [each["topic"] for each in found["acceptance"]] == ["context", "cost"]
    assert "--only-speed needs a --draft" in run(*flags)[2]
