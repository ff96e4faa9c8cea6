"""The graph that docs/architecture.md follows through every pass.

From this folder: specfx dump small_graph:make --tp 2 --option "replicated=['norm.*', 'x']"
"""

import torch
import torch.distributed as dist
from torch import nn


class Block(nn.Module):
    """One rank's part of a residual add between two tensor-parallel projections."""

    def __init__(self):
        super().__init__()
        self.down = nn.Linear(32, 64, bias=False)  # a slice of the input features
        self.norm = nn.LayerNorm(64)
        self.up = nn.Linear(64, 32, bias=False)  # a slice of the output features

    def forward(self, hidden, x):
        y = self.down(hidden)
        dist.all_reduce(y)
        return self.up(self.norm(x + y))


def make():
    return Block(), (torch.empty(5, 32), torch.empty(5, 64))
