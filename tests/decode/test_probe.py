"""A model gives transformers' tokens or is refused, whatever it asks of positions or its cache."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import specfx
from tests.support.families import tiny_model
from tests.support.models import VOCAB, noisy_copy, plain_decoding, random_prompt, tiny

PROMPTS = [random_prompt(40), random_prompt(3)]
FAR = 200  # beyond every prompt here, and within the context


def llama4(**overrides):
    return tiny_model(
        "llama4_text",
        attention_chunk_size=None,
        no_rope_layers=[1, 0, 1, 1],
        layer_types=["full_attention"] * 4,
        attn_scale=2.0,
        **overrides,
    )


@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_layer_that_takes_its_position_from_the_cache_gets_the_true_one(eager):
    model = llama4()
    expected = [plain_decoding(model, prompt, 12) for prompt in PROMPTS]
    assert expected[0] != plain_decoding(llama4(attn_temperature_tuning=False), PROMPTS[0], 12)
    speculator = specfx.Speculator(model, noisy_copy(model), 3, eager=eager, draft_eager=True)
    assert speculator.generate(PROMPTS, 12).tokens == expected


def scaled_when(is_far, dtype=torch.float32):
    """A Llama whose last layer scales its input, where `is_far` says so of the call's arguments."""
    model, scale = tiny(dtype=dtype), []

    def note(_, args, kwargs):
        scale[:] = [1 + 0.25 * torch.as_tensor(is_far(**kwargs)).reshape(-1, 1).to(dtype)]

    model.model.register_forward_pre_hook(note, with_kwargs=True)
    model.model.layers[1].register_forward_pre_hook(lambda _, args: (args[0] + scale[0] - 1,))
    return model


def cache_in(kwargs):
    return kwargs["cache" if "cache" in kwargs else "past_key_values"]


STATE = "passes state between tokens"
ASKS = {
    "the mask's length": (lambda attention_mask, **_: attention_mask.shape[1] > FAR, STATE),
    "the mask's sum": (lambda attention_mask, **_: attention_mask.sum() > FAR, STATE),
    "the step's last position": (lambda position_ids, **_: position_ids.max() > FAR, STATE),
    "the step's first position": (lambda position_ids, **_: position_ids[0, 0] > FAR, STATE),
    "the step's size": (lambda input_ids, **_: input_ids.shape[1] > 1, STATE),
    "the other tokens": (lambda input_ids, **_: input_ids.sum() % 2, STATE),
    "the mask's offset": (lambda **given: cache_in(given).get_query_offset(0) > FAR, STATE),
    "the cache's layers": (lambda **given: len(cache_in(given)) > 0, STATE),
    "one length": (lambda **given: int(cache_in(given).get_seq_length()) > FAR, "does not run"),
    "the cached keys": (lambda **given: cache_in(given).layers[0].keys is None, "keeps more"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("asked", ASKS)
def test_what_a_packed_step_cannot_answer_truly_is_refused(asked, dtype):
    is_far, cause = ASKS[asked]
    with pytest.raises(specfx.ArgumentError, match=f"LlamaForCausalLM is not supported.*{cause}"):
        specfx.Speculator(scaled_when(is_far, dtype))


def test_a_refusal_under_an_old_transformers_names_its_version(monkeypatch):
    model = scaled_when(ASKS["the cached keys"][0], torch.float32)
    monkeypatch.setattr(transformers, "__version__", "5.16.1")
    with pytest.raises(specfx.ArgumentError, match=r"upgrade transformers from 5\.16\.1"):
        specfx.Speculator(model)


def test_a_tokens_own_position_may_be_used_in_any_way():
    model = scaled_when(lambda position_ids, **_: position_ids > 20)
    tokens = specfx.Speculator(model, "ngram", 3, eager=True).generate(PROMPTS, 24).tokens
    assert tokens == [plain_decoding(model, prompt, 24) for prompt in PROMPTS]


@pytest.mark.parametrize("seed", range(3))
def test_rounding_in_a_deep_mixture_is_no_reason_to_refuse_it(seed):
    model = tiny("mixtral", torch.bfloat16, seed, num_hidden_layers=12, hidden_size=128)
    assert specfx.Speculator(model, eager=True).generate([[1]], 1).tokens[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wide_model_that_mixes_only_its_last_features_is_refused(dtype):
    def mix(_, __, out):
        return torch.cat([out[..., :-40], out[..., -40:].cumsum(1)], -1)

    model = tiny(dtype=dtype, hidden_size=264, intermediate_size=300)
    specfx.Speculator(model, eager=True)
    model.model.layers[0].mlp.up_proj.register_forward_hook(mix)
    with pytest.raises(specfx.ArgumentError, match=STATE):
        specfx.Speculator(model, eager=True)


def test_an_unknown_setting_of_attention_is_refused():
    model = tiny()
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"dilation": 2}), with_kwargs=True
    )
    with pytest.raises(specfx.ArgumentError, match="its attention takes `dilation`"):
        specfx.Speculator(model)


