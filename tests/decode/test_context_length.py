"""Where the context ends, for each scaling of RoPE."""

import sys

import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import specfx
from specfx.decode.steps.context_length import context_of
from tests.support.models import plain_decoding, random_prompt, tiny

ORIGINAL = "original_max_position_embeddings"
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, ORIGINAL: 16}
# For a model of 32 positions: the settings beside a factor of 4, and the context.
SCALINGS = {
    "linear": ({}, 128),
    "yarn": ({}, 128),
    "llama3": ({**BANDS, ORIGINAL: 32}, 128),
    "proportional": ({}, 32),
    "dynamic": ({}, 32),
    "longrope": (LONG, 16),
}


def rope(kind, **settings):
    scaling = {} if kind == "default" else {"factor": 4.0}
    return {"rope_type": kind, "rope_theta": 1e4, **scaling, **settings}


@pytest.mark.parametrize("kind", ROPE_INIT_FUNCTIONS)
def test_a_batch_has_transformers_tokens_up_to_the_end_of_the_context(kind):
    settings, context = SCALINGS[kind]
    model = tiny("qwen2", max_position_embeddings=32, rope_parameters=rope(kind, **settings))
    prompts = [random_prompt(context - 5), random_prompt(3)]
    with pytest.warns(specfx.SpecfxWarning, match=f"context of {context} tokens"):
        result = specfx.Speculator(model, "ngram", 3, eager=True).generate(prompts, 8)
    assert result.finish_reasons == ["context", "length"]
    expected = [plain_decoding(model, prompts[0], 5), plain_decoding(model, prompts[1], 8)]
    assert result.tokens == expected


def by_layer(sliding, full, types=("sliding_attention", "full_attention")):
    ropes = {"sliding_attention": sliding, "full_attention": full}
    return {"rope_parameters": ropes, "layer_types": list(types), "num_hidden_layers": len(types)}


def phimoe(long_mscale):
    return {"rope_parameters": rope("yarn", short_mscale=1.0, long_mscale=long_mscale)}


@pytest.mark.parametrize(
    ("family", "settings", "context"),
    [
        ("llama", {"rope_parameters": rope("yarn", **{ORIGINAL: 8})}, 32),
        ("llama", {"rope_parameters": rope("yarn", **{ORIGINAL: 24})}, 96),
        ("llama", {"rope_parameters": rope("llama3", **BANDS, **{ORIGINAL: 16})}, 32),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, 64),
        ("gpt2", {"rope_parameters": rope("linear")}, 32),
        ("cohere2_moe", {"rope_parameters": rope("linear")}, 128),
        ("gemma3_text", by_layer(rope("default"), rope("yarn")), 128),
        ("gemma3_text", by_layer(rope("default"), rope("linear")), 32),
        ("gemma3_text", by_layer(rope("yarn"), rope("default")), 32),
        ("gemma3_text", by_layer(rope("dynamic"), rope("yarn")), 32),
        ("gemma3_text", by_layer(rope("longrope", **LONG), rope("yarn")), 16),
        ("gemma3_text", by_layer(rope("dynamic"), rope("yarn"), ["full_attention"]), 128),
        ("phimoe", phimoe(long_mscale=1.5), 32),
        ("phimoe", phimoe(long_mscale=1.0), 128),
    ],
)
def test_the_context_of_a_config(family, settings, context):
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=32, **settings)
    assert context_of(config)[0] == context


@pytest.mark.parametrize(
    ("family", "context"), [("whisper", 448), ("mpt", 2048), ("xlnet", sys.maxsize)]
)
def test_other_names_of_the_context(family, context):
    assert context_of(transformers.AutoConfig.for_model(family))[0] == context
