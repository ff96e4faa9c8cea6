"""Compile every Triton kernel for a GPU that is not here, and print what each one needs as JSON.

The launchers run on meta tensors, with the shapes of Llama-3-8B and Qwen3-30B-A3B.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from specfx.ir import ops
from specfx.ir.formats import FORMATS
from specfx.ir.packing import Packed, Rows
from specfx.lowering.triton import (
    acceptance,
    attention,
    experts,
    indexer,
    launching,
    linear,
    norm,
    recurrent,
    rope,
    routing,
    rows,
    sampling,
)
from specfx.lowering.triton.tokens import shard_of

CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), launching.Chip(108, 166_912, False)),
    "sm_90": (GPUTarget("cuda", 90, 32), launching.Chip(132, 232_448, True)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), launching.Chip(304, 65_536, False)),
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def layer(tokens, hidden, key_heads):
    x = empty(tokens, hidden)
    query, key = empty(tokens, 32, 128), empty(tokens, key_heads, 128)
    cache, angles = empty(key_heads, 8192, 128), empty(tokens, 1, 128)
    places = empty(tokens, dtype=torch.int64)
    projections = [empty(heads * 128, hidden) for heads in (32, key_heads, key_heads)]
    norm.normalise(x, empty(hidden), 1e-5, residual=x, round_first=True)
    norm.normalise(query, empty(128), 1e-5, round_first=True)
    linear.linears(x, projections, [None] * 3)
    rope.rope(query, angles, angles)
    slots = {"key_cache": cache, "value_cache": cache, "starts": places, "positions": places}
    attention.attention(query, key, key, 0.1, cos=angles, sin=angles, **slots)
    if tokens > attention.flash.MIN_TOKENS:
        with mock.patch.object(attention.flash, "attend", return_value=query):
            attention.attention(query, key, key, 0.1, cos=angles, sin=angles, **slots)
    shard_of(x, 1, 1, 4)
    return x


def llama(tokens):
    x, up = layer(tokens, 4096, 8), empty(14336, 4096)
    hidden = linear.gated_mlp(x, up, None, up, None, "silu")
    linear.linear(hidden, empty(4096, 14336), None)
    linear.linear(x, empty(128_256, 4096), None)
    linear.linear(x, empty(256, 4096), None)  # the keys at TP 4, which are split


def qwen(tokens):
    x = layer(tokens, 2048, 4)
    scores = linear.linear(x, empty(128, 2048), None)
    choices = routing.moe_route(scores, None, "softmax", 8, 1, 1, 0.0, 1.0, x.dtype)
    stacked = empty(128, 1536, 2048), empty(128, 2048, 768)
    experts.moe_experts(x, *choices, *stacked, "silu", 0, 128)


def with_layer_norms(tokens):
    """The ops of GPT-2, Cohere and their like, at Llama's sizes."""
    x = rows.embedding(empty(256_000, 4096), empty(tokens, dtype=torch.int64))
    norm.normalise(x, empty(4096), 1e-5, residual=x, bias=empty(4096), centres=True)
    linear.linears(x, [empty(4096, 4096)] * 3, [empty(4096), None, empty(4096)])  # as in Whisper
    rope.rope(empty(tokens, 32, 128), *[empty(tokens, 1, 32)] * 2, 64, False)
    rows.activation(x, "gelu", False)
    rows.soft_cap(rows.scale(x, 0.0625, False), 30.0)


