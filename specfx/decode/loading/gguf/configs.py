"""A transformers config from a GGUF file's metadata. A key without a rule is refused."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from transformers import AutoConfig

from specfx.decode.loading.config_limits import check_sizes
from specfx.decode.loading.gguf.conversions import DELTA_NET, GEMMA, INTERLEAVED, Conversion
from specfx.decode.loading.gguf.files import GgufFiles
from specfx.errors import ArgumentError

_PLAIN = Conversion()


class Architecture(NamedTuple):
    model_type: str
    conversion: Conversion = _PLAIN
    keys: Mapping[str, str] = {}  # beyond the common ones, each with the config's name for it
    # Completes the config's values with what llama.cpp knows of the family and no file states.
    complete: Callable[[dict[str, Any]], Mapping[str, Any]] = lambda _: {}
    stems: Mapping[str, tuple[str, ...]] = {}  # of tensors, where the package's table is ambiguous
    optional: tuple[str, ...] = ()  # among the keys


_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_TOP_K = {"expert_used_count": "num_experts_per_tok"}
_QWEN_EXPERTS = {
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_EXPERTS = _TOP_K | {"expert_count": "num_local_experts"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_SOFT_CAPS = {name: name for name in ("attn_logit_softcapping", "final_logit_softcapping")}
_POST_NORM = {"post_attention_layernorm.weight": ("post_attention_norm.weight",)}
_GEMMA_NORMS = _POST_NORM | {"pre_feedforward_layernorm.weight": ("ffn_norm.weight",)}
_DELTA_NET = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "value_features",
    "full_attention_interval": "full_attention_interval",
    "attention.recurrent_layers": "recurrent_layers",
    "nextn_predict_layers": "mtp_num_hidden_layers",
    "rope.dimension_count": "rotary_features",
    "rope.dimension_sections": "mrope_section",
}
_DELTA_NET_STEMS = _POST_NORM | {
    "linear_attn.A_log": ("ssm_a",),
    "linear_attn.dt_bias": ("ssm_dt.bias",),
}


def _gemma2(values: dict[str, Any], layers_of_27b: int = 46) -> dict[str, Any]:
    """The largest model of each generation scales its queries by another size than its heads'."""
    is_27b = values["num_hidden_layers"] == layers_of_27b
    size = values["hidden_size"] // values["num_attention_heads"] if is_27b else values["head_dim"]
    return {"query_pre_attn_scalar": size}


def _gemma3(values: dict[str, Any]) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": values.pop("local_rope_theta", 10000.0)}
    by_kind = {"full_attention": values["rope_parameters"], "sliding_attention": local}
    return _gemma2(values, 62) | {"rope_parameters": by_kind}


def _qwen35(values: dict[str, Any]) -> dict[str, Any]:
    """A file counts its MTP modules among its layers."""
    count = values["num_hidden_layers"] - values.get("mtp_num_hidden_layers", 0)
    interval = values.pop("full_attention_interval")
    usual = [(index + 1) % interval for index in range(count)]
    are_recurrent = values.pop("recurrent_layers", usual)[:count]
    rope = {
        "partial_rotary_factor": values.pop("rotary_features") / values["head_dim"],
        "mrope_section": values.pop("mrope_section")[:3],
    }
    return {
        "num_hidden_layers": count,
        "layer_types": ["linear_attention" if each else "full_attention" for each in are_recurrent],
        "linear_value_head_dim": values.pop("value_features") // values["linear_num_value_heads"],
        "rope_parameters": values["rope_parameters"] | rope,
    }


