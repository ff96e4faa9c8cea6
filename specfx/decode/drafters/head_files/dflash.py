"""The layouts of DFlash."""

from functools import partial
from typing import Any

from specfx.decode.drafters.head_files import unsupported
from specfx.decode.drafters.head_files.blueprint import Blueprint
from specfx.decode.drafters.head_files.evidence import Evidence
from specfx.decode.drafters.head_files.layers import SLIDING, qwen3_layers, slides
from specfx.decode.drafters.head_files.limits import MAX_BLOCK
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.drafters.head_files.taps import named_taps
from specfx.decode.drafters.heads.dflash import Block, DFlashHead
from specfx.errors import ArgumentError

_MASK_KEYS = ("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id")
# vLLM reads these from the config of the layers, which is the top level in z-lab's layout.
_BESIDE_THE_LAYERS = ("is_causal", "is_neox_style", "logit_scale", "has_own_lm_head")


def _dflash(
    found: Evidence, layout: str, config: Any, own: Settings, taps: tuple[int, ...], **flags: bool
) -> Blueprint:
    is_original, mask_key = layout == "z-lab", own.first_of(*_MASK_KEYS)
    unsupported.refuse(own, unsupported.DFLASH)
    if own.flag("has_own_lm_head") and "lm_head.weight" not in found.keys:
        raise ArgumentError("its config says has_own_lm_head, but lm_head.weight is missing")
    block = Block(
        own.integer("block_size", 16 if is_original else 8, least=2, most=MAX_BLOCK),
        own.integer(mask_key, least=0),
        window_from_anchor=not is_original,
        embedding_scale=own.positive("input_embedding_scale", 1),
        target_embedding_scale=_embedding_scale(found.target),
        value_scale=own.positive("attention_value_scale", 1),
        logit_scale=_logit_scale(own),
        logit_cap=max(0.0, own.number("final_logit_softcapping", 0)),
    )
    if block.mask_token >= config.vocab_size:
        raise ArgumentError(f"its {mask_key}, {block.mask_token}, is not in the vocabulary")
    flags["sample_from_anchor"] = own.flag("sample_from_anchor")
    flags["is_neox_style"] = own.flag("is_neox_style", True)
    # z-lab trains on the output of the target's embedding, and speculators on its table.
    flags["scale_embedding"] = (
        is_original and block.target_embedding_scale != 1 and "input_embedding_scale" not in own
    )
    head = partial(DFlashHead, block=block)
    return found.blueprint("dflash", layout, head, config, taps=taps, flags=flags)


def _embedding_scale(target: Any) -> float:
    """What the target's embedding multiplies its rows by. `scale_emb` is MiniCPM's."""
    is_gemma = "gemma" in target.model_type
    return float(target.hidden_size**0.5 if is_gemma else getattr(target, "scale_emb", 1))


def _logit_scale(own: Settings) -> float:
    """vLLM reads one of the keys, and z-lab's code the other."""
    scales = {own.positive(key, 1) for key in ("logit_scale", "output_multiplier")} - {1}
    if len(scales) > 1:
        raise ArgumentError("its config's logit_scale and output_multiplier differ")
    return min(scales, default=1.0)


def zlab_dflash(found: Evidence) -> Blueprint:
    top, nested = found.settings, found.settings.section("dflash_config")
    # Where several levels have a key, the one that vLLM reads decides.
    own = top | top.section("eagle_config") | nested
    own |= top.only(*_BESIDE_THE_LAYERS)
    from_anchor = own.flag("sample_from_anchor")
    if top.flag("sample_from_anchor", from_anchor) != from_anchor:
        raise ArgumentError("its config's sample_from_anchor differs from that in dflash_config")
    layers = own.integer("num_target_layers", found.target_layers)
    if layers != found.target_layers:
        raise ArgumentError(f"it is for a target of {layers} layers, not {found.target_layers}")
    if "swa_window_size" in own:
        top |= Settings({"sliding_window": own.integer("swa_window_size")})
    by_depth = top.flag("use_sliding_window") and "layer_types" not in top
    first_sliding = top.integer("max_window_layers", 28, least=0) if by_depth else None
    config = qwen3_layers(top, 0 if own.flag("use_swa") else first_sliding)
    causal = own.first_of("is_causal", "causal")
    return _dflash(
        found,
        "z-lab",
        config,
        own,
        named_taps(top),
        is_causal=own.flag(causal),
        # Unless told, only layers that slide by their type are causal.
        sliding_window_non_causal=not own.flag(causal, slides(top) or by_depth),
    )


def speculators_dflash(found: Evidence) -> Blueprint:
    layers = found.settings.section("transformer_layer_config", required=True)
    # speculators builds Qwen3's layers whatever family its config names.
    config, flag = qwen3_layers(layers), "sliding_window_non_causal"
    own = layers.only(*_BESIDE_THE_LAYERS, *unsupported.DFLASH) | found.settings
    plan = _dflash(
        found,
        "speculators",
        config,
        own,
        own.integers("aux_hidden_state_layer_ids"),
        is_causal=own.flag("is_causal"),
        sliding_window_non_causal=not own.flag("is_causal", not own.flag(flag)),
    )
    is_open = SLIDING in config.layer_types and "is_causal" not in own
    return found.noting_default(plan, flag) if is_open else plan
