"""Map specfx ops to the kernels of one target. What no op covers stays ATen."""

from collections.abc import Set
from typing import ClassVar

import torch
from torch.fx import Graph, Node

from specfx.errors import Unavailable
from specfx.ir.graph import main_device
from specfx.ir.report import Declined, PassRecord
from specfx.ir.sampling import TopK
from specfx.lowering.base import Lowering
from specfx.lowering.cpu import CpuLowering
from specfx.lowering.npu import NpuLowering
from specfx.lowering.triton import TritonLowering
from specfx.options import LOWERING_BY_DEVICE

_LOWERINGS = {each.name: each for each in (Lowering, CpuLowering, TritonLowering, NpuLowering)}


class _NoLowering(Lowering):
    """For a device that specfx has no kernels for."""

    top_k: ClassVar[TopK] = None

    def lower(self, graph: Graph, *_: object, **__: object) -> PassRecord:
        raise Unavailable(f"specfx has none for {main_device(graph).type}")


def lowering_for(asked: str, device: torch.device, npu_chip: str = "auto") -> Lowering:
    name = LOWERING_BY_DEVICE.get(device.type, "") if asked == "auto" else asked
    return _LOWERINGS.get(name, _NoLowering)(npu_chip)


def lower(
    graph: Graph,
    lowering: Lowering,
    moe_comm: str | None = None,
    int8_weights: Set[Node] | None = None,
) -> PassRecord:
    """Lower in place, or else to the references. The record is named for what was in fact used."""
    try:
        record = lowering.lower(graph, moe_comm, int8_weights)
    except Unavailable as error:
        lowering, title = Lowering(), lowering.title
        record = lowering.lower(graph)
        record.decline_loudly(Declined(title, f"{error}; the slower references run instead"))
    if int8_weights is not None and not lowering.reads_int8:
        record.decline_loudly(Declined("int8 weights", "only the CPU kernels read them"))
    return record
