"""Each kind of layer state decodes as transformers does, and is as small as its layer allows."""

import copy
import itertools
import json
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers

import specfx
from specfx.decode.draft_length import FixedLength
from specfx.decode.drafters.base import Drafter, Proposal
from specfx.decode.loop import Loop
from specfx.decode.sequence import SeqState
from specfx.decode.steps import runner as runners
from specfx.decode.steps.cache import bytes_for
from specfx.decode.steps.mixers import mixers_in
from specfx.decode.steps.runner import ModelRunner
from specfx.decode.steps.states import Slots
from specfx.options import parse_options
from tests.support.cluster import on_ranks
from tests.support.families import CASES, PROMPTS, assert_decodes_right, model_of
from tests.support.models import VOCAB, noisy_copy, plain_decoding, random_prompt, slow_but_for

pytestmark = pytest.mark.usefixtures("no_grad")
# A family for each kind of state, and the op that shows it.
KINDS = {
    "qwen3_5_text": "delta_rule",
    "kimi_linear": "delta_rule",
    "nemotron_h": "selective_scan",
    "jamba": "selective_scan",
    "lfm2": "short_conv",
    "deepseek_v3": "latent_attention",
    "gpt_oss": "cached_attention",
    "glm_moe_dsa": "top_keys",
    "bloom": "cached_attention",
    "llama4_text": "cached_attention",
    "gemma4_text-shared": "cached_attention",
}
EAGER, DRAFTS = parse_options({"eager": True}), 4


class WrongAtEveryDepth(Drafter):
    """Knows the answers, and spoils each draft one token later than the last."""

    def __init__(self, texts):
        self._texts, self._depths = texts, itertools.cycle(range(DRAFTS + 1))

    def propose(self, sequences, limits, early_stop=None):
        drafts = torch.zeros(len(sequences), DRAFTS + 1, dtype=torch.int64)
        for own, sequence, limit in zip(drafts, sequences, limits, strict=True):
            own[:limit] = torch.tensor(self._texts[sequence.row][len(sequence.tokens) :][:limit])
            depth = next(self._depths)
            own[depth] = (own[depth] + 1) % VOCAB
        return Proposal(limits, drafts[:, : max(limits)])


@pytest.mark.parametrize("case", KINDS)
def test_drafts_are_undone_at_every_depth_in_an_unequal_batch(case, short_steps):
    """A wrong token that stayed in a state would show in the logits, if not in the tokens."""
    model, prompts, counts = model_of(case), [*PROMPTS, random_prompt(1)], (22, 9, 16)
    texts = [p + plain_decoding(model, p, n) for p, n in zip(prompts, counts, strict=True)]
    runner, last = ModelRunner(model, EAGER), {}

    def run(cache, rows, own_counts, tokens, keep, **rest):
        firsts = [cache.lengths[row] for row in rows]
        step = ModelRunner.run(runner, cache, rows, own_counts, tokens, keep, **rest)
        if len(keep) == len(tokens):  # no prompt is being read
            logits = step.logits.split(own_counts)
            last.update(
                {row: (at, own[0]) for row, at, own in zip(rows, firsts, logits, strict=True)}
            )
        return step

    runner.run = run
    loop = Loop(runner, WrongAtEveryDepth(texts), FixedLength(DRAFTS))
    sequences = [SeqState([*p], len(texts[at])) for at, p in enumerate(prompts)]
    list(loop.run(sequences))
    assert [sequence.tokens for sequence in sequences] == texts
    kept = loop.stats.num_accepted_by_position
    assert loop.stats.num_drafts > kept[0] > kept[1] > kept[2] > kept[3] > 0
    for row, (position, logits) in last.items():
        expected = model(torch.tensor([texts[row]]), use_cache=False).logits[0, position]
        assert (logits - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("case", ["qwen3_5_text", "mamba2"])
def test_a_hybrid_drafter_that_equals_its_target_is_always_accepted_after_any_rejection(case):
    """Its first draft of each round is replaced in every other round."""
    model = model_of(case)
    speculator = specfx.Speculator(model, copy.deepcopy(model), 3, eager=True)
    drafter, rounds, expected = speculator._pair.drafter, [], plain_decoding(model, PROMPTS[1], 20)

    def propose(sequences, limits, early_stop):
        proposal = type(drafter).propose(drafter, sequences, limits)
        done = len(sequences[0].tokens) - len(PROMPTS[1])
        assert proposal.tokens[0].tolist() == expected[done:][: limits[0]]
        rounds.append(depth := len(rounds) % 4)
        proposal.tokens[0, depth : depth + 1] = (proposal.tokens[0, depth : depth + 1] + 1) % VOCAB
        return proposal

    drafter.propose = propose
    assert speculator.generate(PROMPTS[1:], 20).tokens == [expected]
    assert set(rounds) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "case", slow_but_for(["qwen3_5_text", "nemotron_h", "gpt_oss"], "nemotron_h")
)
def test_a_seed_gives_one_text_with_any_drafter_in_bfloat16(case, new_reports):
    model = model_of(case).bfloat16()
    for name, module in model.named_modules():
        if name.endswith("mixer.gate"):  # which Nemotron-H loads in float32
            module.float()
    speculator = specfx.Speculator(model, noisy_copy(model), 3, draft_eager=True)
    drafted = speculator.generate(PROMPTS, 24, temperature=1.0, seed=1)
    speculator.num_draft_tokens = 0
    assert speculator.generate(PROMPTS, 24, temperature=1.0, seed=1).tokens == drafted.tokens
    assert 0 < drafted.stats.num_accepted_tokens < drafted.stats.num_draft_tokens
    report = new_reports()[0]
    assert (KINDS[case] in report.kernels, report.declined) == (True, ())