def test_an_attention_function_that_does_more_than_it_is_told_is_refused(monkeypatch):
    plain = modeling_llama.eager_attention_forward

    def damped(*args, **kwargs):
        return 0.9 * plain(*args, **kwargs)[0], None

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", damped)
    with pytest.raises(specfx.ArgumentError, match="not plain softmax attention"):
        specfx.Speculator(tiny())


def test_the_context_ends_at_a_window_that_only_transformers_cache_applies():
    model = tiny(sliding_window=16)  # a Llama's mask ignores it
    speculator = specfx.Speculator(model, "ngram", 3, eager=True)
    with pytest.warns(specfx.SpecfxWarning, match=r"16 tokens \(then transformers' cache drops"):
        assert speculator.generate(PROMPTS[1:], 30).tokens == [
            plain_decoding(model, PROMPTS[1], 13)
        ]


def test_a_request_whose_logits_are_nan_ends_alone():
    model, good = tiny(), random_prompt(5)
    bad = plain_decoding(model, PROMPTS[1], 4)
    expected = plain_decoding(model, good, 6)
    assert bad[-1] not in (*good, *expected, *PROMPTS[1], *bad[:-1])
    with torch.no_grad():
        model.model.embed_tokens.weight[bad[-1]] = torch.nan
    for draft in (None, tiny()):
        with pytest.warns(specfx.SpecfxWarning, match="after 7 tokens have a NaN"):
            out = specfx.Speculator(model, draft, 4, eager=True).generate([PROMPTS[1], good], 6)
        assert (out.tokens, out.finish_reasons) == ([bad, expected], ["error", "length"])


def test_models_of_one_config_decode_in_threads():
    config = tiny().config
    models = [transformers.LlamaForCausalLM(config).eval() for _ in range(2)]
    expected = [plain_decoding(model, PROMPTS[1], 8) for model in models]
    speculators = [specfx.Speculator(model, eager=True) for model in models]
    both_in_a_step = threading.Barrier(2, timeout=60)

    def wait(*_):
        both_in_a_step.wait()

    hooks = [model.model.norm.register_forward_hook(wait) for model in models]
    with ThreadPoolExecutor(2) as pool:
        outs = pool.map(lambda each: each.generate(PROMPTS[1:], 8).tokens[0], speculators)
        assert list(outs) == expected
    for hook in hooks:
        hook.remove()
    assert (type(config), config._attn_implementation) == (transformers.LlamaConfig, "sdpa")
    assert [plain_decoding(model, PROMPTS[1], 8) for model in models] == expected


def test_another_thread_uses_the_model_in_the_middle_of_a_step():
    model, ids = tiny(), torch.randint(VOCAB, (1, 9))
    expected, logits = plain_decoding(model, PROMPTS[1], 2), model(ids).logits
    speculator, seen = specfx.Speculator(model, eager=True), []

    def elsewhere():
        assert torch.equal(model(ids).logits, logits)
        assert model.config.to_dict() == tiny().config.to_dict()
        return copy.deepcopy(model.config), pickle.loads(pickle.dumps(model.config))

    def interrupt(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                seen.extend(pool.submit(elsewhere).result())

    model.model.layers[0].register_forward_hook(interrupt)
    assert speculator.generate(PROMPTS[1:], 2).tokens == [expected]
    assert {(type(c), c._attn_implementation) for c in seen} == {(transformers.LlamaConfig, "sdpa")}
