"""Trace a stretch that a graph repeats, such as a layer, only once.

Tracing to ATen takes longer than Dynamo and all passes together. So each repeat goes through it as
one opaque call, and is then replaced by a copy of the stretch's own trace. The passes see the same
graph either way.
"""

from specfx.backend.repeats.folding import through_aten

__all__ = ["through_aten"]