_QWEN35 = Architecture(
    "qwen3_5_text",
    DELTA_NET,
    _DELTA_NET,
    _qwen35,
    _DELTA_NET_STEMS,
    ("attention.recurrent_layers", "nextn_predict_layers"),
)
_SHARED_EXPERT = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_MIXTRAL = Architecture("mixtral", INTERLEAVED, _EXPERTS)  # a file calls it llama, with experts
ARCHITECTURES = {
    "llama": Architecture("llama", INTERLEAVED),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture(
        "qwen3_moe", _PLAIN, _QWEN_EXPERTS | _TOP_K, lambda _: {"norm_topk_prob": True}
    ),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35._replace(
        model_type="qwen3_5_moe_text",
        keys=_DELTA_NET | _QWEN_EXPERTS | _TOP_K | _SHARED_EXPERT,
        optional=(*_QWEN35.optional, "feed_forward_length"),
    ),
    "granite": Architecture("granite", INTERLEAVED, _GRANITE),
    "granitemoe": Architecture("granitemoe", INTERLEAVED, _GRANITE | _EXPERTS),
    "gemma2": Architecture("gemma2", GEMMA, _WINDOW | _SOFT_CAPS, _gemma2, _GEMMA_NORMS),
    "gemma3": Architecture(
        "gemma3_text",
        GEMMA,
        keys=_WINDOW | {"rope.freq_base_swa": "local_rope_theta"},
        complete=_gemma3,
        stems=_GEMMA_NORMS,
    ),
}
_OPTIONAL = ("attention.head_count_kv", "attention.key_length", "rope.freq_base_swa")

# Keys that the config need not have, and the values with which they change nothing.
_IMPLIED: dict[str, Callable[[Any, int], bool]] = {
    "vocab_size": lambda *_: True,  # the embedding shows it
    "rope.scaling.finetuned": lambda *_: True,
    "rope.dimension_count": lambda value, head_dim: value == head_dim,
    "attention.value_length": lambda value, head_dim: value == head_dim,
    "expert_shared_feed_forward_length": lambda value, _: not value,
    "expert_count": lambda value, _: not value,
    "expert_used_count": lambda value, _: not value,
}


def architecture_of(files: GgufFiles) -> Architecture:
    if (name := files.metadata.get("general.architecture")) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ArgumentError(f"its architecture is {name!r}, and specfx reads GGUF files of {known}")
    return _MIXTRAL if files.metadata.get("llama.expert_count") else ARCHITECTURES[name]


def config_of(files: GgufFiles) -> Any:
    architecture, prefix = architecture_of(files), files.metadata["general.architecture"] + "."
    stated = {k.removeprefix(prefix): v for k, v in files.metadata.items() if k.startswith(prefix)}
    names = {**_COMMON, **architecture.keys}
    optional = *_OPTIONAL, *architecture.optional
    if lacking := [key for key in names if key not in stated and key not in optional]:
        raise ArgumentError(f"its metadata has no {prefix}{lacking[0]}")
    if "token_embd.weight" not in files.tensors:
        raise ArgumentError("it has no tensor token_embd.weight")

    values = {name: stated.pop(key) for key, name in names.items() if key in stated}
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    values |= {
        "rope_parameters": _rope({name: stated.pop(k) for k, name in _ROPE.items() if k in stated}),
        "vocab_size": files.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in files.tensors,
        "attention_bias": "blk.0.attn_output.bias" in files.tensors,
        **{
            f"{t}_token_id": files.metadata.get(f"tokenizer.ggml.{t}_token_id")
            for t in ("bos", "eos")
        },
    }
    for key, value in stated.items():
        if key not in _IMPLIED or not _IMPLIED[key](value, values["head_dim"]):
            raise ArgumentError(f"specfx cannot apply its {prefix}{key}, which is {value!r:.40}")
    check_sizes(values)
    values.update(architecture.complete(values))
    return AutoConfig.for_model(architecture.model_type, **values)


def _rope(stated: dict[str, Any]) -> dict[str, Any]:
    base = {"rope_theta": stated.get("rope_theta", 10000.0)}
    kind = stated.get("rope_type", "linear" if "factor" in stated else "none")
    if kind not in ("none", "linear", "yarn"):
        raise ArgumentError(f"specfx cannot apply its scaling of RoPE, which is {kind!r}")
    return (
        base | {"rope_type": "default"} if kind == "none" else stated | base | {"rope_type": kind}
    )
