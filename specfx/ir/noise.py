"""Random numbers as a pure function of (seed, stream, position, token id). Kernels repeat this.

The generator is Philox4x32-10 (Salmon et al., 2011), keyed by the seed. Its counter is the token id
over 4, the position's two halves, and twice the stream plus the plane; the id modulo 4 picks one of
the four words that come out. Plane 0 gives a number's first 32 bits and plane 1 its last 20, so a
kernel can rule out most tokens by plane 0 alone.
"""

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
ROUNDS = 10


def _halves(number: Tensor) -> tuple[Tensor, Tensor]:
    return number & WORD, (number >> 32) & WORD


def philox(counter: tuple[Tensor, Tensor, Tensor, Tensor], seed: Tensor) -> tuple[Tensor, ...]:
    """Four 32-bit words from four, each held in an int64, whose products wrap around."""
    (a, b, c, d), (first_key, second_key) = counter, _halves(seed)
    for _ in range(ROUNDS):
        (a_low, a_high), (c_low, c_high) = (
            _halves(a * MULTIPLIERS[0]),
            _halves(c * MULTIPLIERS[1]),
        )
        a, b, c, d = c_high ^ b ^ first_key, c_low, a_high ^ d ^ second_key, a_low
        first_key = (first_key + KEY_STEPS[0]) & WORD
        second_key = (second_key + KEY_STEPS[1]) & WORD
    return a, b, c, d


def uniform(seed: Tensor, stream: int, position: Tensor, vocabulary: int) -> Tensor:
    """For each row and token, a float64 between 0 and 1 that is neither."""
    quads = torch.arange((vocabulary + 3) // 4, device=seed.device)

    def words(plane: int) -> Tensor:
        counter = quads, *_halves(position[:, None]), quads.new_full((), 2 * stream + plane)
        return torch.stack(philox(counter, seed[:, None]), -1).flatten(1)[:, :vocabulary]

    return ((words(0) << 20 | words(1) >> 12).double() + 0.5) * 2.0**-52