@pytest.mark.parametrize("case", slow_but_for([*KINDS][:8], "lfm2"))
@on_ranks(2)
def test_each_kind_of_state_is_sliced_over_two_ranks(case):
    assert_decodes_right(*CASES[case], dist.group.WORLD, eager=True)
    model = model_of(case)
    whole = ModelRunner(model, EAGER).layers
    specfx.shard(model, dist.group.WORLD)
    for before, after in zip(whole, ModelRunner(model, EAGER).layers, strict=True):
        share = bytes_for([after], [64]) / bytes_for([before], [64])
        is_latent = isinstance(before, Slots) and len(before.features) == 1
        # In Mamba, each rank logs the one key that all channels read.
        assert share == 1 if is_latent else share == 0.5 or (case == "jamba" and share < 0.55)


def cache_bytes(model_type, capacity, drafts=0, **settings):
    """Of a model at its real size, with transformers' default config."""
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return bytes_for(ModelRunner(model, EAGER).layers, [capacity], drafts)


def test_latent_attention_caches_its_latent():
    assert cache_bytes("deepseek_v3", 1000, num_hidden_layers=2) == 2 * 1000 * (512 + 64) * 2


def test_a_sliding_layers_cache_ends_one_step_past_its_window():
    slot, ring = 8 * 2 * 64 * 2, 128 + runners.MAX_STEP_TOKENS
    assert cache_bytes("gpt_oss", 100_000, num_hidden_layers=2) == (100_000 + ring) * slot
    assert cache_bytes("gpt_oss", 100, num_hidden_layers=2) == 2 * 100 * slot


def test_a_recurrent_layers_memory_grows_with_neither_the_context_nor_drafts_times_state():
    linear = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    plain = cache_bytes("qwen3_5_text", 100, **linear)
    assert cache_bytes("qwen3_5_text", 30_000, **linear) == plain
    assert plain < cache_bytes("qwen3_5_text", 100, drafts=8, **linear) < 1.35 * plain


def test_layers_that_share_keys_share_their_slots():
    spec = ModelRunner(model_of("gemma4_text-shared"), EAGER).spec
    assert (len(spec.layers), [use.layer for use in spec.uses]) == (2, [0, 1, 0, 1])


def test_a_hook_on_the_expansion_of_latents_is_followed_and_reported(new_reports):
    model = model_of("deepseek_v3")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *given: -given[2])
    speculator = specfx.Speculator(model, "ngram", 2, eager=True)
    assert speculator.generate(PROMPTS[:1], 6).tokens == [plain_decoding(model, PROMPTS[0], 6)]
    spec = speculator._pair.target.spec
    assert [use.expansion for use in spec.uses] == ["", *["kv_b_proj"] * 3]
    assert [each.what for each in spec.declined] == ["latent_attention"]


@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_hook_that_comes_later_is_followed_too_or_ends_the_answer(eager):
    model = model_of("deepseek_v3")
    speculator = specfx.Speculator(model, eager=eager)
    layers = [layer.self_attn.kv_b_proj for layer in model.model.layers]
    speculator.generate(PROMPTS[:1], 2)
    layers[0].register_forward_hook(lambda *given: -given[2])
    assert speculator.generate(PROMPTS[:1], 6).tokens == [plain_decoding(model, PROMPTS[0], 6)]
    with pytest.raises(specfx.SpecfxError, match="add it between answers"):
        speculator.generate(
            PROMPTS[:1], 6, on_chunk=lambda _: layers[1].register_forward_hook(lambda *_: None)
        )


