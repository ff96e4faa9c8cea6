"""A tile of rows times a strip of weights, which linear layers and experts are built from."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specfx.ir.formats import GROUP
from specfx.lowering.triton.elements import Strided, add_product, at, narrowed
from specfx.lowering.triton.formats import Format, Loading, widened
from specfx.lowering.triton.launching import Chip, power_of_two

_MOST_WIDENED = 4096  # weights for each warp, which holds them in its registers


class Tiling(NamedTuple):
    rows: int
    features: int
    depth: int
    warps: int
    stages: int
    ahead: int = 0  # cache lines of each feature that are fetched before the last kernel has ended

    def fitted(self, chip: Chip, x: Tensor, weights: int, loading: Loading) -> "Tiling":
        """No deeper than `x`, and within the chip's shared memory and its registers."""
        line = (self.rows + weights * self.features) * x.itemsize
        most = power_of_two(chip.shared_bytes // (3 * line) + 1) // 2
        if loading != "plain":
            most = min(most, _MOST_WIDENED * self.warps // (weights * self.features))
        wanted = min(self.depth if x.itemsize == 2 else 32, power_of_two(x.shape[1]), most)
        depth = max(16 if loading == "plain" else GROUP, wanted)
        return self._replace(depth=depth, stages=chip.stages(self.stages, line * depth))

    def settings(self) -> dict[str, Any]:
        return {
            "ROWS": self.rows,
            "FEATURES": self.features,
            "DEPTH": self.depth,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


def tiling_of_codes(rows: int, loading: Loading) -> Tiling:
    """Hopper's matrix instructions take 64 features. A pipeline would shuffle bytes one by one."""
    return Tiling(rows, 64, 256, 4, 3) if loading == "words" else Tiling(rows, 64, 128, 4, 1)


@triton.jit
def prefetch(
    weight: Strided,
    features: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    AHEAD: tl.constexpr,
) -> None:
    """Keeps memory busy between kernels. L2 is coherent, so the weight may yet be written."""
    if AHEAD:
        line: tl.constexpr = 1024 // weight[0].dtype.element_ty.primitive_bitwidth
        depths = tl.minimum(start + tl.arange(0, AHEAD)[None, :] * line, end - 1)
        addresses = at(weight, (tl.minimum(features.T, width - 1), depths))
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1
        )


@triton.jit
def _add_tile(
    total: tl.tensor,
    inputs: tl.tensor,
    weight: Strided,
    FORMAT: Format,
    features: tl.tensor,
    is_feature: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    """Adds the product of `inputs` and the weight, from its input `start` on."""
    DEPTH: tl.constexpr = inputs.shape[1]
    if FORMAT[1] == "plain":
        down = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)[:, None]
        tile = tl.load(at(weight, (features, down)), is_feature & (down < end), 0.0)
        return add_product(total, inputs, tile)
    else:  # on the left, since a matrix unit takes only that side from registers
        tile = widened(weight, FORMAT, features, is_feature, start, end, DEPTH)
        return add_product(total.T, narrowed(tile, inputs.dtype).T, inputs.T).T


@triton.jit
def products(
    x: Strided,
    rows: tl.tensor,
    is_row: tl.tensor,
    weight: Strided,
    second_weight: Strided,
    FORMAT: Format,
    features: tl.tensor,
    is_feature: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """`x[rows, start:end] @ w[features, start:end].T` for one weight or two, in float32.

    `rows` is a column, and `features` a row.
    """
    total = tl.zeros([rows.shape[0], features.shape[1]], tl.float32)
    second_total = total
    for offset in range(start, end, DEPTH):
        along = tl.multiple_of(offset, DEPTH) + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(at(x, (rows, along)), is_row & (along < end), 0.0)
        total = _add_tile(total, inputs, weight, FORMAT, features, is_feature, offset, end)
        if second_weight is not None:
            second_total = _add_tile(
                second_total, inputs, second_weight, FORMAT, features, is_feature, offset, end
            )
    return total, second_total
