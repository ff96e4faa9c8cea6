"""Map specfx ops to the kernels of one target. What no op covers stays ATen."""

from collections import Counter
from collections.abc import Callable, Set
from functools import partial

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.graph import main_device
from specfx.ir.report import Declined, StageRecord
from specfx.lowering import cpu, npu, triton


def _reference(graph: Graph) -> StageRecord:
    # Calling an op runs its reference, so the graph is ready as it is.
    names = (ops.NAMES[node.target] for node in graph.nodes if node.target in ops.NAMES)
    return StageRecord("reference", Counter(names))


_BY_DEVICE = {"cpu": "cpu", "cuda": "triton", "npu": "npu"}


def lowering_for(graph: Graph, asked: str) -> str | None:
    return _BY_DEVICE.get(main_device(graph).type) if asked == "auto" else asked


def lower(
    graph: Graph,
    lowering: str,
    npu_chip: str = "auto",
    moe_comm: str | None = None,
    int8_weights: Set[Node] | None = None,
) -> StageRecord:
    """Lower in place. The record is named for the lowering that was in fact used."""
    lowerings: dict[str, Callable[[Graph], StageRecord]] = {
        "cpu": partial(cpu.lower, int8_weights=int8_weights),
        "triton": triton.lower,
        "npu": partial(npu.lower, chip_name=npu_chip, moe_comm=moe_comm),
        "reference": _reference,
    }
    if (name := lowering_for(graph, lowering)) is None:
        reason = f"specfx has none for {main_device(graph).type}"
        return _fall_back(graph, Declined("kernels", reason))
    try:
        return lowerings[name](graph)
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
