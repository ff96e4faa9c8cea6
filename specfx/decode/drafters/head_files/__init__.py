"""Read the checkpoints of EAGLE, EAGLE-3, MTP and DFlash heads, in their published layouts."""

from specfx.decode.drafters.head_files.blueprint import Blueprint
from specfx.decode.drafters.head_files.checkpoint import HeadCheckpoint, open_head, outline_head

__all__ = ["Blueprint", "HeadCheckpoint", "open_head", "outline_head"]
