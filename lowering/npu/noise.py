"""The noise of `specfx.ir.noise` in a fifth of its calls, since each is a launch on an NPU.

A round of Philox does the same to both halves of its counter, and both planes go through the same
rounds. So they lie along two leading dimensions, and one call serves all four.
"""

from functools import cache

import torch
from torch import Tensor

from specfx.ir.noise import KEY_STEPS, MULTIPLIERS, ROUNDS, WORD


@cache
def _constants(device: torch.device) -> tuple[Tensor, ...]:
    """Multipliers, shifts to the halves of a number, each round's step of the key, and planes."""
    steps = [[step * turn for step in KEY_STEPS] for turn in range(ROUNDS)]
    tables = (torch.tensor(each, device=device) for each in (MULTIPLIERS, (0, 32), steps))
    planes = torch.arange(2, device=device)[:, None, None]
    return *(table[..., None, None, None] for table in tables), planes


def _words(seed: Tensor, stream: int, position: Tensor, quads: Tensor) -> Tensor:
    """[plane, row, quad, word], of which only the low 32 bits count."""
    multipliers, shifts, steps, planes = _constants(seed.device)
    # torch_npu gives a shift the shape of its left operand, and so does not broadcast that.
    seed, position = (x[:, None].expand(2, 1, -1, -1) >> shifts for x in (seed, position))
    keys, (low, high) = seed + steps, position & WORD
    a, c, b, d = torch.broadcast_tensors(quads, high, low, planes + 2 * stream)
    multiplied, passed = torch.stack((a, c)), torch.stack((b, d))
    for key in keys:
        products = (multiplied * multipliers).flip(0)
        multiplied, passed = ((products >> 32) ^ passed ^ key) & WORD, products
    return torch.stack((multiplied[0], passed[0], multiplied[1], passed[1]), -1)


def uniform(seed: Tensor, stream: int, position: Tensor, ids: Tensor | int) -> Tensor:
    """In float32, for each row's own `ids`, or for a whole vocabulary of that size."""
    if isinstance(ids, Tensor):
        lanes = (ids & 3).expand(2, -1, -1)[..., None]
        words = _words(seed, stream, position, ids >> 2).gather(-1, lanes)[..., 0]
    else:
        quads = torch.arange((ids + 3) // 4, device=seed.device)
        words = _words(seed, stream, position, quads).flatten(2)[..., :ids]
    first, last = words & WORD
    bits: Tensor = first << 20 | last >> 12
    return (bits.float() + 0.5) * 2.0**-52
