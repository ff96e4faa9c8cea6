"""The names of a head's tensors, without fetching one. Its layout is read from those."""

import json
import os
from pathlib import Path

from huggingface_hub import get_safetensors_metadata

from specfx.decode.drafters.head_files.layouts import self_description
from specfx.decode.drafters.head_files.mtp import COUNT_KEYS, module_count, text_settings
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.loading.stored_weights import StoredWeights, file_of


def stored_names(name: str) -> list[str] | None:
    if os.path.isfile(name):
        return None
    if index := file_of(name, "model.safetensors.index.json"):
        return list(json.loads(Path(index).read_bytes())["weight_map"])
    if os.path.isdir(name):
        return list(StoredWeights(name).shapes) if file_of(name, "model.safetensors") else None
    try:
        return list(get_safetensors_metadata(name).weight_map)
    except Exception:  # offline, or a pickle; the caller says that it presumed
        return None


def presumed_names(settings: Settings, wants_mtp: bool) -> list[str]:
    """The few that tell the layouts apart, as published heads with such a config have them."""
    if wants_mtp:
        text = text_settings(settings)
        first, count = text.integer("num_hidden_layers"), module_count(text, 0)
        if text.first_of(*COUNT_KEYS) == "mtp_num_hidden_layers":
            blocks, part = [f"mtp.layers.{index}" for index in range(count)], "input_layernorm"
        else:
            blocks, part = [f"model.layers.{first + index}" for index in range(count)], "eh_proj"
        is_moe = any(value for key, value in text.values.items() if key.endswith("_experts"))
        parts = [part, "mlp.experts.0"] if is_moe else [part]
        return [f"{block}.{each}.weight" for block in blocks for each in parts]
    description = self_description(settings).lower()
    if "dflash" in description or "dflash_config" in settings:
        return ["hidden_norm.weight"]
    if "eagle3" in description or "draft_vocab_size" in settings or "eagle_config" in settings:
        return ["midlayer.hidden_norm.weight"]
    return ["fc.weight"] if "eagle" in description else []
