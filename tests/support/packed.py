"""Packed weights of every format, and what the CPU's kernels make of their inputs."""

import re

import torch

from specfx.ir.formats import FORMATS
from specfx.ir.packing import Packed, packed
from specfx.lowering.cpu import build, gguf
from tests.support.gguf_files import blocks_of, widened
from tests.support.models import random_prompt

PROMPTS = [random_prompt(21), random_prompt(2)]


def from_blocks(blocks, name):
    depth = blocks.shape[-2] * FORMATS[name].scaling.block
    return gguf.repacked(gguf.addresses_of(blocks), name, depth)


def random_packed(name, *shape, dtype=torch.float32):
    """Its products with normal inputs are near 1."""
    size, format = shape[-1] ** -0.5, FORMATS[name]
    if name in gguf.TYPES:
        data = from_blocks(blocks_of(torch.randn(shape) * size, name), name)
        return Packed(data, name, shape[-2], dtype)
    codes = torch.randint(1 << format.bits, shape, dtype=torch.uint8)
    codes[(codes & 127) == 127] = 0 if format.codes == "e4m3" else 127  # which would be NaN
    records = *shape[:-1], shape[-1] // format.scaling.block
    scales = (torch.rand(*records, 1) + 0.5) * size / (100 if format.bits == 8 else 5)
    others = [
        (torch.randint(-8, 8, (*records, n)) if kind == torch.int8 else torch.rand(*records, n)).to(
            kind
        )
        for kind, n in format.scaling.fields[1:]
    ]
    data = packed(lambda *parts: parts, name, shape, codes, scales, *others)
    return Packed(data, name, shape[-2], dtype)


def in_integers(x, is_int8_weight=True):
    """What is left of each 32 values after even steps to their largest.

    A processor with no dot products of bytes takes finer steps for such a weight.
    """
    has_dots = re.search("vnni|dotprod", " ".join(build.compiler_command("packed")))
    steps = 127.0 * (256 if is_int8_weight and not has_dots else 1)
    groups = x.float().unflatten(-1, (-1, 32))
    limit = groups.abs().amax(-1, keepdim=True)
    codes = (groups * torch.tensor(steps).div(limit)).nan_to_num().round()
    return (codes.double() * (limit / steps)).flatten(-2)


def in_q8_0(weight):
    """As the `gguf` package rounds it."""
    return widened(blocks_of(weight.detach().contiguous(), "q8_0"), "q8_0").double()


def logits_of(speculator, prompt=PROMPTS[0]):
    runner, counts = speculator._pair.target, [len(prompt)]
    runner.warm_up()
    cache, keep = runner.new_cache(counts), [*range(len(prompt))]
    return runner.run(
        cache, [0], counts, torch.tensor(prompt, device=runner.device), keep
    ).logits.cpu()


def assert_near(speculator, model):
    """Most rows, since rounding may tip a router. Another weight would move all by their size."""
    expected = model(torch.tensor(PROMPTS[:1])).logits[0].float()
    errors = (logits_of(speculator) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.04


def assert_stays_packed(report, lowering="cpu"):
    assert (report.lowering, report.declined) == (lowering, ())
    assert report.kernels["widen"] > 0
    assert "widen" not in "".join(report.code.values())
