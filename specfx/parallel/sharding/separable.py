"""Find out by trying whether an MLP is the sum of its slices."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from specfx.parallel.sharding.edits import inputs_of, outputs_of

_FEATURES, _WIDTH = 4, 8


@torch.no_grad()
def is_separable(mlp: Any, names: tuple[str, ...]) -> bool:
    """Run the block's own code on tiny weights: whole, and as two ranks would.

    `names` are its projections, the one back down last. Each of the others may have merged
    several equal parts. A norm or a top-k between them would show here.
    """
    layers = [getattr(mlp, name) for name in names]
    parts = [outputs_of(up) // inputs_of(layers[-1]) for up in layers[:-1]]
    ups = [_numbers(count, _WIDTH, _FEATURES, seed=seed) for seed, count in enumerate(parts)]
    down, x = _numbers(_FEATURES, _WIDTH, seed=7), _numbers(1, 3, _FEATURES, seed=8)

    def run(features: slice) -> Tensor:
        weights = [*(up[:, features].flatten(0, 1) for up in ups), down[:, features]]
        memo: dict[int, Any] = {
            id(layer): _linear(weight) for layer, weight in zip(layers, weights, strict=True)
        }
        if hasattr(mlp, "config"):
            memo[id(mlp.config)] = mlp.config
        result: Tensor = copy.deepcopy(mlp, memo).eval().forward(x)
        return result

    try:
        halves = run(slice(None, _WIDTH // 2)) + run(slice(_WIDTH // 2, None))
        return torch.allclose(run(slice(None)), halves, atol=1e-4)
    except Exception:  # it takes other arguments, or knows its own width
        return False


def _numbers(*shape: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer
