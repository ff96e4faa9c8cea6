"""The names of a head's tensors, without fetching one. Its layout is read from those."""

import json
import os
from pathlib import Path

from huggingface_hub import get_safetensors_metadata

from specfx.head_files.layouts import self_description
from specfx.head_files.settings import MAX_LAYERS, Settings
from specfx.stored_weights import StoredWeights, file_of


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
        text = settings | settings.section("text_config")
        first = text.integer("num_hidden_layers")
        count = min(text.integer("num_nextn_predict_layers", 0, least=0), MAX_LAYERS)
        stems = [f"model.layers.{first + index}.eh_proj" for index in range(count)]
        stems = stems or ["mtp.fc"] * ("mtp_num_hidden_layers" in text)
        is_moe = any(value for key, value in text.values.items() if key.endswith("_experts"))
        experts = [f"{stem.rpartition('.')[0]}.mlp.experts.0" for stem in stems if is_moe]
        return [f"{stem}.weight" for stem in (*stems, *experts)]
    description = self_description(settings).lower()
    if "dflash" in description or "dflash_config" in settings:
        return ["hidden_norm.weight"]
    if "eagle3" in description or "draft_vocab_size" in settings or "eagle_config" in settings:
        return ["midlayer.hidden_norm.weight"]
    return ["fc.weight"] if "eagle" in description else []
