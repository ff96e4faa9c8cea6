"""Each kernel against Inductor and the memory roofline, at Llama-3-8B and Qwen3-30B-A3B sizes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.gpu.table import print_table
from specfx.ir import ops
from specfx.lowering.triton import flash
from specfx.lowering.triton.kernels import KERNELS, linears, rotary_attention


class Case(NamedTuple):
    ours: Callable
    peer: Callable  # for Inductor
    inputs: Callable
    nbytes: int  # the least that must be read and written


def plain(op, inputs, nbytes, peer=None):
    return Case(KERNELS[op].emit, peer or ops.DEFINITIONS[op].reference, inputs, nbytes)


def linear(rig, tokens, depth, *widths):
    depth, widths = rig.size((depth, widths), (32, [16] * len(widths)))
    return Case(
        lambda x, *weights: linears(x, weights, [None] * len(weights)),
        lambda x, *weights: [F.linear(x, weight) for weight in weights],
        lambda: (rig.normal(tokens, depth), *(rig.normal(width, depth) for width in widths)),
        2 * (depth * sum(widths) + tokens * (depth + sum(widths))),
    )


def gated_mlp(rig, tokens):
    depth, width = rig.size((4096, 14336), (32, 16))

    def inputs():
        gate, up = rig.normal(2, width, depth, scale=0.02)
        return rig.normal(tokens, depth), gate, None, up, None, "silu"

    nbytes = 2 * (2 * depth * width + tokens * (depth + width))
    return plain(ops.gated_mlp, inputs, nbytes)


def add_rms_norm(rig, tokens, width=4096):
    def inputs():
        return *rig.normal(2, tokens, width), rig.normal(width), 1e-5, 0.0, True

    return plain(ops.add_rms_norm, inputs, 8 * tokens * width)


def rope(rig, tokens):
    def inputs():
        return rig.normal(tokens, 32, 128), *rig.normal(2, tokens, 1, 128)

    return plain(ops.rope, inputs, 4 * tokens * 33 * 128)


def attention(rig, tokens, sequences, context):
    """With RoPE and the cache write. The peer is given the context's length as a constant."""
    sequences, context = rig.size((sequences, context), (min(sequences, 2), min(context, 8)))
    query_heads, key_heads = rig.size((32, 8), (2, 1))
    count, slots = sequences * tokens, context + tokens

    def inputs():
        places = torch.arange(count, device=rig.device)
        step = (rig.normal(count, heads, 128) for heads in (query_heads, key_heads, key_heads))
        caches = (rig.normal(key_heads, sequences * slots, 128) for _ in range(2))
        starts, positions = places // tokens * slots, context + places % tokens
        angles = (rig.normal(count, 1, 128, scale=0.7) for _ in range(2))
        scalars = 128**-0.5, 0, 0.0, None, False, 0, None, None
        return *step, *caches, starts, positions, *scalars, *angles

    def peer(query, key, value, keys, values, starts, positions, *rest):
        query, key = (
            ops.DEFINITIONS[ops.rope].reference(each, *rest[-2:]) for each in (query, key)
        )
        keys[:, starts + positions] = key.transpose(0, 1)
        values[:, starts + positions] = value.transpose(0, 1)
        caches = [
            cache.unflatten(1, (sequences, slots)).transpose(0, 1) for cache in (keys, values)
        ]
        query = query.unflatten(0, (sequences, tokens)).transpose(1, 2)
        if tokens == 1 or not context:
            return F.scaled_dot_product_attention(
                query, *caches, is_causal=not context, enable_gqa=True
            )
        mask = torch.arange(slots, device=rig.device) <= positions[:tokens, None]
        return F.scaled_dot_product_attention(query, *caches, mask, enable_gqa=True)

    nbytes = 512 * (sequences * slots * key_heads + query_heads * count)
    is_flashed = not context and flash.is_available(torch.device(rig.device))
    ours = partial(rotary_attention, prompts=[0, tokens, 0, tokens] * is_flashed)
    return Case(ours, peer, inputs, nbytes)


