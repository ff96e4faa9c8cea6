"""Random tensor-parallel programs: a list of step names, run whole or on one rank's slices."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from tests.support.blocks import HIDDEN, Mlp, sum_functionally, sum_in_place


def _halves(h):
    first, second = h.chunk(2, -1)
    return torch.cat([second * first.sigmoid(), -first], -1)


def _flat(h):
    return h.reshape(-1, HIDDEN)


# Each takes the module, the stream `h`, an earlier value of it, and a per-token side input.
SUMS = {
    "residual": lambda m, h, old, side: h + m.first(h),
    "pre-norm": lambda m, h, old, side: h + 0.5 * m.second(F.rms_norm(h, [HIDDEN], m.scale)),
    "parallel": lambda m, h, old, side: m.first(h) + m.second(old) + h,
    "flattened": lambda m, h, old, side: m.second(_flat(h)).view(h.shape) - old,
    "post-norm": lambda m, h, old, side: F.layer_norm(m.first(h) + side, [HIDDEN], m.scale),
}
LOCAL = {
    "norm": lambda m, h, old, side: F.rms_norm(h, [HIDDEN], m.scale, 1e-8),
    "unit": lambda m, h, old, side: h / h.norm(dim=-1, keepdim=True),  # NaN on padding
    "softmax": lambda m, h, old, side: h.softmax(h.ndim - 1),
    "halves": lambda m, h, old, side: _halves(h),
    "side": lambda m, h, old, side: h * side.cos(),
    "skip": lambda m, h, old, side: old - h,
    "gate": lambda m, h, old, side: h * side[..., :1],
    "per-token": lambda m, h, old, side: h - h.mean(-1)[..., None],
    "heads": lambda m, h, old, side: h.unflatten(-1, (2, 4)).cumsum(-2).flatten(-2),
    "stack": lambda m, h, old, side: torch.stack([h, side, old], -2).sum(-2),
    "join": lambda m, h, old, side: F.linear(torch.cat([h, side], -1), m.mix),
    "sort": lambda m, h, old, side: h.sort(-1).values,
    "pad": lambda m, h, old, side: F.pad(h[..., 2:], (1, 1), value=0.3),
    "cast": lambda m, h, old, side: h.double().exp().log1p().float(),
    "in place": lambda m, h, old, side: h.clone().mul_(0.5).add_(m.scale),
    "constant": lambda m, h, old, side: torch.maximum(h, torch.zeros_like(side)) + torch.tensor(2),
    "counted": lambda m, h, old, side: h * (1 + 1 / _flat(h).shape[0]),
}
MIXING = {
    "cumsum": lambda m, h, old, side: h.cumsum(-2),
    "centre": lambda m, h, old, side: h - h.mean(0, keepdim=True),
    "attend": lambda m, h, old, side: (h @ old.mT / HIDDEN).softmax(-1) @ h,
    "last": lambda m, h, old, side: h + h[..., -1:, :],
    "flip": lambda m, h, old, side: h.flip(0),
    "relayout": lambda m, h, old, side: h.transpose(0, -1).contiguous().transpose(0, -1),
    "pooled": lambda m, h, old, side: h + m.first(h.mean(-2, keepdim=True)),
}
STEPS = SUMS | LOCAL | MIXING

_sums, _any = st.sampled_from(list(SUMS)), st.sampled_from([*STEPS, *SUMS, *LOCAL])
programs = st.builds(
    lambda before, total, after: [*before, total, *after],
    st.lists(_any, max_size=2),
    _sums,
    st.lists(_any, min_size=3, max_size=8),
)
DECLARED = ["h", "side", "scale", "mix"]


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = [STEPS[name] for name in steps]
        self.first, self.second = Mlp(sum_in_place), Mlp(sum_functionally)
        self.scale = nn.Parameter(torch.ones(HIDDEN))
        self.mix = nn.Parameter(torch.zeros(HIDDEN, 2 * HIDDEN))

    def forward(self, h, side):
        old = h
        for step in self.steps:
            h, old = step(self, h, old, side), h
        return h, old
