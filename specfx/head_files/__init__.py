"""Read the checkpoints of EAGLE, EAGLE-3, MTP and DFlash heads, in their published layouts."""

from specfx.head_files.checkpoint import HeadCheckpoint, open_head

__all__ = ["HeadCheckpoint", "open_head"]
