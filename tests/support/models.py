"""Tiny transformers models with random weights."""

import copy

import pytest
import tokenizers
import torch
import transformers

VOCAB = 97
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2}
FAMILIES = {
    "llama": _GROUPED,
    "mistral": {"num_key_value_heads": 1, "sliding_window": 6},
    "qwen2": {**_GROUPED, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {**_GROUPED, "head_dim": 16},
    "gemma2": {
        **_GROUPED,
        "head_dim": 16,
        "sliding_window": 4,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 8,
        "attn_implementation": "eager",  # sdpa has no soft cap
        "tie_word_embeddings": False,
    },
    "phi3": {**_GROUPED, "original_max_position_embeddings": 256},
    "gpt2": {"tie_word_embeddings": False},
    "gpt_neox": {"rotary_pct": 0.5},
}
# The ops in two layers of each.
_LLAMA = {"embedding": 1, "linear": 11, "rms_norm": 1, "add_rms_norm": 4, "rope": 4, "gated_mlp": 2}
KERNELS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"rms_norm": 5},
    "gemma2": _LLAMA | {"rms_norm": 5, "soft_cap": 1},
    "phi3": _LLAMA | {"linear": 7},
    "gpt2": {"embedding": 2, "linear": 9, "add_layer_norm": 5, "activation": 2},
    "gpt_neox": {
        "embedding": 1,
        "linear": 9,
        "layer_norm": 3,
        "add_layer_norm": 2,
        "rope": 4,
        "activation": 2,
    },
}
_ROUTED = {**_GROUPED, "num_experts_per_tok": 2}
_QWEN = {**_ROUTED, "num_experts": 8, "moe_intermediate_size": 24}
MIXTURES = {
    "mixtral": {**_ROUTED, "num_local_experts": 8},
    "qwen2_moe": {**_QWEN, "shared_expert_intermediate_size": 40},
    "qwen3_moe": {**_QWEN, "norm_topk_prob": True},
    "olmoe": {**_ROUTED, "num_experts": 8},
    "granitemoe": {**_ROUTED, "num_local_experts": 8, "residual_multiplier": 0.22},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "num_experts_per_tok": 3,
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 24,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}


def sweep_of(families, *quick):
    """Test parameters, of which all but the quick ones are left to the sweeps."""
    return [pytest.param(f, marks=[pytest.mark.sweep] * (f not in quick)) for f in families]


def slow_but_for(families, *quick):
    """The same for families that each have code of their own, and so must run in every CI run."""
    return [pytest.param(f, marks=[pytest.mark.slow] * (f not in quick)) for f in families]


def tiny(family="llama", dtype=torch.float32, seed=0, **overrides):
    settings = {**_SIZES, **(FAMILIES | MIXTURES).get(family, {}), **overrides}
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(seed)
    return perturbed(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval())


def perturbed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norm weights of 1 and biases of 0 would hide faults
                parameter.add_(0.2 * torch.randn_like(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.add_(0.2 * torch.randn_like(buffer))
    return model


def noisy_copy(model, noise=0.01):
    """A drafter that is accepted often, but not always."""
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.add_(noise * torch.randn_like(parameter))
    return twin


def byte_tokenizer(reverse=False):
    """One token for each byte, so that most characters beyond ASCII span several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def random_prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed * 1000 + length)
    return torch.randint(VOCAB, (length,), generator=generator).tolist()


def plain_decoding(model, prompt, max_new_tokens, eos_token_id=None):
    """The oracle: transformers' own greedy `generate`."""
    ids = torch.tensor([prompt])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        eos_token_id=eos_token_id,
        pad_token_id=0,
    )
    return out[0, len(prompt) :].tolist()
