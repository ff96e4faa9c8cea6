"""Hand-written tensor-parallel layers. Each is whole until `sliced` makes it one rank's."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

HIDDEN, WIDTH = 8, 24

# float32, summed in another order
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def sum_in_place(x):
    dist.all_reduce(x)
    return x


def sum_functionally(x, group=None):
    return functional.all_reduce(x, "sum", group or dist.group.WORLD)


class Mlp(nn.Module):
    def __init__(self, total=sum_in_place):
        super().__init__()
        self.up, self.down = nn.Linear(HIDDEN, WIDTH), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.total, self.is_sliced = total, False

    def slice(self):
        rank, size = dist.get_rank(), dist.get_world_size()
        for weight, dim in ((self.up.weight, 0), (self.up.bias, 0), (self.down.weight, 1)):
            weight.data = weight.data.chunk(size, dim)[rank].clone()
        self.is_sliced = True

    def forward(self, x):
        y = self.down(torch.tanh(self.up(x)))
        return self.total(y) if self.is_sliced else y


class WrittenNorm(nn.Module):
    def __init__(self, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(HIDDEN)), eps

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


class Block(nn.Module):
    def __init__(self, norm, between, total):
        super().__init__()
        self.norm, self.mlp, self.between = norm(), Mlp(total), between

    def forward(self, x):
        return self.between(x + self.mlp(self.norm(x)))


def unchanged(x):
    return x


class Stack(nn.Module):
    """`between` is applied to the residual stream after the second layer."""

    def __init__(self, layers=3, norm=WrittenNorm, between=unchanged, total=sum_in_place):
        super().__init__()
        self.layers = nn.ModuleList(
            Block(norm, between if index == 1 else unchanged, total) for index in range(layers)
        )
        self.norm = norm()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


DECLARED = ["x", "*norm.*"]


def whole_and_sliced(model):
    """With norm weights other than 1."""
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    sliced = copy.deepcopy(model)
    for module in sliced.modules():
        if isinstance(module, Mlp):
            module.slice()
    return model, sliced


def tokens(*shape):
    return torch.randn(*shape, HIDDEN)
