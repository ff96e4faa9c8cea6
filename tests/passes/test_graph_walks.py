"""No pass follows every path of a graph, or recurses along one."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch.fx import Graph
from torch.testing import assert_close

from specfx.ir.graph import aten, base_of, downstream
from specfx.passes.locality import before_reshapes
from tests.support.routers import HIDDEN, Mixture, grouped

pytestmark = pytest.mark.usefixtures("no_grad")
DIAMONDS = 40  # so 2^40 paths


def test_the_ids_of_a_top_k_are_hashed_beside_a_mixture(new_reports):
    import transformers.integrations.moe  # noqa: F401  (defines the grouped matmul)

    mixture, x = Mixture(grouped), torch.randn(3, HIDDEN)

    def hashed(x):
        h = x.topk(2).indices
        for _ in range(DIAMONDS):
            h = h ^ (h >> 1)
        return h, mixture(x)

    assert_close(torch.compile(hashed, backend="specfx")(x), hashed(x))
    assert new_reports()[0].recognised["moe_route"] == 1


def test_a_gate_that_has_many_other_uses(new_reports):
    def function(x, w, v):
        gate = other = F.linear(x, w)
        up = F.linear(x, v)
        for _ in range(DIAMONDS):
            other = other.sin() + other
        return F.silu(gate) * up, other

    inputs = torch.randn(3, 3, 3).unbind()
    result = torch.compile(function, backend="specfx")(*inputs)
    assert_close(result, function(*inputs), atol=1e-4, rtol=1e-4)
    assert new_reports()[0].recognised == {"linear": 2}


def test_a_chain_of_views_deeper_than_pythons_stack():
    graph, depth = Graph(), 2 * sys.getrecursionlimit()
    first = last = graph.placeholder("x")
    for _ in range(depth):
        last = graph.call_function(aten.alias.default, (last,))
    assert base_of(last) is before_reshapes(last) is first
    assert len(list(downstream(first, lambda _: True))) == depth + 1
