"""Multi-token prediction: modules of one more layer of the target's own kind, dense or MoE.

Most of them lie inside the target's own checkpoint.
"""

import re

import torch
from torch import Tensor

from specfx.decode.drafters.chain import ChainDrafter
from specfx.decode.drafters.families.mtp_layers import module_configs, nemotron_module_config
from specfx.decode.drafters.family import Contract, Family, Hints
from specfx.decode.drafters.head_files import unsupported
from specfx.decode.drafters.head_files.layers import FULL
from specfx.decode.drafters.head_files.metadata import HeadMetadata
from specfx.decode.drafters.head_files.settings import MAX_LAYERS, Settings, check_count
from specfx.decode.drafters.head_files.spec import HeadSpec, ModuleSpec, NameMap
from specfx.decode.drafters.networks import ChainHead, HeadArgs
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


class MtpHead(ChainHead):
    def __init__(
        self,
        args: HeadArgs,
        *,
        always_rotates: bool,
        norm_output: bool,
        mtp_hidden_states_first: bool,
    ) -> None:
        super().__init__(args, norm_output)
        width, self._states_first = args.config.hidden_size, mtp_hidden_states_first
        self.embedding_norm, self.hidden_norm = self.new_norm(width), self.new_norm(width)
        self.fc = self.new_linear(2 * width, width)
        if always_rotates and not (attention := self.model.layers[0].self_attn).is_sliding:
            # EXAONE's attention leaves RoPE out of a full layer only if the model has a window.
            attention.sliding_window = None

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        both = [self.embedding_norm(embedded), self.hidden_norm(states[:, 0])]
        joined: Tensor = self.fc(torch.cat(both[::-1] if self._states_first else both, -1))
        return joined


def _mtp(
    found: HeadMetadata,
    format: str,
    layers: Settings,
    scope: str,
    names: NameMap,
    starts: list[str],
) -> HeadSpec:
    unsupported.refuse(layers, unsupported.MTP)
    name_maps = [{own: theirs.format(start) for own, theirs in names.items()} for start in starts]
    with_experts = [key for key in found.keys if ".experts." in key]
    are_moe = [any(key.startswith(each[_BLOCK]) for key in with_experts) for each in name_maps]
    configs = module_configs(layers, are_moe)
    flags = {"norm_output": True, "mtp_hidden_states_first": layers.flag("mtp_hidden_states_first")}
    # Its full-attention layers have no RoPE, but its MTP modules were trained with it.
    arguments = {"always_rotates": layers.text("model_type") == "exaone_moe"}
    modules = list(map(ModuleSpec, configs, name_maps))
    sizes = configs[0].vocab_size, configs[0].hidden_size
    return HeadSpec(MTP, format, modules, (FINAL,), flags, arguments, *sizes, scope=scope)


def _text_settings(settings: Settings) -> Settings:
    """A multimodal model's config may have the keys of MTP at either level."""
    if "text_config" not in settings:
        return settings
    own = (key for key in settings.values if key.startswith("mtp_") or key in COUNT_KEYS)
    return settings.only(*own) | settings.section("text_config")


def _module_count(layers: Settings, stored: int) -> int:
    count = layers.integer(layers.first_of(*COUNT_KEYS), 0, least=0) or stored
    return check_count(count, "modules", MAX_LAYERS)


def _read_deepseek(found: HeadMetadata) -> HeadSpec:
    layers = _text_settings(found.settings)
    matches = [match for key in found.keys if (match := _DEEPSEEK_MODULE.fullmatch(key))]
    stem, numbers = matches[0][1], {int(match[2]) for match in matches}
    starts = [f"{stem}{min(numbers) + i}." for i in range(_module_count(layers, len(numbers)))]
    scope = "|".join(re.escape(f"{stem}{number}.") for number in numbers)
    names = _HY3 if layers.text("model_type") == "hy_v3" else _DEEPSEEK
    return _mtp(found, "DeepSeek", layers, scope, names, starts)


