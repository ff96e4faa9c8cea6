"""The layouts of DFlash."""

from functools import partial
from typing import Any

from specfx.drafters.heads.dflash import Block, DFlashHead
from specfx.head_files.blueprint import Blueprint
from specfx.head_files.evidence import Evidence
from specfx.head_files.settings import Settings
from specfx.ir.errors import ArgumentError

MAX_BLOCK = 128


def _dflash(
    found: Evidence, layout: str, config: Any, own: Settings, taps: tuple[int, ...], **flags: bool
) -> Blueprint:
    is_original = layout == "z-lab"
    block = Block(
        own.integer("block_size", 16 if is_original else 8, least=2),
        own.integer("mask_token_id", least=0),
        window_from_anchor=not is_original,
        embedding_scale=own.number("input_embedding_scale", 1),
        logit_scale=own.number("output_multiplier", 1),
        logit_cap=max(0.0, own.number("final_logit_softcapping", 0)),
    )
    if block.size > MAX_BLOCK:
        raise ArgumentError(f"its block_size is {block.size}, and the limit is {MAX_BLOCK}")
    if block.mask_token >= config.vocab_size:
        raise ArgumentError(f"its mask_token_id, {block.mask_token}, is not in the vocabulary")
    flags["sample_from_anchor"] = own.flag("sample_from_anchor")
    head = partial(DFlashHead, block=block)
    return found.blueprint("dflash", layout, head, config, taps=taps, flags=flags)


def zlab_dflash(found: Evidence) -> Blueprint:
    own = found.settings | found.settings.section("dflash_config")
    layers = own.integer("num_target_layers", found.target_layers)
    if layers != found.target_layers:
        raise ArgumentError(f"it is for a target of {layers} layers, not {found.target_layers}")
    window = {"sliding_window": own.integer("swa_window_size")} if "swa_window_size" in own else {}
    causal = "causal" if "causal" in own else "is_causal"
    return _dflash(
        found,
        "z-lab",
        (found.settings | Settings(window)).qwen3_layers(all_slide=own.flag("use_swa")),
        own,
        tuple(each + 1 for each in own.integers("target_layer_ids")),
        is_causal=own.flag(causal),
        # Unless told, only layers that slide by their type are causal.
        sliding_window_non_causal=not own.flag(causal, found.settings.slides),
    )


def speculators_dflash(found: Evidence) -> Blueprint:
    own, flag = found.settings, "sliding_window_non_causal"
    # speculators builds Qwen3's layers whatever family its config names.
    config = own.section("transformer_layer_config", required=True).qwen3_layers()
    taps = own.integers("aux_hidden_state_layer_ids")
    plan = _dflash(
        found, "speculators", config, own, taps, is_causal=False, **{flag: own.flag(flag)}
    )
    return found.noting_default(plan, flag) if "sliding_attention" in config.layer_types else plan
