"""Keys that change what a head computes in vLLM or in transformers, and that specfx refuses.

Most keys that add a part need no entry here, because the part's tensors are refused as unused.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from specfx.decode.drafters.head_files.settings import Settings
from specfx.errors import ArgumentError


class Feature(NamedTuple):
    what: str
    harmless: Any = None  # the value that turns it off, beside null


_PARTIAL = Feature("layers that rotate only part of each head", 1)
_SINKS = Feature("attention sinks", False)

# In the config of EAGLE's and DFlash's layers, and in its `rope_parameters`.
LAYERS = {
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct", "rotary_emb_fraction"), _PARTIAL),
    "llama_4_scaling": Feature("queries that are scaled by their position"),
}
ROPE = {
    "partial_rotary_factor": _PARTIAL,
    "use_fope": Feature("Fourier position embeddings", False),
    **dict.fromkeys(
        ("alpha", "max_trained_positions", "short_mscale", "long_mscale"),
        Feature("a scaling of RoPE that transformers lacks"),
    ),
}
QUANTISATION = {"transform_config": Feature("rotated activations", {})}
EAGLE = {"is_causal": Feature("attention that sees ahead", True)}
DFLASH = {
    "attention_sink_bias": _SINKS,
    "add_swa_attention_sink_bias": _SINKS,
    "use_aux_hidden_state": Feature("a context that does not go through fc", True),
}
MTP = {
    "chain_hidden_post_norm": Feature("modules without a final norm of their own"),
    "logits_mup_width_multiplier": Feature("scaled states before the output head", 1),
    "unpadded_vocab_size": Feature("an output head that is cut short"),
    "mtp_per_layer_config": Feature("modules of other sizes than the target's layers", {}),
}


def refuse(settings: Settings, features: Mapping[str, Feature]) -> None:
    for key, (what, harmless) in features.items():
        if key in settings and (value := settings.values[key]) != harmless:
            raise ArgumentError(
                f"its config's {key} is {value!r:.60}, and specfx does not support {what}"
            )
