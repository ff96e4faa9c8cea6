"""The largest sizes that a head's config may state. Its widths are bounded by its tensors."""

from specfx.head_files.settings import Settings
from specfx.ir.errors import ArgumentError

MAX_CONFIG_BYTES = 16 << 20
MAX_LAYERS = 64  # of a head; and the most MTP modules
MAX_TAPS = 256
MAX_BLOCK = 128
MAX_COUNT = 4096  # transformers makes lists of these lengths, even on the meta device
MAX_WINDOW = 1 << 30

_BY_ENDING = {
    **dict.fromkeys(("_layers", "_experts", "_heads", "_labels"), MAX_COUNT),
    "sliding_window": MAX_WINDOW,
}


def check_sizes(settings: Settings) -> None:
    for key, value in settings.values.items():
        for ending, most in _BY_ENDING.items():
            if type(value) is int and key.endswith(ending) and value > most:
                raise ArgumentError(f"its config's {key} is {value}, and the limit is {most}")


def check_count(count: int, what: str, most: int) -> int:
    if count > most:
        raise ArgumentError(f"it has {count} {what}, and a head may have {most}")
    return count
