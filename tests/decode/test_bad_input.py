"""What a Speculator refuses, and the words it uses."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers

import specfx
from tests.support.families import tiny_model
from tests.support.models import byte_tokenizer, tiny


@pytest.fixture(scope="module")
def speculator(checkpoints):
    return specfx.Speculator(checkpoints / "target")


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([""], {}, "the prompt is empty"),
        ([""], {"chat": True}, "the prompt is empty"),
        (["a", []], {}, "prompt 2 of 2 is empty"),
        ([], {}, "there are no prompts"),
        (None, {}, "prompts must be a list"),
        ([1, 2], {}, "prompt 1 of 2 is of type int"),
        ([[1, 256]], {}, "token id 256, outside the range 0 to 255"),
        ([[-1]], {}, "token id -1"),
        ([[1.0]], {}, "1.0, which is not a token id"),
        ([[1] * 256], {}, "256 tokens, which leaves no room in the target's context of 256"),
        (["x" * 50_000_000], {}, "50000000 characters"),
        (["a\udc80"], {}, "not valid Unicode at character 2"),
        ([[{"content": "hi"}]], {}, 'without a "role"'),
        (["a"] * (2**18 + 1), {}, "more prompts than the limit of 262,144"),
        ([range(10**12)], {}, "more tokens than the limit of 2,097,152"),
        ([[{"role": "user", "content": "a"}] * 10**5], {}, "more values than the limit"),
        (["a"], {"tools": [{"name": "f"}]}, "has tools, so it must be a chat"),
        (["a"], {"tools": [{"name": "f"}], "chat": True}, "chat template takes none"),
        (["a"], {"chat_template_kwargs": {"tokenize": 1}, "chat": True}, "'tokenize' in chat_t"),
        (["a"], {"max_new_tokens": [1, 2]}, "one for each of the 1 prompts, not 2"),
        (["a", "b"], {"top_p": [1, 2]}, r"top_p must be .* \(prompt 2 of 2\)"),
        (["a"], {"max_new_tokens": -1}, "max_new_tokens must be an integer of at least 0"),
        (["a"], {"eos_token_id": 999}, "eos_token_id must be an integer from 0 to 255"),
        (["a"], {"temperature": -0.7}, "temperature must be finite and at least 0"),
        (["a"], {"top_p": 1.5}, "top_p must be from 0 to 1"),
        (["a"], {"top_k": 2.5}, "top_k must be an integer"),
        (["a"], {"seed": [1, 2]}, "one for each of the 1 prompts, not 2"),
        (["a"], {"repetition_penalty": 0}, "finite and above 0"),
        (["a"], {"logit_bias": {256: 1}}, "256, which is not one of the target's ids"),
        (["a"], {"logit_bias": {3: float("nan")}}, "bias of token 3"),
        (["a"], {"logit_bias": dict.fromkeys(range(256), -float("inf"))}, "bans every token"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_before_compiling(
    speculator, prompts, settings, message, new_reports
):
    with pytest.raises(specfx.ArgumentError, match=message):
        speculator.generate(prompts, **settings)
    assert not new_reports()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_draft_token": 3}, "did you mean 'num_draft_tokens'"),
        ({"draft_options": {"lowring": "cpu"}}, "did you mean 'lowering'"),
        ({"num_draft_tokens": -1}, "from 0 to 64, not -1"),
        ({"num_draft_tokens": "many"}, "not 'many'"),
        ({"role": "draft"}, "sets each model's role itself"),
        ({"dtype": "bfloat"}, "did you mean 'bfloat16'"),
        ({"dtype": "bfloat16"}, "convert it first"),
        ({"device": "abacus"}, "device 'abacus' cannot be used"),
        ({"device": "meta"}, "device 'meta' cannot be used"),
        ({"draft": "n-gram"}, 'did you mean the drafter "ngram"'),
        ({"draft": 5}, "the draft must be a transformers model or its name, not int"),
        ({"draft": "/no/such/model"}, "draft model '/no/such/model': there is no such folder"),
    ],
)
def test_bad_arguments(settings, message):
    with pytest.raises(specfx.ArgumentError, match=message):
        specfx.Speculator(tiny(), **settings)


def test_a_cache_beyond_all_memory():
    speculator = specfx.Speculator(tiny(max_position_embeddings=10**15, head_dim=2**15), eager=True)
    with pytest.raises(specfx.ArgumentError, match="no memory for a cache"):
        speculator.generate([[1] * 2**21])


def test_max_new_tokens_may_be_anything_where_the_context_bounds_it():
    with pytest.warns(specfx.SpecfxWarning, match="context of 8"):
        out = specfx.Speculator(tiny(max_position_embeddings=8), eager=True).generate([[1]], 10**30)
    assert len(out.tokens[0]) == 7
    with pytest.raises(specfx.ArgumentError, match="above the limit of 16,777,216"):
        specfx.Speculator(tiny(max_position_embeddings=10**30)).generate([[1]], 10**30)


def test_a_text_far_past_the_context_is_not_tokenized_whole():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<a long token>"])
    speculator = specfx.Speculator(tiny(max_position_embeddings=2**16), tokenizer=tokenizer)
    with pytest.raises(specfx.ArgumentError, match=r"has over 13\d{4} tokens, which leaves no"):
        speculator.generate(["x" * 2**19])


def test_text_needs_a_tokenizer():
    with pytest.raises(specfx.ArgumentError, match="has no tokenizer"):
        specfx.Speculator(tiny()).generate(["hello"])


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints / "draft", tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen2", "num_hidden_layers": 10**9}, "layers is 1000000000, .* 1024"),
        ({"text_config": {"n_layer": 2000}}, "n_layer is 2000"),
        ({"num_local_experts": 10**6}, "the limit is 65536"),
        ({"num_labels": 10**9}, "the limit is 65536"),
        ({"intermediate_size": [8, 10**9]}, "the limit is 1048576"),
        ({"vocab_size": 10**9}, "the limit is 16777216"),
        ({"vocab_size": 2**24, "hidden_size": 2**12}, "describes 137,.* parameters, and its weig"),
        ({"note": "x" * 2**23}, "limit of 8 MiB"),
        ({"note": json.loads("[" * 70 + "1" + "]" * 70)}, "limit of 64 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_config_past_a_limit(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(specfx.ArgumentError, match=message):
        specfx.Speculator(folder)


def test_a_config_that_is_not_json_is_blamed_with_its_line(folder):
    (folder / "config.json").write_text('{"model_type": "llama",\n}')
    with pytest.raises(specfx.ArgumentError, match=r"not a valid JSON file: .* line [12] column"):
        specfx.Speculator(folder)


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_a_tokenizer_without_its_vocabulary(checkpoints, folder, kind):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    with pytest.raises(specfx.ArgumentError, match=r"it has no tokenizer\.json"):
        specfx.Speculator(folder)
    with pytest.warns(specfx.SpecfxWarning, match="Only token ids will work"):
        assert not specfx.Speculator(tiny(name_or_path=str(folder))).tokenizer
    assert specfx.Speculator(checkpoints / "target", folder).draft_model


@pytest.mark.parametrize("empty", ["", "#version: 0.2\n"])
def test_a_tokenizer_without_its_merges(folder, empty):
    def load(tokens, merges):
        (folder / "vocab.json").write_text(json.dumps({t: i for i, t in enumerate(tokens)}))
        (folder / "merges.txt").write_text(merges)
        return specfx.Speculator(folder).tokenizer

    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert load(["a", "b", "ab"], f"{empty}a b\n").encode("ab") == [2]
    assert load(["a", "b"], empty).encode("ab") == [0, 1]
    with pytest.raises(specfx.ArgumentError, match=r"its merges\.txt is empty"):
        load(["a", "b", "ab"], empty)


def test_an_empty_tokenizer_that_was_given_or_saved(folder):
    empty = transformers.LlamaTokenizer()
    with pytest.raises(specfx.ArgumentError, match="the tokenizer is empty"):
        specfx.Speculator(tiny(), tokenizer=empty).generate(["hello"])
    empty.save_pretrained(folder)
    with pytest.raises(specfx.ArgumentError, match="its vocabulary is empty"):
        specfx.Speculator(folder)


def test_a_drafter_with_another_tokenizer_of_the_same_size(checkpoints, folder):
    byte_tokenizer(reverse=True).save_pretrained(folder)
    (folder / "model.safetensors").unlink()  # refused before the weights are wanted
    with pytest.raises(specfx.ArgumentError, match="another tokenizer: id 0 is"):
        specfx.Speculator(checkpoints / "target", folder)


def test_a_drafter_with_another_vocabulary_and_no_tokenizer():
    with pytest.raises(specfx.ArgumentError, match="has 50 tokens and the target's 97"):
        specfx.Speculator(tiny(), tiny(vocab_size=50))


@pytest.mark.parametrize("replacement", [None, torch.ones(3)])
def test_a_missing_or_misshapen_weight_is_named(folder, replacement):
    weights = safetensors.torch.load_file(folder / "model.safetensors") | {
        "model.norm.weight": replacement
    }
    kept = {name: weight.clone() for name, weight in weights.items() if weight is not None}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    with pytest.raises(specfx.ArgumentError, match=r"misshapen weights: model\.norm\.weight"):
        specfx.Speculator(folder)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
)
def test_a_truncated_file(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    with pytest.raises(specfx.ArgumentError, match="cannot load the target"):
        specfx.Speculator(folder)


def test_a_checkpoints_own_code_does_not_run(folder):
    marker = folder / "ran"
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(specfx.ArgumentError, match="--trust-remote-code"):
        specfx.Speculator(folder)
    assert not marker.exists()


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o700, True)


def test_a_pickle_loads_if_it_holds_only_tensors_and_never_runs(folder):
    weights = {
        k: v.clone() for k, v in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    expected = specfx.Speculator(folder, eager=True).generate(["hi"], 4).tokens
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    assert specfx.Speculator(folder, eager=True).generate(["hi"], 4).tokens == expected

    marker = folder / "ran"
    torch.save(weights | {"extra": MakesFolder(marker)}, folder / "pytorch_model.bin")
    with pytest.raises(specfx.ArgumentError, match="specfx never runs"):
        specfx.Speculator(folder)
    assert not marker.exists()


def with_token_shift():
    model = tiny()
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out + out.roll(1, dims=1))
    return model


def t5():
    config = transformers.T5Config(
        vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    return transformers.T5ForConditionalGeneration(config)


UNSUPPORTED = {
    "RwkvForCausalLM .* cannot be rolled back": lambda: tiny("rwkv"),
    "MiniMaxForCausalLM is not supported": lambda: tiny_model("minimax"),
    "DeepseekV4ForCausalLM .* compresses groups": lambda: tiny_model("deepseek_v4"),
    "LlamaForCausalLM .* passes state between tokens": with_token_shift,
    "GPTNeoForCausalLM .* attention by hand": lambda: tiny_model("gpt_neo"),
    "FalconForCausalLM is not supported": lambda: tiny_model("falcon", alibi=True),
    "LlamaForCausalLM .* bidirectional": lambda: tiny(is_causal=False),
    "T5ForConditionalGeneration .* encoder-decoder": t5,
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_what_cannot_be_rolled_back_is_refused_by_name(message):
    model = UNSUPPORTED[message]().eval()
    attention = model.config._attn_implementation
    with pytest.raises(specfx.ArgumentError, match=message):
        specfx.Speculator(model)
    assert model.config._attn_implementation == attention


def test_longrope_is_served_up_to_where_it_changes():
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "rope_theta": 1e4}
    model = tiny(
        "phi3",
        original_max_position_embeddings=16,
        rope_parameters={"rope_type": "longrope", **factors},
    )
    with pytest.raises(specfx.ArgumentError, match=r"16 tokens \(then longrope"):
        specfx.Speculator(model).generate([[1] * 20])
