"""Each kernel against Inductor and the memory roofline, at Llama-3-8B and Qwen3-30B-A3B sizes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timing import bytes_per_microsecond, copies_for, microseconds

from specfx.ir import ops
from specfx.lowering.triton.kernels import KERNELS, linears, rotary_attention


class Case(NamedTuple):
    ours: Callable
    peer: Callable  # for Inductor
    inputs: Callable
    nbytes: int  # the least that must be read and written


def normal(*shape, scale=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, scale)


def plain(op, inputs, nbytes, peer=None):
    return Case(KERNELS[op].emit, peer or ops.DEFINITIONS[op].reference, inputs, nbytes)


def linear(tokens, depth, *widths):
    return Case(
        lambda x, *weights: linears(x, weights, [None] * len(weights)),
        lambda x, *weights: [F.linear(x, weight) for weight in weights],
        lambda: (normal(tokens, depth), *(normal(width, depth) for width in widths)),
        2 * (depth * sum(widths) + tokens * (depth + sum(widths))),
    )


def gated_mlp(tokens, depth=4096, width=14336):
    def inputs():
        gate, up = normal(2, width, depth, scale=0.02)
        return normal(tokens, depth), gate, None, up, None, "silu"

    nbytes = 2 * (2 * depth * width + tokens * (depth + width))
    return plain(ops.gated_mlp, inputs, nbytes)


def add_rms_norm(tokens, width=4096):
    def inputs():
        return *normal(2, tokens, width), normal(width), 1e-5, 0.0, True

    return plain(ops.add_rms_norm, inputs, 8 * tokens * width)


def rope(tokens):
    def inputs():
        return normal(tokens, 32, 128), *normal(2, tokens, 1, 128)

    return plain(ops.rope, inputs, 4 * tokens * 33 * 128)


def attention(sequences, tokens, context, key_heads=8):
    """With RoPE and the cache write. The peer is given the context's length as a constant."""
    count, slots = sequences * tokens, context + tokens

    def inputs():
        places = torch.arange(count, device="cuda")
        step = (normal(count, heads, 128) for heads in (32, key_heads, key_heads))
        caches = (normal(key_heads, sequences * slots, 128) for _ in range(2))
        starts, positions = places // tokens * slots, context + places % tokens
        angles = (normal(count, 1, 128, scale=0.7) for _ in range(2))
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
        mask = torch.arange(slots, device="cuda") <= positions[:tokens, None]
        return F.scaled_dot_product_attention(query, *caches, mask, enable_gqa=True)

    return Case(rotary_attention, peer, inputs, 512 * (sequences * slots * key_heads + 32 * count))


def route(tokens):
    def inputs():
        return normal(tokens, 128), None, "softmax", 8, 1, 1, 0.0, 1.0, torch.bfloat16

    return plain(ops.moe_route, inputs, tokens * (256 + 80))


def experts(tokens, count=128, top_k=8, depth=2048, width=768):
    """Every set of inputs shares the weights, with the experts renumbered."""
    stacked = normal(count, 2 * width, depth, scale=0.02), normal(count, depth, width, scale=0.02)
    weights, ids = torch.rand(tokens, count, device="cuda").topk(top_k)

    def inputs():
        own = torch.randperm(count, device="cuda")[ids]
        return normal(tokens, depth), weights.bfloat16(), own, *stacked, "silu", 0, count

    def peer(x, weights, ids, gate_up, down, *_):
        chosen, order = ids.flatten().sort()
        ends = (chosen <= torch.arange(count, device="cuda")[:, None]).sum(1, dtype=torch.int32)
        gate, up = F.grouped_mm(x[order // top_k], gate_up.mT, offs=ends).chunk(2, -1)
        results = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
        results = torch.empty_like(results).index_copy(0, order, results)
        return (results.view(tokens, top_k, depth) * weights[..., None]).sum(1)

    nbytes = 6 * depth * width * len(ids.unique()) + 4 * tokens * depth
    return plain(ops.moe_experts, inputs, nbytes, peer)


CASES = {
    "Query, key and value, 5 tokens": lambda: linear(5, 4096, 4096, 1024, 1024),
    "Output projection, 5 tokens": lambda: linear(5, 4096, 4096),
    "Gate and up, 5 tokens": lambda: gated_mlp(5),
    "Down, 5 tokens": lambda: linear(5, 14336, 4096),
    "Down, 32 tokens": lambda: linear(32, 14336, 4096),
    "Head, 5 tokens": lambda: linear(5, 4096, 128_256),
    "Gate and up, 2,048 tokens": lambda: gated_mlp(2048),
    "Add and RMSNorm, 5 tokens": lambda: add_rms_norm(5),
    "Add and RMSNorm, 8,192 tokens": lambda: add_rms_norm(8192),
    "RoPE, 8,192 tokens": lambda: rope(8192),
    "Attention, 5 tokens after 1,024": lambda: attention(1, 5, 1024),
    "Attention, 1 token after 32,768": lambda: attention(1, 1, 32768),
    "Attention, 5 tokens after 32,768": lambda: attention(1, 5, 32768),
    "Attention, 16 x 5 tokens after 4,096": lambda: attention(16, 5, 4096),
    "Attention, a prompt of 2,048": lambda: attention(1, 2048, 0),
    "Routing, 5 tokens": lambda: route(5),
    "Experts, 1 token": lambda: experts(1),
    "Experts, 5 tokens": lambda: experts(5),
    "Experts, 2,048 tokens": lambda: experts(2048),
}


def input_sets(case):
    return [case.inputs() for _ in range(copies_for(case.nbytes))]


def main(arguments):
    print(f"The roofline is {bytes_per_microsecond() / 1e6:.2f} TB/s.\n")
    print("| Kernel | µs | Of the roofline | Over Inductor |\n|---|---|---|---|")
    for name, make in CASES.items():
        case, ratio = make(), "-"
        sets = input_sets(case)
        ours = microseconds(case.ours, sets)
        if not arguments.no_inductor:
            torch.compiler.reset()
            peer = torch.compile(case.peer, dynamic=False, fullgraph=True)
            ratio = f"{microseconds(peer, sets) / ours:.2f}x"
        share = case.nbytes / ours / bytes_per_microsecond()
        print(f"| {name} | {ours:.1f} | {share:.0%} | {ratio} |", flush=True)
