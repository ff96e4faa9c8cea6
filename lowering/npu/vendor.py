"""Every use of torch_npu. Nothing here imports it before a lowered graph runs."""

import os
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from specfx.errors import SpecfxError, summarise
from specfx.ir.comm.groups import Group
from specfx.lowering.npu.chips import CHIPS, Chip
from specfx.lowering.npu.tracing import tracer_of

_DEFAULT_BUFFER_MEGABYTES = 200


class Op:
    """Stands for one of `torch.ops.npu`, defined or not. A graph's code spells it as that op."""

    def __init__(self, name: str) -> None:
        self.name = f"npu_{name}"
        self.__module__, self.__name__ = "torch._ops.npu", f"{self.name}.default"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracer := tracer_of(args):
            return tracer.create_proxy("call_function", self, args, kwargs, self.name)
        return getattr(torch.ops.npu, self.name).default(*args, **kwargs)


rms_norm = Op("rms_norm")
gemma_rms_norm = Op("gemma_rms_norm")
add_rms_norm = Op("add_rms_norm")
add_layer_norm = Op("add_layer_norm")
swiglu = Op("swiglu")
rotary_mul = Op("rotary_mul")
scatter_nd_update_ = Op("scatter_nd_update_")
fused_infer_attention_score = Op("fused_infer_attention_score")
moe_gating_top_k = Op("moe_gating_top_k")
moe_init_routing_v2 = Op("moe_init_routing_v2")
weight_quant_batchmatmul = Op("weight_quant_batchmatmul")
grouped_matmul = Op("grouped_matmul")
moe_token_unpermute = Op("moe_token_unpermute")
moe_distribute_dispatch_v2 = Op("moe_distribute_dispatch_v2")
moe_distribute_combine_v2 = Op("moe_distribute_combine_v2")
mm_reduce_scatter_base = Op("mm_reduce_scatter_base")
all_gather_base_mm = Op("all_gather_base_mm")
top_k_top_p = Op("top_k_top_p")


def require_ops(device: torch.device) -> None:
    if not hasattr(torch.ops.npu, rms_norm.name):
        try:
            import_module("torch_npu")
        except Exception as error:  # without CANN, its libraries fail to load
            raise SpecfxError(
                f'lowering="npu" needs torch_npu and CANN to run ({summarise(error)}). Without '
                "them, a model on the meta device can still be lowered and inspected"
            ) from error
    if device.type != "npu" and _is_available():
        raise SpecfxError(f'lowering="npu" needs the tensors on an NPU; these are on {device.type}')


def _is_available() -> bool:
    return hasattr(torch, "npu") and bool(torch.get_device_module("npu").is_available())


def installed_chip() -> Chip | None:
    if not _is_available():
        return None
    version = torch.get_device_module("npu").get_soc_version()
    known = (chip for chip in CHIPS.values() if version in chip.soc_versions)
    return next(known, Chip(f"chip of version {version}", range(0), has_all_kernels=False))


def buffer_bytes() -> int:
    """What HCCL gives each communicator."""
    setting = os.environ.get("HCCL_BUFFSIZE", "")
    return (int(setting) if setting.isdecimal() else _DEFAULT_BUFFER_MEGABYTES) << 20


def communicator(group: str) -> str:
    """HCCL's name for a group. Asking for it is a collective, so a graph does that as it runs."""
    return str(_hccl(group).get_hccl_comm_name(dist.get_rank()))


def _hccl(group: str) -> Any:
    return Group(group).handle._get_backend(torch.device("npu"))


def mc2_communicator(group: str) -> str:
    """Dispatch and combine allow no other collective on theirs, so they get a twin of the group."""
    ranks = Group(group)
    return communicator(ranks.twin(dist.get_backend(ranks.handle)).name)
