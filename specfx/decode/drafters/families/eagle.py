"""EAGLE-1, whose weights EAGLE-2 uses too, and EAGLE-3: their networks and their formats."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from specfx.decode.drafters.chain import ChainDrafter
from specfx.decode.drafters.family import Contract, Family, Hints
from specfx.decode.drafters.head_files import unsupported
from specfx.decode.drafters.head_files.layers import qwen3_layers
from specfx.decode.drafters.head_files.metadata import HeadMetadata
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.drafters.head_files.spec import HeadSpec
from specfx.decode.drafters.head_files.taps import EAGLE3_KEY, named_taps
from specfx.decode.drafters.networks import ChainHead, HeadArgs
from specfx.decode.steps.taps import FINAL
from specfx.errors import ArgumentError

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
_INPUTS = ("q_proj", "k_proj", "v_proj")


def _keep_head_norms(trunk: Any, keeps: bool) -> None:
    """Without them, Qwen3's layers are Llama's."""
    for layer in () if keeps else trunk.layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = nn.Identity()


class Eagle1Head(ChainHead):
    """Imitates the target's last state, which is already normalised, so it lacks two norms."""

    def __init__(self, args: HeadArgs, *, norms_heads: bool, bias: bool, qkv_bias: bool) -> None:
        super().__init__(args, norm_output=False)
        _keep_head_norms(self.model, norms_heads)
        width, first = args.config.hidden_size, self.model.layers[0]
        self.fc = self.new_linear(2 * width, width, bias)
        self.norm, first.input_layernorm = nn.Identity(), nn.Identity()
        for layer in self.model.layers if qkv_bias else ():
            for name in _INPUTS:
                outputs = getattr(layer.self_attn, name).out_features
                setattr(layer.self_attn, name, self.new_linear(width, outputs, bias=True))

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        joined: Tensor = self.fc(torch.cat([embedded, states[:, 0]], -1))
        return joined


class Eagle3Head(ChainHead):
    """Joins several of the target's states, [tokens, taps, features]. Its own have no taps."""

    def __init__(
        self,
        args: HeadArgs,
        *,
        norms_heads: bool,
        use_aux_hidden_state: bool,
        norm_before_fc: bool,
        fc_norm: bool,
        norm_before_residual: bool,
        norm_output: bool,
        norm_before_head: bool,
    ) -> None:
        super().__init__(args, norm_output)
        _keep_head_norms(self.model, norms_heads)
        width, joined = args.config.hidden_size, args.taps * args.target_features
        self.own_shape, self.norm_before_head = (width,), norm_before_head
        self.fc = self.new_linear(joined, width) if use_aux_hidden_state else nn.Identity()
        self.input_norm = self.new_norm(joined) if norm_before_fc else nn.Identity()
        normed_taps = range(args.taps if fc_norm else 0)
        self.fc_norm = nn.ModuleList(self.new_norm(args.target_features) for _ in normed_taps)
        first = self.model.layers[0]
        for name in _INPUTS:
            narrow = getattr(first.self_attn, name)
            wide = self.new_linear(2 * width, narrow.out_features, narrow.bias is not None)
            setattr(first.self_attn, name, wide)
        self.model.layers[0] = _WideLayer(first, self.new_norm(width), norm_before_residual)

    @staticmethod
    def joins_taps(flags: Mapping[str, bool]) -> bool:
        return flags["use_aux_hidden_state"]

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        if states.ndim == 3:
            if len(self.fc_norm):
                states = torch.cat([f(states[:, i]) for i, f in enumerate(self.fc_norm)], -1)
            states = self.fc(self.input_norm(states.flatten(1)))
        return torch.cat([embedded, states], -1)


class _WideLayer(nn.Module):
    """Attends over the embedding and the state side by side. Only the state is the residual."""

    def __init__(self, layer: Any, hidden_norm: nn.Module, norm_before_residual: bool) -> None:
        super().__init__()
        self.input_layernorm, self.hidden_norm = layer.input_layernorm, hidden_norm
        self.self_attn, self.mlp = layer.self_attn, layer.mlp
        self.post_attention_layernorm = layer.post_attention_layernorm
        self.norm_before_residual = norm_before_residual

    def forward(self, joined: Tensor, **settings: Any) -> Tensor:
        embedded, state = joined.chunk(2, -1)
        normed = self.hidden_norm(state)
        both = torch.cat([self.input_layernorm(embedded), normed], -1)
        residual = normed if self.norm_before_residual else state
        hidden = residual + self.self_attn(hidden_states=both, **settings)[0]
        return torch.add(hidden, self.mlp(self.post_attention_layernorm(hidden)))


def _read_eagle1(found: HeadMetadata) -> HeadSpec:
    settings = found.settings
    qkv_bias = settings.flag("qkv_bias", settings.text("model_type") == "qwen2")
    flags = {"bias": settings.flag("bias", True), "qkv_bias": qkv_bias}
    return found.spec(
        EAGLE1,
        "SafeAILab",
        _layers(settings, "llama"),
        ties=False,  # its config is a copy of its target's, so its tie is not the head's
        taps=(FINAL,),
        flags=flags,
        arguments={"norms_heads": _stores_head_norms(found)},
        logit_scale=settings.positive("logit_scale", 1),
    )


