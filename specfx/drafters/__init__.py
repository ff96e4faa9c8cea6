"""The drafters: a small model, and n-gram lookup."""

from specfx.drafters.model import ModelDrafter
from specfx.drafters.ngram import NgramDrafter

__all__ = ["ModelDrafter", "NgramDrafter"]
