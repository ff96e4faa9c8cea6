"""The drafters: a small model, and n-gram lookup."""

from specfx.decode.drafters.model import ModelDrafter
from specfx.decode.drafters.ngram import NgramDrafter

__all__ = ["ModelDrafter", "NgramDrafter"]
