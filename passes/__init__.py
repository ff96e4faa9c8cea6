"""Graph-to-graph passes. Each returns a record of what it did."""

from specfx.passes.in_place import restore_cache_writes
from specfx.passes.layouts import infer_layouts, main_group
from specfx.passes.recognise import recognise
from specfx.passes.sequence_parallel import sequence_parallel

__all__ = ["infer_layouts", "main_group", "recognise", "restore_cache_writes", "sequence_parallel"]
