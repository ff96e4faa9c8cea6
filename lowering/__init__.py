"""Map specfx ops to the kernels of one target. What no op covers stays ATen."""

from collections import Counter
from collections.abc import Callable

from torch.fx import Graph

from specfx.ir import ops
from specfx.ir.graph import devices_of
from specfx.ir.report import Declined, StageRecord
from specfx.lowering import cpu, triton


def _reference(graph: Graph) -> StageRecord:
    # Calling an op runs its reference, so the graph is ready as it is.
    names = (ops.NAMES[node.target] for node in graph.nodes if node.target in ops.NAMES)
    return StageRecord("reference", Counter(names))


LOWERINGS: dict[str, Callable[[Graph], StageRecord]] = {
    "cpu": cpu.lower,
    "triton": triton.lower,
    "reference": _reference,
}


def lower(graph: Graph, lowering: str) -> StageRecord:
    """Lower in place. The record is named for the lowering that was in fact used."""
    if lowering == "auto":
        devices = {device.type for device in devices_of(graph)}
        if others := sorted(devices - {"cpu", "cuda"}):
            return _fall_back(graph, Declined("kernels", f"specfx has none for {others[0]}"))
        lowering = "triton" if "cuda" in devices else "cpu"
    try:
        return LOWERINGS[lowering](graph)
    except cpu.BuildError as error:
        return _fall_back(graph, Declined("CPU kernels", str(error)))
    except triton.Unavailable as error:
        return _fall_back(graph, Declined("Triton kernels", str(error)))


def _fall_back(graph: Graph, cause: Declined) -> StageRecord:
    record = _reference(graph)
    record.decline_loudly(
        Declined(cause.what, f"{cause.reason}; the slower references run instead")
    )
    return record
