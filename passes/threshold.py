"""Predict from how many tokens on sequence parallelism pays."""

from collections.abc import Sequence

from torch.fx import Graph

from specfx.ir.comm.transport import rows_per_rank
from specfx.ir.machines import Machine
from specfx.passes.cost import break_even, seconds_per_token
from specfx.passes.expert_parallel import Variant
from specfx.passes.sequence_parallel import Sharded


def first_gain(
    plain: Graph, sharded: Sharded, variants: Sequence[Variant], ranks: int, machine: Machine
) -> int | None:
    """The fewest tokens from which the variant that would run is faster than the plain graph."""
    each, least = seconds_per_token(sharded.moved, machine), None

    def saved(tokens: int) -> float:
        return (tokens - rows_per_rank(tokens, ranks)) * each - machine.offer

    for variant in reversed(variants):
        own = break_even(plain, variant.graph, machine, saved)
        if own is None or (least is not None and own >= least):
            break
        if (least := max(own, variant.min_tokens)) > variant.min_tokens:
            break
    return least
