"""The layouts of MTP modules, most of which lie inside the target's own checkpoint."""

import re
from functools import partial

from specfx.decode.drafters.head_files import unsupported
from specfx.decode.drafters.head_files.blueprint import Blueprint, Network, Spelling
from specfx.decode.drafters.head_files.evidence import Evidence, Reader
from specfx.decode.drafters.head_files.layers import FULL
from specfx.decode.drafters.head_files.limits import MAX_LAYERS, check_count
from specfx.decode.drafters.head_files.mtp_layers import module_configs
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.drafters.heads.mtp import MtpHead
from specfx.decode.steps.taps import FINAL

COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")

_DEEPSEEK_MODULE = re.compile(r"(.*layers\.)(\d+)\.(eh_proj|enorm|hnorm)\.weight")
_QWEN_MODULE = re.compile(r"mtp\.layers\.(\d+)\.")
_BLOCK = "model.layers.0."

# A `MtpHead`'s names, and the checkpoint's. `{}` stands for the start of a module's, or its number.
_DEEPSEEK = {
    "embedding_norm.": "{}enorm.",
    "hidden_norm.": "{}hnorm.",
    "fc.": "{}eh_proj.",
    _BLOCK: "{}",
    "norm.": "{}shared_head.norm.",
    "model.embed_tokens.": "{}embed_tokens.",
    "lm_head.": "{}shared_head.head.",
}
_HY3 = _DEEPSEEK | {
    "norm.": "{}final_layernorm.",
    f"{_BLOCK}mlp.gate.": "{}mlp.router.gate.",
    f"{_BLOCK}mlp.e_score_correction_bias": "{}mlp.expert_bias",
    f"{_BLOCK}mlp.shared_experts.": "{}mlp.shared_mlp.",
}
_QWEN = {
    "embedding_norm.": "mtp.pre_fc_norm_embedding.",
    "hidden_norm.": "mtp.pre_fc_norm_hidden.",
    "fc.": "mtp.fc.",
    _BLOCK: "mtp.layers.{}.",
    "norm.": "mtp.norm.",
    "model.embed_tokens.": "mtp.embed_tokens.",
    "lm_head.": "mtp.lm_head.",
}
_ERNIE = {
    "embedding_norm.": "model.mtp_emb_norm.{}.",
    "hidden_norm.": "model.mtp_hidden_norm.{}.",
    "fc.": "model.mtp_linear_proj.{}.",
    _BLOCK: "model.mtp_block.{}.",
    "norm.": "model.norm.",  # the target's own
    "model.embed_tokens.": "model.mtp_embed_tokens.",
    "lm_head.": "model.mtp_lm_head.",
}
_SPECULATORS = {
    "embedding_norm.": "{}token_layernorm.",
    "hidden_norm.": "{}hidden_layernorm.",
    "fc.": "{}input_proj.",
    _BLOCK: "{}",
    "norm.": "{}final_layernorm.",
    "model.embed_tokens.": "embed_tokens.",
}


def _mtp(
    found: Evidence, layout: str, layers: Settings, scope: str, names: Spelling, starts: list[str]
) -> Blueprint:
    unsupported.refuse(layers, unsupported.MTP)
    spellings = [{own: theirs.format(start) for own, theirs in names.items()} for start in starts]
    with_experts = [key for key in found.keys if ".experts." in key]
    are_moe = [any(key.startswith(each[_BLOCK]) for key in with_experts) for each in spellings]
    configs = module_configs(layers, are_moe)
    flags = {"norm_output": True, "mtp_hidden_states_first": layers.flag("mtp_hidden_states_first")}
    # Its full-attention layers have no RoPE, but its MTP modules were trained with it.
    head = partial(MtpHead, always_rotates=layers.text("model_type") == "exaone_moe")
    networks = list(map(Network, configs, spellings))
    sizes = configs[0].vocab_size, configs[0].hidden_size
    return Blueprint("mtp", layout, head, networks, (FINAL,), flags, *sizes, scope=scope)


def text_settings(settings: Settings) -> Settings:
    """A multimodal model's config may have the keys of MTP at either level."""
    if "text_config" not in settings:
        return settings
    own = (key for key in settings.values if key.startswith("mtp_") or key in COUNT_KEYS)
    return settings.only(*own) | settings.section("text_config")


def module_count(layers: Settings, stored: int) -> int:
    count = layers.integer(layers.first_of(*COUNT_KEYS), 0, least=0) or stored
    return check_count(count, "modules", MAX_LAYERS)


def _deepseek_mtp(found: Evidence) -> Blueprint:
    layers = text_settings(found.settings)
    matches = [match for key in found.keys if (match := _DEEPSEEK_MODULE.fullmatch(key))]
    stem, numbers = matches[0][1], {int(match[2]) for match in matches}
    starts = [f"{stem}{min(numbers) + i}." for i in range(module_count(layers, len(numbers)))]
    scope = "|".join(re.escape(f"{stem}{number}.") for number in numbers)
    names = _HY3 if layers.text("model_type") == "hy_v3" else _DEEPSEEK
    return _mtp(found, "DeepSeek", layers, scope, names, starts)


def _qwen_mtp(found: Evidence) -> Blueprint:
    layers = text_settings(found.settings)
    numbers = {match[1] for key in found.keys if (match := _QWEN_MODULE.match(key))}
    starts = list(map(str, range(module_count(layers, len(numbers) or 1))))
    return _mtp(found, "Qwen", layers, r"mtp\.", _QWEN, starts)


def _ernie_mtp(found: Evidence) -> Blueprint:
    return _mtp(found, "ERNIE", found.settings, r"model\.mtp_", _ERNIE, ["0"])


def speculators_mtp(found: Evidence) -> Blueprint:
    layers = found.settings.section("transformer_layer_config", required=True)
    layers = Settings({"mtp_layer_types": [FULL]}) | layers  # as speculators trains it
    return _mtp(found, "speculators", layers, "", _SPECULATORS, ["mtp_layers.0."])


def reader_for(found: Evidence) -> Reader | None:
    if any(map(_DEEPSEEK_MODULE.fullmatch, found.keys)):
        return _deepseek_mtp
    if any(key.startswith("model.mtp_block.") for key in found.keys):
        return _ernie_mtp
    return _qwen_mtp if any(key.startswith("mtp.") for key in found.keys) else None
