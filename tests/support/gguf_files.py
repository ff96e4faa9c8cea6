"""GGUF files of tiny models, written and widened by the `gguf` package."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests.support.models import byte_tokenizer, tiny

# Where a block has its halves. The package cannot round to these types, so they are drawn.
_HALVES = {"q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208], "q3_k": [108]}
_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "mixtral": "llama", "gemma3_text": "gemma3"}
_GEMMA = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
}
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 259}


def blocks_of(weight, format):
    """Bytes of [..., features, blocks, block]."""
    kind = Type[format.upper()]
    inputs, size = gguf.GGML_QUANT_SIZES[kind]
    shape = *weight.shape[:-1], weight.shape[-1] // inputs, size
    if format not in _HALVES:
        return torch.from_numpy(gguf.quantize(weight.float().numpy(), kind)).view(shape)
    blocks = torch.randint(256, shape, dtype=torch.uint8)
    for at in _HALVES[format]:
        scale = (torch.rand(*shape[:-1], 1) + 0.5) * weight.std() / (80 if at == 2 else 800)
        blocks[..., at : at + 2] = scale.half().view(torch.uint8)
    return blocks


def widened(blocks, format):
    return torch.from_numpy(gguf.dequantize(blocks.flatten(-2).numpy(), Type[format.upper()]))


def model_for(family="llama", **overrides):
    own = {"moe_intermediate_size": 64} if family == "qwen3_moe" else {}
    own |= {"use_sliding_window": False, "sliding_window": None} if family == "qwen2" else {}
    return tiny(family, **{**SIZES, "initializer_range": 0.08, **own, **overrides})


def write_gguf(path, model, format="q8_0", formats=(), metadata=(), tensors=(), **writing):
    """The model is left with the values that the file holds.

    `formats` gives another type to each tensor whose name has one of its keys.
    """
    config = model.config
    name = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, name, **writing)
    for key, value in (_metadata(name, config) | dict(metadata)).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
            writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for key, weight in _tensors(name, model):
        kind = next((each for part, each in dict(formats).items() if part in key), format)
        heads = (-1, 2, getattr(config, "head_dim", None) or 256 // config.num_attention_heads)
        order = torch.arange(len(weight))
        if name in ("llama", "granite", "granitemoe") and key.split(".")[-2] in (
            "attn_q",
            "attn_k",
        ):
            order = order.view(*heads[:2], heads[2] // 2).transpose(1, 2).flatten()
        if weight.ndim == 1 or "gate_inp" in key or kind == "f32":
            writer.add_tensor(key, weight[order].numpy() + ("gemma" in name and "norm" in key))
        else:
            blocks = blocks_of(weight[order], kind)
            weight[order] = widened(blocks, kind)
            writer.add_tensor(key, blocks.flatten(-2).numpy(), raw_dtype=Type[kind.upper()])
    for key, values in dict(tensors).items():
        writer.add_tensor(key, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(architecture, model):
    kind = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight, layer = (
            parameter.data,
            "blk.{}.".format(name.split(".")[2:3] and name.split(".")[2]),
        )
        if name.endswith("experts.gate_up_proj"):
            parts = ("ffn_gate_exps.weight", "ffn_up_exps.weight")
            yield from zip((layer + part for part in parts), weight.chunk(2, 1), strict=True)
        elif name.endswith("experts.down_proj"):
            yield layer + "ffn_down_exps.weight", weight
        elif "gemma" in architecture and (stem := _GEMMA.get(name.split(".")[-2])):
            yield f"{layer}{stem}.weight", weight
        elif name.endswith(("router.weight", "mlp.gate.weight")):
            yield layer + "ffn_gate_inp.weight", weight
        else:
            yield names.get_name(name, (".weight", ".bias")), weight


def _metadata(architecture, config):
    rope = config.rope_parameters
    keys, said = gguf.Keys, lambda name: getattr(config, name, None)
    own = {
        keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        keys.LLM.EXPERT_COUNT: said("num_local_experts") or said("num_experts"),
        keys.LLM.EXPERT_USED_COUNT: said("num_experts_per_tok"),
        keys.LLM.EXPERT_FEED_FORWARD_LENGTH: said("moe_intermediate_size"),
        keys.LLM.EMBEDDING_SCALE: said("embedding_multiplier"),
        keys.LLM.RESIDUAL_SCALE: said("residual_multiplier"),
        keys.LLM.LOGIT_SCALE: said("logits_scaling"),
        keys.Attention.SCALE: said("attention_multiplier"),
        keys.Attention.HEAD_COUNT: config.num_attention_heads,
        keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        keys.Attention.KEY_LENGTH: said("head_dim"),
        keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        keys.Rope.FREQ_BASE: rope.get("full_attention", rope)["rope_theta"],
    }
    if "gemma" in architecture:
        own[keys.Attention.SLIDING_WINDOW] = config.sliding_window
        own[keys.LLM.ATTN_LOGIT_SOFTCAPPING] = config.attn_logit_softcapping
        own[keys.LLM.FINAL_LOGIT_SOFTCAPPING] = config.final_logit_softcapping
    tokenizer = byte_tokenizer()
    tokens = sorted(vocabulary := tokenizer.get_vocab(), key=vocabulary.get)
    return {key.format(arch=architecture): value for key, value in own.items()} | {
        keys.Tokenizer.MODEL: "gpt2",
        keys.Tokenizer.PRE: "smollm",
        keys.Tokenizer.LIST: [*tokens, "ab", "12", "<end>"],
        keys.Tokenizer.TOKEN_TYPE: [1] * 258 + [3],
        keys.Tokenizer.MERGES: ["a b", "1 2"],
        keys.Tokenizer.BOS_ID: 258,
        keys.Tokenizer.EOS_ID: 258,
        keys.Tokenizer.CHAT_TEMPLATE: tokenizer.chat_template,
    }