def route(rig, tokens):
    def inputs():
        return rig.normal(tokens, 128), None, "softmax", 8, 1, 1, 0.0, 1.0, torch.bfloat16

    return plain(ops.moe_route, inputs, tokens * (256 + 80))


def experts(rig, tokens):
    """Every set of inputs shares the weights, with the experts renumbered."""
    count, top_k, depth, width = rig.size((128, 8, 2048, 768), (4, 2, 32, 32))
    stacked = (
        rig.normal(count, 2 * width, depth, scale=0.02),
        rig.normal(count, depth, width, scale=0.02),
    )
    weights, ids = torch.rand(tokens, count, device=rig.device).topk(top_k)

    def inputs():
        own = torch.randperm(count, device=rig.device)[ids]
        return rig.normal(tokens, depth), weights.bfloat16(), own, *stacked, "silu", 0, count

    def peer(x, weights, ids, gate_up, down, *_):
        chosen, order = ids.flatten().sort()
        ends = (chosen <= torch.arange(count, device=rig.device)[:, None]).sum(1, dtype=torch.int32)
        gate, up = F.grouped_mm(x[order // top_k], gate_up.mT, offs=ends).chunk(2, -1)
        results = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
        results = torch.empty_like(results).index_copy(0, order, results)
        return (results.view(tokens, top_k, depth) * weights[..., None]).sum(1)

    nbytes = 6 * depth * width * len(ids.unique()) + 4 * tokens * depth
    return plain(ops.moe_experts, inputs, nbytes, peer)


CASES = {  # a function, its tokens, and its other sizes
    "Query, key and value, 5 tokens": (linear, 5, 4096, 4096, 1024, 1024),
    "Output projection, 5 tokens": (linear, 5, 4096, 4096),
    "Gate and up, 5 tokens": (gated_mlp, 5),
    "Down, 5 tokens": (linear, 5, 14336, 4096),
    "Down, 32 tokens": (linear, 32, 14336, 4096),
    "Head, 5 tokens": (linear, 5, 4096, 128_256),
    "Gate and up, 2,048 tokens": (gated_mlp, 2048),
    "Add and RMSNorm, 5 tokens": (add_rms_norm, 5),
    "Add and RMSNorm, 8,192 tokens": (add_rms_norm, 8192),
    "RoPE, 8,192 tokens": (rope, 8192),
    "Attention, 5 tokens after 1,024": (attention, 5, 1, 1024),
    "Attention, 1 token after 32,768": (attention, 1, 1, 32768),
    "Attention, 5 tokens after 32,768": (attention, 5, 1, 32768),
    "Attention, 16 x 5 tokens after 4,096": (attention, 5, 16, 4096),
    "Attention, a prompt of 2,048": (attention, 2048, 1, 0),
    "Routing, 5 tokens": (route, 5),
    "Experts, 1 token": (experts, 1),
    "Experts, 5 tokens": (experts, 5),
    "Experts, 2,048 tokens": (experts, 2048),
}


def measure(rig, make, tokens, *sizes):
    case = make(rig, rig.size(tokens, min(tokens, 3)), *sizes)
    sets = rig.input_sets(case.inputs, case.nbytes)
    ours = rig.microseconds(case.ours, sets)

    def over_inductor():
        torch.compiler.reset()
        theirs = rig.microseconds(rig.inductor(case.peer, fullgraph=True), sets)
        return theirs.over(ours).shown(2, "x")

    return f"{ours.value:.1f}", rig.of_roofline(case.nbytes, ours.value), over_inductor


def main(rig):
    print(f"The roofline is {rig.bytes_per_microsecond / 1e6:.2f} TB/s.\n")
    rows = {name: partial(measure, rig, *case) for name, case in CASES.items()}
    return print_table(["Kernel", "µs", "Of the roofline", "Over Inductor"], rows)
