"""Three numbers that show, almost surely, when a tensor differs between ranks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_CHUNK = 1 << 18

Sketch = Sequence[float]  # the number of elements, a weighted sum, and how far rounding moves it


@torch.no_grad()
def sketch_of(tensor: Tensor) -> Sketch:
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    weights = torch.arange(min(values.numel(), _CHUNK), dtype=torch.float64, device="cpu").cos()
    total = squares = 0.0
    for index, chunk in enumerate(values.reshape(-1).split(_CHUNK)):
        wide = chunk.cpu().double().nan_to_num(0.5, 1.5, -2.5).clamp(-1e100, 1e100)
        total += (1 + math.cos(index) / 2) * float(wide @ weights[: len(wide)])
        squares += float(wide @ wide)
    rounding = torch.finfo(values.dtype).eps if values.is_floating_point() else 0.0
    return [values.numel(), total, max(rounding, 1e-12) * math.sqrt(squares)]


def differ(sketches: Sequence[Sketch]) -> bool:
    count, total, slack = sketches[0]
    return any(other[0] != count or abs(other[1] - total) > slack for other in sketches)
