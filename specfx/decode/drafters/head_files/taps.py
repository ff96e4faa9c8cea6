"""The keys under which a config names the layers that its head taps."""

from specfx.decode.drafters.head_files.settings import Settings

EAGLE3_KEY = "eagle_aux_hidden_state_layer_ids"

# In vLLM's order of precedence: a section, a key, and what turns its layer ids into taps.
_KEYS = (
    ("", EAGLE3_KEY, 0),
    ("dflash_config", "target_layer_ids", 1),
    ("", "dspark_target_layer_ids", 1),
    ("", "target_layer_ids", 1),
    ("dflash_config", "layer_ids", 0),
    ("eagle_config", "layer_ids", 0),
)


def named_taps(settings: Settings) -> tuple[int, ...]:
    for section, key, shift in _KEYS:
        if ids := (settings.section(section) if section else settings).integers(key):
            return tuple(each + shift for each in ids)
    return ()
