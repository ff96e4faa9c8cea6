"""Hold packed weights feature by feature, for a target whose kernels take them so."""

from typing import Any

import torch
from torch import Tensor, nn

from specfx.decode.packed.layers import Reordered, packed_weights_of
from specfx.ir import ops
from specfx.ir.formats import FORMATS
from specfx.ir.packing import Packed
from specfx.parallel.replication import Slices
from specfx.parallel.sharding.layers import become

_PARTS = ("weight", "weight_scales", "weight_zeros")


class ByRows(nn.Module):
    weight_scales: Tensor
    weight_zeros: Tensor | None

    @property
    def weight(self) -> Any:
        scales = self.weight_scales
        return ops.widen_rows(self._parameters["weight"], scales, self.weight_zeros, scales.dtype)


def hold_by_rows(model: nn.Module) -> None:
    """Replace each matrix of plain integer codes. Its scales are rounded to the model's dtype."""
    replaced: dict[Tensor, list[nn.Parameter | None]] = {}
    for module in model.modules():
        weight = packed_weights_of(module).get("weight")
        if weight is None or isinstance(module, Reordered) or not _fits(weight):
            continue
        if weight.data not in replaced:  # tied weights stay tied
            replaced[weight.data] = _by_rows(weight)
        module._parameters.update(zip(_PARTS, replaced[weight.data], strict=True))
        weight.data.data = weight.data.new_empty(0)  # it is held as a key until the end
        del module.weight_packing
        become(module, ByRows)
        if (slices := Slices.of(module)) and "weight" in slices.dims:
            slices.dims.update(dict.fromkeys(_PARTS, slices.dims["weight"]))


def _fits(weight: Packed) -> bool:
    format = FORMATS[weight.format]
    return format.bits in (4, 8) and format.scaling.name in ("scale", "zeroed")


def _by_rows(weight: Packed) -> list[nn.Parameter | None]:
    format, data = FORMATS[weight.format], weight.data
    parts = format.unpack(data if data.is_meta else data.cpu())
    codes, scales, *zeros = (part[: weight.features].flatten(1) for part in parts)
    codes = codes ^ format.zero  # two's complement
    codes = codes.view(torch.int8) if format.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    held = (each.to(data.device, copy=True) for each in (codes, scales.to(weight.dtype), *zeros))
    return [*(nn.Parameter(each, requires_grad=False) for each in held), None][: len(_PARTS)]
