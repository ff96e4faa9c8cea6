"""Every causal language model of the installed transformers, at a tiny size.

Sizes shrink by their names. So do all windows, chunks and scaling thresholds, so that a prompt of
a few dozen tokens is past each of them.
"""

import copy
import dataclasses
import random
import re
import subprocess
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import specfx
from specfx.parallel.meshes import Grid
from tests.support.models import VOCAB, noisy_copy, perturbed, random_prompt
from tests.support.stored import without_dynamo

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
CONTEXT, THRESHOLD, LAYERS = 128, 8, 4
PROMPTS = [random_prompt(40), random_prompt(3)]
_MOST_WEIGHTS = 30e6

# The first pattern that matches a setting's whole name gives its value.
_SIZES = {
    r".*vocab_size.*": VOCAB,
    r"max_(position_embeddings|target_positions|seq_len)|n_positions|context_length": CONTEXT,
    r".*(window|window_size|chunk_size)|floor_scale|index_topk": THRESHOLD,
    r"original_max_position_embeddings": CONTEXT // 4,
    r"(num_hidden|decoder|encoder|num|n)_layers?|depth": LAYERS,
    r"num_kv_shared_layers": 2,
    r"(first_k_dense_replace|num_dense_layers|max_window_layers|n_group|topk_group)": 1,
    r"index_n_heads": 32,  # with few, many keys score 0, and transformers breaks ties at will
    r"n(um)?_(key_value|kv|global_key_value)_heads": 2,
    r"(.*attention_|.*_n_|n_|num_)heads?|linear_num_.*_heads": 4,
    r"(qk_rope|qk_nope|rotary)_(head_)?dim": 8,
    r"mamba_d_(head|ssm)|mamba_head_dim": 32,
    r".*(head_dim|lora_rank|kv_channels|per_layer_input|state_size|d_state)": 16,
    r"hidden_size|d_model|n_embd|emb_dim|.*embed(ding)?_(dim|size)|word_embed_proj_dim": 64,
    r"lru_width|.*(hidden|embedding)_(dim|size)|dim_model": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|n_inner|d_inner": 32,
    r"n(um)?_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|experts_top_k": 2,
    r"(moe_)?n(um)?_(local_|routed_|zero_)?experts|zero_expert_num": 4,
}
# Any other setting whose default is None is derived from the others, or switched off.
_UNSET = re.compile(r"head_dim|num_key_value_heads|n_routed_experts|num_experts_per_tok")

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# A padding token's embedding is 0, so all keys would tie in its indexer.
_UNPADDED = {"pad_token_id": None}
_DOTS3 = {"per_layer_config": {}, "head_dim": 16} | _UNPADDED
# What the defaults lack, or what no name gives away.
EXTRAS = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note": _DOTS3,
    "dots3_note_text": _DOTS3,
    "hy_v4": _UNPADDED,
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "mamba2": {"num_heads": 8},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    # transformers applies this floor to prompts alone, so its two paths agree only without it.
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "time_step_min": 1e-30},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "gemma4_assistant": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1], "kv_source_layers": [0, 1, 2, 1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [8, 16]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "blt": {"encoder_hash_byte_group_vocab": VOCAB},
    **{
        name: {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
        | {"indexer_budget": THRESHOLD, "indexer_compress_ratio": 2}
        for name in ("qwen4_exp", "qwen4_exp_text")
    },
}

# These must be accepted. Any other must be right or refused.
ON_RANKS = """
apertus apertus1p5_text arcee aria_text cohere cohere2 cohere2_moe cohere_compass_text cwm
deepseek_v2 deepseek_v3 dots1 emu3 ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe gemma gemma2
gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified_text glm glm4 glm4_moe
glm4_moe_lite glm_moe_dsa got_ocr2 gpt-sw3 gpt2 gpt_neox gpt_oss granite granitemoe granitemoeshared
helium hy_v3 hyperclovax internlm3 iquestcoder jais2 jamba kimi_linear kolibri1 lfm2 llama mellum
minicpm3 ministral ministral3 mistral mixtral moss_transcribe_diarize nanochat nemotron_h olmo olmoe
param2moe phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5_text qwen3_moe sarvam_mla sarvam_moe
seed_oss smollm3 solar_open starcoder2 vaultgemma
"""
IN_ONE_PROCESS = f"""{ON_RANKS}
afmoe axk1 axk2 bailing_hybrid bamba bart beam bert bert-generation bigbird_pegasus biogpt bitnet
blenderbot blenderbot-small bloom camembert codegen ctrl data2vec-text dbrx deepseek_v32 diffllama
dory dots3_note_text electra ergo ernie falcon falcon_h1 falcon_mamba flex_olmo flint fuyu
gpt_bigcode gptj granite_swa granitemoe_swa granitemoehybrid hrm_text hunyuan_v1_dense
hunyuan_v1_moe hy_v4 jetmoe laguna lara_mini lfm2_moe lfm3 llama4 llama4_text longcat_flash mamba
mamba2 marian mbart mimo_v2_flash minicpm5_moe minimax_m2 minimax_m3_vl_text mllama
modernbert-decoder mpt nemotron olmo2 olmo3 olmo_hybrid opt pegasus persimmon phi4_multimodal plbart
qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_next roberta roberta-prelayernorm roc_bert stablelm
whisper xlm-roberta xlm-roberta-xl xmod youtu
"""
IN_STAGES = "llama mistral qwen3 qwen3_moe qwen3_5_text deepseek_v3 gpt_oss gemma3_text mamba2"
UNTRACEABLE = ("ctrl", "dbrx")  # by Dynamo, as one graph
_REFUSALS = r"is not supported: |cannot be sharded|cannot be cut|no room in the target's context"
UNBUILT = {
    "dots3_note": "its layers' own configs do not shrink",
    "gemma3n": "its vision tower needs timm; gemma3n_text is the same decoder",
    "gemma4_assistant": "it takes a target's keys, not tokens",
    "musicgen": "its model takes another config than its type's",
    "musicgen_melody": "its model takes another config than its type's",
}


def _scaled(kind, **settings):
    return {"rope_parameters": _ROPE | {"rope_type": kind} | settings}


_SHORT = {"original_max_position_embeddings": CONTEXT // 4}
_WINDOW = {"sliding_window": THRESHOLD}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARING = _MIXED | {"num_kv_shared_layers": 2}
# Settings that are off by default, in families that have a window or a threshold only with them.
VARIANTS = {
    "llama-linear": _scaled("linear", factor=2.0),
    "llama-yarn": _scaled("yarn", factor=4.0, **_SHORT),
    "llama-llama3": _scaled("llama3", factor=4.0, low_freq_factor=1, high_freq_factor=4, **_SHORT),
    "llama4_text-unchunked": {
        "attention_chunk_size": None,
        "layer_types": ["full_attention"] * LAYERS,
        "no_rope_layers": [1, 0, 1, 1],
        "attn_scale": 2.0,
    },
    "gemma4_text-shared": _SHARING,
    "gemma4_text-global": _SHARING | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text-experts": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma3n_text-shared": _SHARING,
    **{f"{name}-window": _WINDOW for name in ("mixtral", "phi3", "phimoe", "starcoder2")},
    **{
        f"{name}-window": _WINDOW | _MIXED | {"use_sliding_window": True}
        for name in ("qwen2", "qwen2_moe", "qwen3", "smollm3")
    },
}
CASES = {name: (name, {}) for name in MODEL_TYPES if name not in UNBUILT}
CASES |= {name: (name.partition("-")[0], settings) for name, settings in VARIANTS.items()}


def rotating_sample(names, count):
    """Other names at each commit, and the same ones whenever that commit is tested."""
    git = ["git", "-C", Path(__file__).parent, "rev-parse", "HEAD"]
    commit = subprocess.run(git, capture_output=True, check=False).stdout
    return random.Random(commit).sample(sorted(names), count)


def _shrunk(name, value):
    if isinstance(value, int) and not isinstance(value, bool) and value > 0:
        if name.endswith(("_token_id", "_token_index", "_index", "_idx")):
            return min(value, VOCAB - 1)
        return next((size for key, size in _SIZES.items() if re.fullmatch(key, name)), value)
    if name == "rope_parameters" or name.endswith("_attention"):
        return {k: _shrunk(k, v) for k, v in value.items()} if isinstance(value, dict) else value
    return value


def _settings(config):
    """Only what differs from the defaults, so that the class derives the rest anew."""
    settings = {}
    for field in dataclasses.fields(config):
        name, value = field.name, vars(config).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | _settings(value)
        elif field.default is None and name != "rope_parameters":
            if _UNSET.fullmatch(name):
                settings[name] = _shrunk(name, 1)
        elif (small := _shrunk(name, value)) != value:
            settings[name] = small
    if kinds := vars(config).get("layer_types"):
        distinct = list(dict.fromkeys(kinds))
        settings["layer_types"] = (distinct * LAYERS)[:LAYERS]
    if "kv_lora_rank" in settings:  # latent attention has a key for every head
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    return settings | {"eos_token_id": None, "initializer_range": 0.2}


def tiny_config(model_type, **overrides):
    settings = _settings(transformers.AutoConfig.for_model(model_type))
    (settings.get("text_config") or settings).update(EXTRAS.get(model_type, {}) | overrides)
    settings["is_decoder"] = True
    return transformers.AutoConfig.for_model(model_type, **settings)


def tiny_model(model_type, **overrides):
    def build():
        config = tiny_config(model_type, **overrides)
        # Only eager attention has all of a model's definition, such as its soft cap.
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager"
        )

    with torch.device("meta"):
        weights = build().num_parameters()
    assert weights < _MOST_WEIGHTS, f"{model_type} did not shrink: it has {weights} weights"
    torch.manual_seed(0)
    return perturbed(build().eval())


def assert_decodes_right(model_type, overrides, mesh=None, **options):
    """Against transformers' `generate`: the tokens, and the logits, which show smaller faults."""
    model = tiny_model(model_type, **overrides)
    speculator = specfx.Speculator(
        copy.deepcopy(model), noisy_copy(model), 3, mesh=mesh, draft_eager=True, **options
    )
    # Without a penalty, many random models would repeat one token whatever the context.
    settings = {"max_new_tokens": 12, "repetition_penalty": 3.0, "eos_token_id": None}
    tokens = speculator.generate(PROMPTS, **settings).tokens

    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    runner, logits = speculator._pair.target, []
    for prompt, new in zip(PROMPTS, tokens, strict=True):
        ids = torch.tensor([prompt])
        out = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        assert new == out.sequences[0, len(prompt) :].tolist()
        logits += out.logits

    cache, counts = runner.new_cache([CONTEXT] * 2), [len(prompt) - 1 for prompt in PROMPTS]
    runner.run(cache, [0, 1], counts, torch.tensor(PROMPTS[0][:-1] + PROMPTS[1][:-1]), [0])
    rest = [t for prompt, new in zip(PROMPTS, tokens, strict=True) for t in [prompt[-1], *new[:-1]]]
    ours = runner.run(cache, [0, 1], [12, 12], torch.tensor(rest), [*range(24)]).logits
    expected = torch.cat(logits)
    if ours.shape[1]:  # of pipeline stages, only the last has logits
        assert (ours - expected).norm() < 1e-3 * expected.norm()

    if "eager" not in options and not isinstance(mesh, Grid):  # a second start needs no trace
        with without_dynamo():
            models = runner.model, speculator.draft_model
            again = specfx.Speculator(*models, 3, draft_eager=True, **options)
            assert again.generate(PROMPTS, **settings).tokens == tokens


def assert_right_or_refused(case, mesh=None, **options):
    """Compiled, or else eagerly, as the refusal to compile advises."""
    model_type, overrides = CASES[case]
    sharded = IN_STAGES if isinstance(mesh, Grid) else ON_RANKS
    required = (IN_ONE_PROCESS if mesh is None else sharded).split()
    torch.compiler.reset()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "specfx has no rule to slice")
        try:
            try:
                assert_decodes_right(model_type, overrides, mesh, **options)
            except specfx.CompileError as error:
                if isinstance(error, specfx.VerificationError) or model_type not in UNTRACEABLE:
                    raise
                assert_decodes_right(model_type, overrides, mesh, eager=True)
        except specfx.ArgumentError as error:
            is_required = model_type in required or (case in VARIANTS and mesh is None)
            if is_required or not re.search(_REFUSALS, str(error)):
                raise


def model_of(case, **more):
    model_type, overrides = CASES[case]
    return tiny_model(model_type, **overrides | more)
