"""The report names the costly work that stays ATen, with its line, and nothing that is cheap."""

import linecache

import pytest
import torch
import transformers
from torch import nn

import specfx
from tests.support.models import tiny

pytestmark = pytest.mark.usefixtures("no_grad")


def leftovers(report):
    """What each is called, why it is costly, and the text of its line."""
    places = [(each, *each.source.rsplit(":", 1)) for each in report.declined]
    return [(d.what, d.reason, linecache.getline(file, int(line))) for d, file, line in places]


def compiled_leftovers(function, *arguments):
    ours = specfx.compile(function, lowering="reference")(*arguments)
    torch.testing.assert_close(ours, function(*arguments))
    return leftovers(specfx.reports()[-1])


@pytest.mark.slow
def test_a_rotation_of_interleaved_pairs_is_named_in_each_layer(new_reports):
    """So many layers are traced once, and copied."""
    specfx.Speculator(tiny("deepseek_v3", num_hidden_layers=7), lowering="reference").warm_up()
    first, *others = leftovers(new_reports()[0])
    assert others == [first] * 6
    assert (first[0], "separate ops" in first[1]) == ("apply_rotary_pos_emb_interleave", True)


def test_a_cache_that_is_copied_whole_in_each_step(new_reports):
    model, ids = tiny(num_hidden_layers=1), torch.arange(9)[None]
    cache = transformers.DynamicCache(config=model.config)
    model(ids, cache=cache)
    specfx.compile(model, lowering="reference")(ids[:, :1], cache=cache)
    found = leftovers(new_reports()[0])
    assert ["cat" in line for what, _, line in found if what == "cat"] == [True, True]
    assert all("all of a cache of shape [1, 2, 9, 12]" in reason for _, reason, _ in found)


class Quantised(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.register_buffer("values", torch.randint(-9, 9, (16, 32), dtype=torch.int8))
        self.scales, self.product = nn.Parameter(torch.rand(16)), product

    def forward(self, x):
        return self.product(x, self.values) / self.scales


def widening(x, values):
    return x @ values.t().to(x.dtype)


def in_integers(x, values):
    return torch._int_mm(x.to(torch.int8), values.t())


@pytest.mark.parametrize(("product", "op"), [(widening, "_to_copy"), (in_integers, "_int_mm")])
def test_an_int8_weight_that_no_kernel_reads(product, op):
    ((what, reason, line),) = compiled_leftovers(Quantised(product), 5 * torch.randn(3, 32))
    assert (what, "values.t()" in line) == (op, True)
    assert "all of a weight of shape [32, 16]" in reason


def test_a_product_of_activations():
    x = torch.randn(2, 3, 8)
    ((what, reason, line),) = compiled_leftovers(lambda x: x @ x.mT, x)
    assert (what, reason, "x @ x.mT" in line) == (
        "bmm",
        "stays ATen, and multiplies matrices",
        True,
    )


class Cheap(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(32, 8), nn.LayerNorm(8)
        self.places = nn.Parameter(torch.randn(64, 8))

    def forward(self, ids):
        angles = torch.arange(len(ids))
        for _ in range(5):
            angles = (angles * 0.5).sin()
        return self.norm(self.table(ids) + self.places[: len(ids)]) * angles[:, None]


def test_lookups_vectors_and_tables_of_positions_are_not_costly():
    assert compiled_leftovers(Cheap(), torch.arange(5)) == []