def with_other_states():
    """Qwen3.5's delta rule, Nemotron-H's and Mamba's scans, and the widest kinds of attention."""
    places, floats = empty(5, 4, dtype=torch.int64), partial(empty, dtype=torch.float32)
    recurrent.short_conv(empty(5, 6144), empty(6144, 4), None, 1, True, empty(2, 9, 6144), places)

    def recur(heads, depth, width, gates, **own):
        state = floats(2, heads, depth, width), floats(2, 9, heads, depth + width + gates)
        x, key, gate = empty(5, heads, width), empty(5, 1, depth), floats(5, heads, gates)
        recurrent.recurrence(x, key, key, gate, *state, places=places, **own)

    recur(32, 128, 128, 1, beta=empty(5, 32), normalises=True)
    for heads, depth, width, gates in ((64, 128, 64, 1), (1, 16, 5120, 5120)):
        rates, each = floats(heads, depth if gates > 1 else 1, gates), floats(heads, gates)
        recur(heads, depth, width, gates, gate_bias=each, log_rates=rates, skip=each, most=1.0)
    scoring = empty(5, 64, 128), empty(5, 1, 128), floats(5, 64), empty(1, 8192, 128)
    sparse = {"chosen": indexer.top_keys(*scoring, places[:, 0], places[:, 1], 2048)}
    sliding = {"window": 128, "ring": 2176, "slopes": floats(8)}
    for heads, depth, reach in ((128, 576, sparse), (8, 512, sliding)):
        key, cache, starts = empty(5, 1, depth), empty(1, 8192, depth), places[:, 0]
        given = {"starts": starts, "positions": starts, "sinks": empty(heads), **reach}
        attend = ops.with_values(attention.attention)
        attend(empty(5, heads, depth), key=key, cache=cache, width=512, scale=0.1, **given)


def packed(format, *shape):
    data = empty(*FORMATS[format].shape_for(*shape), dtype=torch.uint8)
    return Packed(data, format, shape[-2], torch.bfloat16)


def with_packed_weights():
    """Each format is widened by code of its own, and all kernels call that in the same way."""
    x, ids = empty(5, 4096), empty(5, 8, dtype=torch.int64)
    for format in ("q8_0", "q4_k", "mxfp4", "nvfp4_g128"):
        linear.linear(x, packed(format, 4096, 4096), None)
    linear.linear(x, Rows(empty(4096, 4096, dtype=torch.int8), empty(4096, 1), None, x.dtype), None)
    up = packed("int4_g128", 14336, 4096)
    linear.gated_mlp(x, up, None, up, None, "silu")
    rows.embedding(packed("q6_k", 128_256, 4096), ids)
    stacked = packed("fp8_g128", 128, 1536, 4096), packed("fp8_g128", 128, 4096, 768)
    experts.moe_experts(x, empty(5, 8), ids, *stacked, "silu", 0, 128)


def sampler(count, vocabulary):
    real, whole = empty(count, dtype=torch.float64), empty(count, dtype=torch.int64)
    logits = empty(count, vocabulary)
    settings = {"temperature": real, "top_k": whole, "top_p": real, "min_p": real}
    sampling.filter_logits(logits, False, False, **settings)
    sampling.sample(logits, whole, whole, 0, **settings)
    acceptance.accept_drafts(whole, empty(count, 4, dtype=torch.int64), whole)


def spilled_bytes(cubin):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", f"{folder}/kernel.cubin"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(name):
    target, chip = CHIPS[name]
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    compiled, defined = set(), set()

    def compile_only(kernel, grid):
        return lambda *given, **named: compiled.add(kernel.warmup(*given, grid=grid, **named))

    triton.runtime.JITFunction.__getitem__ = compile_only
    for module in [m for key, m in sys.modules.items() if key.startswith("specfx.lowering.triton")]:
        module.chip_of = lambda _: chip
        functions = [f for f in vars(module).values() if isinstance(f, triton.runtime.JITFunction)]
        defined |= {f.__name__ for f in functions if f.arg_names[1:][-1:] == ["OVERLAPS"]}

    for tokens in (5, 2048):
        llama(tokens)
        qwen(tokens)
        with_layer_norms(tokens)
    with_packed_weights()
    with_other_states()
    sampler(5, 128_256)
    sampler(200, 151_936)
    needs = [
        {
            "name": each.name,
            "fits": each.metadata.shared <= chip.shared_bytes,
            "spilled": spilled_bytes(each.asm["cubin"]) if target.backend == "cuda" else None,
        }
        for each in compiled
    ]
    print(
        json.dumps({"version": triton.__version__, "defined": sorted(defined), "compiled": needs})
    )


if __name__ == "__main__":
    main(sys.argv[1])
