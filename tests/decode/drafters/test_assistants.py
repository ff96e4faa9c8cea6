"""Gemma 4's assistants, against transformers' own class on checkpoints that it wrote."""

import copy
import tempfile
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

import specfx
from specfx.decode.steps import runner
from tests.support.checks import check
from tests.support.cluster import on_ranks
from tests.support.families import THRESHOLD, tiny_config, tiny_model
from tests.support.heads import assert_same_logits
from tests.support.models import VOCAB, perturbed, plain_decoding, random_prompt

pytestmark = pytest.mark.usefixtures("no_grad")
PROMPTS = [random_prompt(3 * THRESHOLD), random_prompt(2)]
KINDS = ["sliding_attention", "full_attention"]
SHARING = {"layer_types": KINDS * 2, "num_kv_shared_layers": 2, "global_head_dim": 32}
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 3}
WHOLE_CLUSTERS = VOCAB // 8 * 8


def pair_of(folder, layers=(), **settings):
    target = tiny_model("gemma4_text", vocab_size=WHOLE_CLUSTERS, **SHARING)
    own = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "hidden_size": 32}
    own |= SHARING | {"num_hidden_layers": 2, "layer_types": KINDS, "vocab_size": WHOLE_CLUSTERS}
    config = transformers.Gemma4AssistantConfig(
        text_config=tiny_config("gemma4_text", **own | dict(layers)),
        backbone_hidden_size=target.config.hidden_size,
        **settings,
    )
    assistant = perturbed(transformers.Gemma4AssistantForCausalLM(config).eval())
    assistant.set_attn_implementation("eager")
    if assistant.masked_embedding:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(WHOLE_CLUSTERS))
    with mock.patch.object(dist, "is_initialized", return_value=False):  # or only one rank saves
        assistant.save_pretrained(folder)
    return target, assistant


def logits_by_transformers(target, assistant, tokens, steps):
    """As its generation calls the assistant after a prompt."""
    wanted = {"output_hidden_states": True, "return_shared_kv_states": True}
    out = target(torch.tensor([tokens[:-1]]), **wanted)
    state, token, logits = out.hidden_states[-1][:, -1:], torch.tensor([tokens[-1:]]), []
    for _ in range(steps):
        step = assistant(
            inputs_embeds=torch.cat([target.get_input_embeddings()(token), state], -1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=out.shared_kv_states,
        )
        state, token = step.last_hidden_state, step.logits.argmax(-1)
        logits.append(step.logits[0])
    return torch.cat(logits).double()


def assert_drafts_right(target, assistant, speculator):
    drafter, rounds = speculator._pair.drafter, []
    propose = drafter.propose

    def recording(sequences, limits, early_stop=None):
        proposal = propose(sequences, limits, early_stop)
        drafting = [[*s.tokens] for s, limit in zip(sequences, limits, strict=True) if limit]
        rounds.extend(zip(drafting, proposal.logits[0].clone(), strict=True))
        return proposal

    prompts = [[token % WHOLE_CLUSTERS for token in prompt] for prompt in PROMPTS]
    with mock.patch.object(drafter, "propose", recording):
        tokens = speculator.generate(prompts, [7, 4]).tokens
    assert tokens == [plain_decoding(target, p, n) for p, n in zip(prompts, (7, 4), strict=True)]
    for text, logits in rounds[-3:]:
        assert_same_logits(logits[None], logits_by_transformers(target, assistant, text, 1))
    for prompt in prompts:
        expected = logits_by_transformers(target, assistant, prompt, 3)
        assert_same_logits(speculator.draft_logits(prompt), expected)


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False}, CLUSTERS], ids=str)
def test_drafts_are_transformers_own(settings, tmp_path):
    target, assistant = pair_of(tmp_path, **settings)
    speculator = specfx.Speculator(copy.deepcopy(target), tmp_path, 3, eager=True)
    assert speculator.wiring.kind == "assistant"
    assert_drafts_right(target, assistant, speculator)


def test_it_follows_the_target_round_its_ring(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MAX_STEP_TOKENS", 5)
    monkeypatch.setattr(runner, "MAX_DRAFT_TOKENS", 4)
    target, assistant = pair_of(tmp_path)
    speculator = specfx.Speculator(copy.deepcopy(target), tmp_path, 3, eager=True)
    assert 0 < speculator._pair.target.layers[0].ring < len(PROMPTS[0])
    assert_drafts_right(target, assistant, speculator)


@pytest.mark.slow
def test_compiled_it_is_one_graph_that_check_passes(tmp_path, new_reports):
    target, assistant = pair_of(tmp_path, **CLUSTERS)
    options = {"eager": False, "on_error": "raise"}
    speculator = specfx.Speculator(
        copy.deepcopy(target), tmp_path, 3, eager=True, draft_options=options
    )
    assert_drafts_right(target, assistant, speculator)
    (report,) = new_reports()
    assert report.kernels["cached_attention"] == 2
    results = check(target, tmp_path, eager=True, draft_options=options)
    assert not [each for each in results.correctness if each.verdict == "fault"]


@on_ranks(2)
def test_it_is_sharded_as_its_target_is():
    for settings in ({}, CLUSTERS):
        with tempfile.TemporaryDirectory() as folder:
            target, assistant = pair_of(folder, **settings)
            sharded = {"mesh": dist.group.WORLD, "eager": True}
            with pytest.warns(specfx.SpecfxWarning, match="no rule to slice"):
                speculator = specfx.Speculator(copy.deepcopy(target), folder, 3, **sharded)
            assert_drafts_right(target, assistant, speculator)
            with pytest.raises(specfx.SpecfxError, match="be sharded as the target is"):
                specfx.Speculator(speculator._pair.target.model, folder, draft_tp=1, **sharded)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [({"sliding_window": 5}, "a window of 5"), ({"global_head_dim": 16}, "of 16 features")],
)
def test_one_for_another_target_is_refused(layers, cause, tmp_path):
    target, _ = pair_of(tmp_path, layers)
    with pytest.raises(specfx.ArgumentError, match=cause):
        specfx.Speculator(target, tmp_path, eager=True)


def test_a_damaged_order_of_tokens_is_refused(tmp_path):
    target, _ = pair_of(tmp_path, **CLUSTERS)
    tensors = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    tensors["masked_embedding.token_ordering"][3] = WHOLE_CLUSTERS
    safetensors.torch.save_file({name: each.clone() for name, each in tensors.items()}, file)
    with pytest.raises(specfx.ArgumentError, match="token_ordering holds ids outside"):
        specfx.Speculator(target, tmp_path, eager=True)