def _read_qwen(found: HeadMetadata) -> HeadSpec:
    layers = _text_settings(found.settings)
    numbers = {match[1] for key in found.keys if (match := _QWEN_MODULE.match(key))}
    starts = list(map(str, range(_module_count(layers, len(numbers) or 1))))
    return _mtp(found, "Qwen", layers, r"mtp\.", _QWEN, starts)


def _read_speculators(found: HeadMetadata) -> HeadSpec:
    layers = found.settings.section("transformer_layer_config", required=True)
    layers = Settings({"mtp_layer_types": [FULL]}) | layers  # as speculators trains it
    return _mtp(found, "speculators", layers, "", _SPECULATORS, ["mtp_layers.0."])


def _read_mimo(found: HeadMetadata) -> HeadSpec:
    """Its layers are Qwen2's, though its own class is not in transformers."""
    layers = found.settings | Settings({"model_type": "qwen2", "mtp_hidden_states_first": True})
    starts = [f"model.mtp_layers.{index}." for index in range(_module_count(layers, 1))]
    names = _SPECULATORS | {"model.embed_tokens.": "{}embed_tokens.", "lm_head.": "{}lm_head."}
    return _mtp(found, "MiMo", layers, r"model\.mtp_layers\.", names, starts)


def _read_nemotron(found: HeadMetadata) -> HeadSpec:
    """Its one module is several blocks, each of them only attention or only an MLP."""
    config = nemotron_module_config(found.settings)
    first, last = (f"mtp.layers.{index}." for index in (0, config.num_hidden_layers - 1))
    names = {own: theirs.format(first) for own, theirs in _DEEPSEEK.items() if own != _BLOCK}
    names |= {"model.layers.": "mtp.layers.", "norm.": f"{last}final_layernorm."}
    flags = {"norm_output": True, "mtp_hidden_states_first": False}
    rest = flags, {"always_rotates": False}, config.vocab_size, config.hidden_size
    return HeadSpec(MTP, "Nemotron", [ModuleSpec(config, names)], (FINAL,), *rest, scope=r"mtp\.")


def _detect(found: HeadMetadata) -> bool:
    starts = "model.mtp_block.", "model.mtp_layers.", "mtp."
    return any(_DEEPSEEK_MODULE.fullmatch(key) or key.startswith(starts) for key in found.keys)


def _read(found: HeadMetadata) -> HeadSpec:
    if found.settings.text("model_type") == "nemotron_h":
        return _read_nemotron(found)
    if any(key.startswith("model.mtp_layers.") for key in found.keys):
        return _read_mimo(found)
    if any(map(_DEEPSEEK_MODULE.fullmatch, found.keys)):
        return _read_deepseek(found)
    if any(key.startswith("model.mtp_block.") for key in found.keys):
        return _mtp(found, "ERNIE", found.settings, r"model\.mtp_", _ERNIE, ["0"])
    return _read_qwen(found)


def presumed_names(settings: Settings) -> list[str]:
    """A few of the tensors that published targets with such a config have for their modules."""
    text = _text_settings(settings)
    first, count = text.integer("num_hidden_layers"), _module_count(text, 0)
    if text.first_of(*COUNT_KEYS) == "mtp_num_hidden_layers":
        blocks, part = [f"mtp.layers.{index}" for index in range(count)], "input_layernorm"
    else:
        blocks, part = [f"model.layers.{first + index}" for index in range(count)], "eh_proj"
    is_moe = any(value for key, value in text.values.items() if key.endswith("_experts"))
    parts = [part, "mlp.experts.0"] if is_moe else [part]
    return [f"{block}.{each}.weight" for block in blocks for each in parts]


MTP: Family = Family(
    name="mtp",
    detect=_detect,
    read=_read,
    network=MtpHead,
    contract=Contract(layer_heads=True, index_buffer=True),
    drafter=ChainDrafter,
    hints=Hints(("mtp", "nextn")),
    read_speculators=_read_speculators,
)
