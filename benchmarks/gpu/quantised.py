"""The linear kernel on packed weights, against itself on bf16, at Llama-3-8B's down projection."""

import math
from functools import cache, partial

import torch

from benchmarks.gpu.table import print_table
from specfx.ir import ops
from specfx.ir.formats import FAMILIES
from specfx.lowering.triton.kernels import KERNELS, ON_PACKED


def main(rig):
    depth, width = rig.size((14336, 4096), (256, 16))

    def timed(kernel, tokens, weight, nbytes, *rest):
        sets = rig.input_sets(lambda: (rig.normal(tokens, depth), weight(), None, *rest), nbytes)
        return rig.microseconds(kernel, sets)

    @cache
    def in_bf16(tokens):
        weight = partial(rig.normal, width, depth)
        return timed(KERNELS[ops.linear].emit, tokens, weight, 2 * width * depth)

    def measure(format, tokens):
        """Any bytes serve as a weight, since the kernel does the same for all."""
        shape = format.shape_for(width, depth)
        weight = partial(torch.randint, 64, shape, dtype=torch.uint8, device=rig.device)
        nbytes, packing = math.prod(shape), ([format.name], [width], [], torch.bfloat16)
        ours = timed(ON_PACKED[ops.linear], tokens, weight, nbytes, *packing)
        gain = in_bf16(tokens).over(ours).shown(2, "x")
        return f"{ours.value:.1f}", rig.of_roofline(nbytes, ours.value), gain

    rows = {
        f"{first.name}, {tokens} tokens": partial(measure, first, tokens)
        for first, *_ in FAMILIES.values()
        for tokens in rig.size((1, 5, 32, 2048), (5,))
    }
    return print_table(["Format", "µs", "Of the roofline", "Over bf16"], rows)
