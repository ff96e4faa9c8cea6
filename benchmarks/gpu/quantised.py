"""Kernels on packed weights, against themselves on bf16.

The linear kernel runs Llama-3-8B's down projection, and the experts are Qwen3-30B-A3B's.
"""

import math
from functools import cache, partial

import torch

from benchmarks.gpu import operators
from benchmarks.gpu.table import print_table
from specfx.ir.formats import FAMILIES, FORMATS
from specfx.ir.packing import Packed
from specfx.lowering.triton.experts import moe_experts
from specfx.lowering.triton.linear import linear


def main(rig):
    depth, width = rig.size((14336, 4096), (256, 16))

    def packed(format, *shape):
        """Any bytes serve, since a kernel does the same for all."""
        data = torch.randint(64, format.shape_for(*shape), dtype=torch.uint8, device=rig.device)
        return Packed(data, format.name, shape[-2], torch.bfloat16)

    def cells(nbytes, ours, in_bf16):
        gain = in_bf16.over(ours).shown(2, "x")
        return f"{ours.value:.1f}", rig.of_roofline(nbytes, ours.value), gain

    def timed(tokens, weight, nbytes):
        sets = rig.input_sets(lambda: (rig.normal(tokens, depth), weight(), None), nbytes)
        return rig.microseconds(linear, sets)

    @cache
    def in_bf16(tokens):
        return timed(tokens, partial(rig.normal, width, depth), 2 * width * depth)

    def of_linear(format, tokens):
        nbytes = math.prod(format.shape_for(width, depth))
        ours = timed(tokens, partial(packed, format, width, depth), nbytes)
        return cells(nbytes, ours, in_bf16(tokens))

    def of_experts(format, tokens):
        case = operators.experts(rig, tokens)
        sets = rig.input_sets(case.inputs, case.nbytes // 4)
        plain = sets[0][3:5]
        stacks = [packed(format, *each.shape) for each in plain]
        ours = rig.microseconds(moe_experts, [(*own[:3], *stacks, *own[5:]) for own in sets])
        share = stacks[0].data.nbytes / plain[0].nbytes
        return cells(share * case.nbytes, ours, rig.microseconds(moe_experts, sets))

    rows = {
        f"{first.name}, {tokens} tokens": partial(of_linear, first, tokens)
        for first, *_ in FAMILIES.values()
        for tokens in rig.size((1, 5, 32, 2048), (5,))
    } | {
        f"Experts in mxfp4, {tokens} tokens": partial(of_experts, FORMATS["mxfp4"], tokens)
        for tokens in rig.size((1, 5, 32), (1,))
    }
    return print_table(["Format", "µs", "Of the roofline", "Over bf16"], rows)
