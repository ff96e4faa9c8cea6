"""Hand-written mixtures of experts, and a drafter that only looks like one."""

import torch
import torch.nn.functional as F
from torch import nn

HIDDEN, WIDTH, EXPERTS, TOP_K = 16, 8, 4, 2


class Mixture(nn.Module):
    """`experts` is how it computes them, and `route` how it chooses."""

    def __init__(self, experts, route=lambda logits: logits.softmax(-1).topk(TOP_K)):
        super().__init__()
        self.router, self.route, self.experts = nn.Linear(HIDDEN, EXPERTS), route, experts
        self.gate_up = nn.Parameter(0.3 * torch.randn(EXPERTS, 2 * WIDTH, HIDDEN))
        self.down = nn.Parameter(0.3 * torch.randn(EXPERTS, HIDDEN, WIDTH))

    def forward(self, x):
        return self.experts(x, *self.route(self.router(x)), self.gate_up, self.down)


def swiglu(projected):
    gate, up = projected.chunk(2, -1)
    return F.silu(gate) * up


def in_a_loop(x, weights, ids, gate_up, down):
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        rows, slots = torch.where(ids == expert)
        result = F.linear(swiglu(F.linear(x[rows], gate_up[expert])), down[expert])
        out.index_add_(0, rows, result * weights[rows, slots, None])
    return out


def all_of_them(x, weights, ids, gate_up, down):
    results = torch.einsum("tew,ehw->teh", swiglu(torch.einsum("th,ewh->tew", x, gate_up)), down)
    gates = x.new_zeros(x.shape[0], EXPERTS).scatter(1, ids, weights)
    return torch.einsum("te,teh->th", gates, results)


def grouped(x, weights, ids, gate_up, down, gating=swiglu, bins=EXPERTS, undo=lambda order: order):
    """With the masks and the inverse permutation of earlier releases of transformers."""
    matmul = torch.ops.transformers.grouped_mm_fallback
    sorted_ids, order = ids.reshape(-1).sort()
    ends = sorted_ids.float().histc(EXPERTS, 0, bins - 1).cumsum(0, dtype=torch.int32)
    is_absent = (sorted_ids >= EXPERTS).unsqueeze(-1)
    rows = x[order // TOP_K].masked_fill(is_absent, 0.0)
    results = matmul(gating(matmul(rows, gate_up.transpose(-2, -1), ends)), down.mT, ends)
    results = (results * weights.reshape(-1)[order].unsqueeze(-1)).masked_fill(is_absent, 0.0)
    inverse = torch.empty_like(order)
    inverse[undo(order)] = torch.arange(len(order))
    return results[inverse].view(-1, TOP_K, HIDDEN).sum(1)


class TreeDrafter(nn.Module):
    """Dense. It follows its best tokens, gathers their states and multiplies their chances."""

    def __init__(self):
        super().__init__()
        self.head, self.embed = nn.Linear(HIDDEN, 11), nn.Embedding(11, HIDDEN)
        self.join = nn.Linear(2 * HIDDEN, HIDDEN)
        self.num_experts = 64

    def forward(self, x):
        chances, tokens = self.head(x).softmax(-1).flatten().topk(3)
        states = self.join(torch.cat([x[tokens // 11], self.embed(tokens % 11)], -1))
        return chances[:, None] * self.head(states).softmax(-1).topk(2).values