def _layers(settings: Settings, default: str) -> Any:
    """SpecForge builds Llama's layers, whatever family the rest of its config was copied from."""
    family = settings.text("model_type", default)
    is_named_llama = any(name.startswith("Llama") for name in settings.names("architectures"))
    if family not in _MODEL_TYPES and not is_named_llama:
        raise ArgumentError(
            f"its layers are of the family {family!r}, not one of {', '.join(_MODEL_TYPES)}"
        )
    unsupported.refuse(settings, unsupported.EAGLE)
    heads = settings.integer("num_attention_heads")
    llamas = {"num_key_value_heads": heads, "head_dim": settings.integer("hidden_size") // heads}
    all_slide = settings.flag("use_sliding_window") and "layer_types" not in settings
    return qwen3_layers(Settings(llamas) | settings, 0 if all_slide else None)


def _stores_head_norms(found: HeadMetadata) -> bool:
    return any(key.endswith((".q_norm.weight", ".k_norm.weight")) for key in found.keys)


def _eagle3(
    found: HeadMetadata, format: str, config: Any, settings: Settings, norms_heads: bool
) -> HeadSpec:
    flags = {name: settings.flag(name) for name in _FLAGS} | {"norm_before_head": True}
    flags["use_aux_hidden_state"] = settings.flag("use_aux_hidden_state", True)
    taps, guess = _taps(found, settings) if flags["use_aux_hidden_state"] else ((FINAL,), "")
    return found.spec(
        EAGLE3,
        format,
        config,
        taps=taps,
        flags=flags,
        arguments={"norms_heads": norms_heads},
        logit_scale=settings.positive("logit_scale", 1),
        guesses={"taps": guess} if guess else {},
    )


def _taps(found: HeadMetadata, settings: Settings) -> tuple[tuple[int, ...], str]:
    """With a sentence if they are a guess."""
    usual = 2, found.target_layers // 2, found.target_layers - 3
    if taps := named_taps(settings):
        return taps, ""
    if not (ids := settings.section("eagle_config").integers(EAGLE3_KEY)):
        return usual, f"its config names no taps, so they are EAGLE-3's usual {list(usual)}"
    # SpecForge names the layer whose output is tapped. Others use the key as we count.
    if found.target_layers in ids:
        return ids, ""
    taps = tuple(each + 1 for each in ids)
    guess = f"its layer ids are read as SpecForge's, so the taps are {list(taps)}; "
    return taps, "" if taps == usual else guess + f"other trainers mean {list(ids)}"


def _read_specforge_eagle3(found: HeadMetadata) -> HeadSpec:
    nested = found.settings.section("eagle_config")
    # Where both levels have a key, the one that vLLM reads decides.
    own = nested.only(*_FLAGS, "logit_scale") | found.settings
    own |= nested.only("use_aux_hidden_state", "norm_before_fc")
    # EAGLE3-Vicuna's config counts its target's layers.
    is_one = found.has("midlayer.") and not found.has("layers.")
    config = _layers(found.settings | Settings({"num_hidden_layers": 1} if is_one else {}), "llama")
    return _eagle3(found, "SpecForge", config, own, _stores_head_norms(found))


def _read_speculators_eagle3(found: HeadMetadata) -> HeadSpec:
    layers = found.settings.section("transformer_layer_config", required=True)
    norms_heads = layers.text("model_type", "qwen3") == "qwen3" and layers.flag("qk_norm", True)
    own = layers.only("logit_scale", "eagle_config", EAGLE3_KEY) | found.settings
    spec = _eagle3(found, "speculators", _layers(layers, "qwen3"), own, norms_heads)
    return found.noting_default(spec, "norm_before_residual")


def _is_eagle1(found: HeadMetadata) -> bool:
    has_norms = found.has("norm.") or found.has("layers.0.input_")
    has_eagles_layers = found.settings.text("model_type") in _MODEL_TYPES and found.has("layers.0.")
    return found.has("fc.") or (has_eagles_layers and not has_norms)


EAGLE1: Family = Family(
    name="eagle",
    detect=_is_eagle1,
    read=_read_eagle1,
    network=Eagle1Head,
    contract=Contract(),
    drafter=ChainDrafter,
    hints=Hints(("eagle",), tensors=("fc.weight",)),
)
EAGLE3: Family = Family(
    name="eagle3",
    detect=lambda found: found.has("midlayer.") or found.has("layers.0.hidden_norm."),
    read=_read_specforge_eagle3,
    network=Eagle3Head,
    contract=Contract(),
    drafter=ChainDrafter,
    hints=Hints(("eagle3",), ("draft_vocab_size", "eagle_config"), ("midlayer.hidden_norm",)),
    read_speculators=_read_speculators_eagle3,
)
