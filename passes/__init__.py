"""Graph-to-graph passes. Each edits a graph in place and returns a record of what it did."""

from specfx.passes.in_place import restore_cache_writes
from specfx.passes.recognise import recognise

__all__ = ["recognise", "restore_cache_writes"]
