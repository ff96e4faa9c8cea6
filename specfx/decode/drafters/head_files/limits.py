"""The largest sizes of a head, beside those that bound any model's config."""

from specfx.errors import ArgumentError

MAX_LAYERS = 64  # and the most MTP modules
MAX_TAPS = 256
MAX_BLOCK = 128
MAX_WINDOW = 1 << 30


def check_count(count: int, what: str, most: int) -> int:
    if count > most:
        raise ArgumentError(f"it has {count} {what}, and a head may have {most}")
    return count
