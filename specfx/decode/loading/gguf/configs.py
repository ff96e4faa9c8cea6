"""A transformers config from a GGUF file's metadata. A key without a rule is refused."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from transformers import AutoConfig

from specfx.decode.loading.config_limits import check_sizes
from specfx.decode.loading.gguf.files import GgufFiles
from specfx.errors import ArgumentError


class Architecture(NamedTuple):
    model_type: str
    # Whether llama.cpp's converter reorders queries and keys so that RoPE's pairs are neighbours.
    interleaves: bool = False
    keys: Mapping[str, str] = {}  # beyond the common ones, each with the config's name for it
    # Completes the config's values with what llama.cpp knows of the family and no file states.
    complete: Callable[[dict[str, Any]], Mapping[str, Any]] = lambda _: {}
    norms_add_one: bool = False  # whether the converter adds the 1 that the model's code adds
    stems: Mapping[str, tuple[str, ...]] = {}  # of tensors, where the package's table is ambiguous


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
_GEMMA_NORMS = {
    "post_attention_layernorm.weight": ("post_attention_norm",),
    "pre_feedforward_layernorm.weight": ("ffn_norm",),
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


_MIXTRAL = Architecture("mixtral", True, _EXPERTS)  # a file calls it llama, with experts
ARCHITECTURES = {
    "llama": Architecture("llama", interleaves=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture(
        "qwen3_moe", False, _QWEN_EXPERTS | _TOP_K, lambda _: {"norm_topk_prob": True}
    ),
    "granite": Architecture("granite", True, _GRANITE),
    "granitemoe": Architecture("granitemoe", True, _GRANITE | _EXPERTS),
    "gemma2": Architecture("gemma2", False, _WINDOW | _SOFT_CAPS, _gemma2, True, _GEMMA_NORMS),
    "gemma3": Architecture(
        "gemma3_text",
        keys=_WINDOW | {"rope.freq_base_swa": "local_rope_theta"},
        complete=_gemma3,
        norms_add_one=True,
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
    if lacking := [key for key in names if key not in stated and key not in _OPTIONAL]:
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
    values |= architecture.complete(values)
    return AutoConfig.for_model(architecture.model_type, **values)


def _rope(stated: dict[str, Any]) -> dict[str, Any]:
    base = {"rope_theta": stated.get("rope_theta", 10000.0)}
    kind = stated.get("rope_type", "linear" if "factor" in stated else "none")
    if kind not in ("none", "linear", "yarn"):
        raise ArgumentError(f"specfx cannot apply its scaling of RoPE, which is {kind!r}")
    return (
        base | {"rope_type": "default"} if kind == "none" else stated | base | {"rope_type": kind}
    )