def test_a_token_that_was_no_draft_cannot_be_undone():
    runner = ModelRunner(model_of("lfm2"), EAGER)
    cache = runner.new_cache([20], drafts=2)
    runner.run(cache, [0], [5], torch.arange(5), [4], drafts=[2])
    with pytest.raises(specfx.SpecfxError, match="not a draft"):
        cache.roll_back([0], [2])
    with pytest.raises(specfx.SpecfxError, match="only 2 draft tokens"):
        runner.run(cache, [0], [1], torch.arange(1), [0], drafts=[1])


def test_the_model_is_its_own_in_another_thread_and_after_a_step():
    model, ids = model_of("qwen3_5_text"), torch.tensor(PROMPTS[:1])
    own = mixers_in(model.modules())[0]
    own.forward = users = own.forward
    logits, seen = model(ids).logits, []
    speculator = specfx.Speculator(model, eager=True)

    def interrupt(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(torch.no_grad()(model), ids).result().logits)

    with model.model.layers[0].register_forward_hook(interrupt):
        speculator.generate(PROMPTS[1:], 1)
    assert torch.equal(seen[-1], logits)
    assert [vars(each).get("forward") for each in mixers_in(model.modules())[:2]] == [users, None]


def test_a_recurrence_with_an_unknown_argument_is_refused(monkeypatch):
    model = model_of("lfm2")

    def strided(self, conv1d, hidden_states, cache, layer_idx, stride=2, **kwargs):
        raise AssertionError

    monkeypatch.setattr(type(mixers_in(model.modules())[0]), "forward", strided)
    with pytest.raises(specfx.ArgumentError, match="causal_conv1d_forward takes `stride`"):
        specfx.Speculator(model)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gpt_oss"])
def test_a_dump_at_real_size_has_a_kernel_for_each_op(model_type, tmp_path, run):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    code, out, err = run("dump", tmp_path, "--tp", 2, "--lowering", "triton", "--json")
    assert code == 0, err
    graph, *_ = json.loads(out)["graphs"]
    assert KINDS[model_type] in graph["kernels"]
    assert not [each for each in graph["declined"] if "runs its reference" in each["reason"]]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "kernel"), [("bloom", "cached_attention"), ("hy_v4", "top_keys")])
def test_scores_that_a_model_computes_by_hand_reach_the_kernels(case, kernel, new_reports):
    assert_decodes_right(*CASES[case])
    assert new_reports()[0].kernels[kernel] == {"bloom": 4, "hy_v4": 2}[case]


def test_an_indexer_keeps_one_short_key_for_each_token():
    assert cache_bytes("deepseek_v32", 1000, num_hidden_layers=2) == 2 * 1000 * (576 + 128) * 2


def test_a_bias_that_is_not_alibi_is_refused():
    model = model_of("bloom")

    def squared(_, args, given):
        return args, given | {"alibi": given["alibi"] ** 2}

    model.transformer.h[2].register_forward_pre_hook(squared, with_kwargs=True)
    with pytest.raises(specfx.ArgumentError, match="a bias to its attention that is not ALiBi"):
        specfx.Speculator(model, eager=True)


def test_an_indexer_that_scores_otherwise_is_refused(monkeypatch):
    model = model_of("deepseek_v32")
    source = sys.modules[type(model).__module__]
    with monkeypatch.context() as patch:
        patch.setattr(source, "F", SimpleNamespace(relu=torch.tanh))
        with pytest.raises(specfx.ArgumentError, match=r"cannot follow .*tanh"):
            specfx.Speculator(model, eager=True)
    everything = lambda *_, **given: torch.zeros(1, 1, *[given["kv_length"]] * 2)  # noqa: E731
    monkeypatch.setattr(source, "build_attention_mask_from_topk", everything)
    with pytest.raises(specfx.ArgumentError, match="a mask beside the keys that its indexer picks"):
        specfx.Speculator(model, eager=True)


@pytest.mark.sweep
@pytest.mark.parametrize("case", ["bamba", "qwen3_5_text"])
@on_ranks(2)
def test_a_hybrid_runs_sequence_parallel_whether_its_recurrences_are_sliced_or_whole(case):
    options = {"sp_min_tokens": 2, "on_error": "raise"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "specfx has no rule to slice")
        assert_decodes_right(*CASES[case], dist.group.WORLD, **options)
    report = next(each for each in reversed(specfx.reports()) if each.calls["sequence_parallel"])
    assert "short_conv" in report.kernels
