"""Each spelling is rewritten and keeps its values; each near miss is left alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import symbolic_trace
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import specfx
from specfx.passes.recognise import recognise
from tests.support.aten_work import declined_unexpectedly
from tests.support.models import FAMILIES, KERNELS, VOCAB, tiny

pytestmark = pytest.mark.usefixtures("no_grad")


def compile_and_compare(function, *inputs, lowering="cpu", **tolerance):
    torch._dynamo.reset()
    compiled = torch.compile(
        function, backend="specfx", options={"lowering": lowering}, fullgraph=True
    )
    torch.testing.assert_close(compiled(*inputs), function(*inputs), check_stride=True, **tolerance)
    return specfx.reports()[-1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_in_bfloat16_is_recognised_without_changing_a_bit(family):
    model, ids = tiny(family, torch.bfloat16), torch.randint(VOCAB, (2, 9))
    # The references round where the models do.
    report = compile_and_compare(lambda: model(ids).logits, lowering="reference", rtol=0, atol=0)
    assert report.lowering == "reference"
    # In a batch, GPT-2 adds its positions by broadcasting, which the fused norm does not.
    in_a_batch = {"layer_norm": 1, "add_layer_norm": 4} if family == "gpt2" else {}
    assert report.kernels == report.recognised == KERNELS[family] | in_a_batch
    assert declined_unexpectedly(report, family) == ()


@pytest.mark.slow
def test_dynamic_true_does_not_hide_the_epsilon():
    norm = nn.Sequential(nn.Linear(8, 8), tiny().model.norm.__class__(8, eps=0.3))
    compiled, x = torch.compile(norm, backend="specfx", dynamic=True), torch.randn(3, 8)
    torch.testing.assert_close(compiled(x), norm(x))
    assert specfx.reports()[-1].kernels == {"linear": 1, "rms_norm": 1}
    norm[1].variance_epsilon = 2.0
    torch.testing.assert_close(compiled(x), norm(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("settings", [{}, {"eps": 1e-8, "elementwise_affine": False}])
def test_nn_rms_norm(dtype, settings):
    norm = nn.RMSNorm(24, dtype=dtype, **settings)
    for weight in norm.parameters():
        weight.normal_()
    assert compile_and_compare(norm, torch.randn(2, 5, 24, dtype=dtype)).kernels == {"rms_norm": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("eps", "has_weight"), [(None, True), (1e-3, False)])
def test_nn_rms_norm_as_a_gpu_traces_it(dtype, eps, has_weight):
    """On a CPU, tracing would take that op apart."""

    def norm(x, weight):
        return torch.ops.aten._fused_rms_norm.default(x, [24], weight, eps)[0]

    x, weight = torch.randn(5, 24, dtype=dtype) / 1000, torch.randn(24, dtype=dtype)
    traced = symbolic_trace(norm if has_weight else lambda x, _: norm(x, None))
    FakeTensorProp(traced).propagate(x, weight)
    assert recognise(traced.graph).changed == {"rms_norm": 1}
    traced.recompile()
    expected = F.rms_norm(x, (24,), weight if has_weight else None, eps)
    torch.testing.assert_close(traced(x, weight), expected)


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


NORMS = {
    "weight first": lambda x, w: w * (x * torch.rsqrt(mean_square(x) + 1e-6)),
    "root first": lambda x, w: torch.rsqrt(1e-6 + mean_square(x, 2)) * x * w,
    "division": lambda x, w: x / torch.sqrt((x * x).mean(-1, keepdim=True) + 0.1) * w,
    "offset": lambda x, w: x * torch.rsqrt(mean_square(x) + 1e-6) * (1 + w),
    "transposed rows": lambda x, w: NORMS["offset"](x.transpose(0, 1), w),
}
NOT_NORMS = {
    "another dimension": lambda x, w: w * x * torch.rsqrt(mean_square(x, 1) + 1e-6),
    "two dimensions": lambda x, w: F.rms_norm(x, (8, 8)),
    "fourth power": lambda x, w: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
    "eps outside the root": lambda x, w: x / (mean_square(x).sqrt() + 0.1),
    "scaled eps": lambda x, w: x * torch.rsqrt(torch.add(mean_square(x), 0.1, alpha=3)),
    "another tensor's size": lambda x, w: x * torch.rsqrt(mean_square(x + w) + 1e-6),
    "dimension dropped": lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6),
    "in bfloat16": lambda x, w: (y := x.bfloat16()) * torch.rsqrt(mean_square(y) + 1e-6),
    "float64 in float32": lambda x, w: F.rms_norm((x.double() / 3).float(), (8,)).double(),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm_spellings(name):
    report = compile_and_compare(NORMS[name], torch.randn(8, 8, 8), torch.randn(8))
    assert (report.kernels, report.aten_ops) == ({"rms_norm": 1}, {})


@pytest.mark.parametrize("name", NOT_NORMS)
def test_near_misses_of_a_norm(name):
    report = compile_and_compare(
        NOT_NORMS[name], torch.randn(8, 8, 8), torch.randn(8), rtol=0, atol=0
    )
    assert report.recognised == {}
    (declined,) = report.declined
    assert declined.what == "rms_norm"
    assert declined.source.startswith(__file__)


def test_a_weight_per_row_stays_outside_the_norm():
    report = compile_and_compare(
        lambda x, w: F.rms_norm(x, (8,)) * w, torch.randn(8, 8), torch.randn(8, 1)
    )
    assert (report.kernels, report.aten_ops) == ({"rms_norm": 1}, {"mul": 1})


def test_a_sum_used_before_its_norm_is_still_fused():
    def block(x, y, w):
        total = x + y
        return total.sin(), F.rms_norm(total, (8,), w), total

    report = compile_and_compare(block, torch.randn(3, 8), torch.randn(3, 8), torch.randn(8))
    assert report.kernels == {"add_rms_norm": 1}


@pytest.mark.parametrize("add", [lambda x, y: x + y[0], lambda x, y: x.add(y, alpha=2)])
def test_other_sums_stay_outside_the_norm(add):
    report = compile_and_compare(
        lambda x, y: F.rms_norm(add(x, y), (8,)), torch.randn(3, 8), torch.randn(3, 8)
    )
    assert report.kernels == {"rms_norm": 1}


def rotated(x, cos, sin, first, second, dim=-1):
    return x * cos + torch.cat((-second, first), dim) * sin


ROPES = {
    "chunks": (1, lambda x, c, s: rotated(x, c, s, *x.chunk(2, -1))),
    "negative bounds": (1, lambda x, c, s: rotated(x, c, s, x[..., :-4], x[..., -4:])),
    "heads transposed": (1, lambda x, c, s: rotated(y := x.transpose(0, 1), c, s, *y.split(4, -1))),
    "halves swapped": (0, lambda x, c, s: rotated(x, c, s, x[..., 4:], x[..., :4])),
    "interleaved": (0, lambda x, c, s: rotated(x, c, s, x[..., ::2], x[..., 1::2])),
    "uneven": (0, lambda x, c, s: rotated(x, c, s, x[..., :3], x[..., 3:])),
    "another dimension": (0, lambda x, c, s: rotated(x, c, s, *x.chunk(2, 1), dim=1)),
    "another tensor": (0, lambda x, c, s: rotated(x, c, s, *(2 * x).chunk(2, -1))),
    "one angle": (0, lambda x, c, s: rotated(x, c[:, :1], s[:, :1], *x.chunk(2, -1))),
    "promoted": (0, lambda x, c, s: rotated(x, c.double(), s, *x.chunk(2, -1))),
    "broadcast x": (0, lambda x, c, s: rotated(y := x[:, :1], c, s, *y.chunk(2, -1))),
}


@pytest.mark.parametrize("name", ROPES)
def test_rope_and_its_near_misses(name):
    count, function = ROPES[name]
    inputs = torch.randn(8, 8, 8), torch.randn(8, 8), torch.randn(8, 8)
    report = compile_and_compare(function, *inputs, rtol=0, atol=0)
    assert report.kernels.get("rope", 0) == count
    assert [declined.what for declined in report.declined] == ["rope"] * (1 - count)


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


MLPS = {
    "gelu": (1, lambda x, a, b: F.gelu(a(x)) * b(x)),
    "relu": (1, lambda x, a, b: b(x) * F.relu(a(x))),
    "spelled-out silu": (1, lambda x, a, b: (g := a(x)) * torch.sigmoid(g) * b(x)),
    "spelled-out gelu": (1, lambda x, a, b: tanh_gelu(a(x)) * b(x)),
    "merged, gate second": (1, lambda x, a, b: F.silu((y := a(x))[..., 6:]) * y[..., :6]),
    "another constant": (0, lambda x, a, b: tanh_gelu(a(x), cubic=0.4) * b(x)),
    "another input": (0, lambda x, a, b: F.silu(a(x)) * b(x + 1)),
    "gate used twice": (0, lambda x, a, b: (F.silu(g := a(x)) * b(x), g)),
    "one gate for all": (0, lambda x, a, b: F.silu(a(x)[..., :1]) * b(x)),
}


@pytest.mark.parametrize("name", MLPS)
def test_gated_mlp_and_its_near_misses(name):
    count, function = MLPS[name]
    report = compile_and_compare(function, torch.randn(2, 3, 8), nn.Linear(8, 12), nn.Linear(8, 12))
    assert report.kernels.get("gated_mlp", 0) == count
    assert ("linear" in report.kernels) == (count == 0)


PRODUCTS = {
    "vector": (1, lambda x, w: F.linear(x[0, 0], w)),
    "weight on the right as stored": (1, lambda x, w: x @ w),
    "rows that do not flatten": (1, lambda x, w: F.linear(x[:, :3], w)),
    "reshaped across features": (1, lambda x, w: (x.view(-1, 4) @ w[:4]).view(8, 8, 16)),
    "scaled addmm": (0, lambda x, w: torch.addmm(w[0], x[0], w, alpha=2)),
    "a bias per row": (0, lambda x, w: torch.addmm(w[:, :1], x[0], w)),
    "two batches": (0, lambda x, w: x @ x),
    "integers": (0, lambda x, w: x[0].long() @ w.long()),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_linear_and_its_near_misses(name):
    count, function = PRODUCTS[name]
    report = compile_and_compare(function, torch.randn(8, 8, 8), torch.randn(8, 8))
    assert report.kernels.get("linear", 0) == count


def centred(x, dim=-1):
    return x - x.mean(dim, keepdim=True)


def standard(x):
    return centred(x) * torch.rsqrt(mean_square(centred(x)) + 1e-5)


LAYER_NORMS = {
    "native": ("layer_norm", lambda x, w: F.layer_norm(x, (8,), w, w.flip(0))),
    "bare": ("layer_norm", lambda x, w: F.layer_norm(x.transpose(0, 1), (8,))),
    "after an add": ("add_layer_norm", lambda x, w: F.layer_norm(x + x.flip(0), (8,), None, w)),
    "spelled out": ("layer_norm", lambda x, w: w * standard(x) + w),
    "a residual for a bias": ("layer_norm", lambda x, w: w * standard(x) + x),
    "widened": ("layer_norm", lambda x, w: standard(x.bfloat16().float()).bfloat16()),
    "a rounded weight": ("layer_norm", lambda x, w: standard(x) * w.bfloat16() + w.long()),
    "widened float8": (
        "layer_norm",
        lambda x, w: standard(x.to(torch.float8_e4m3fn).float()).to(torch.float8_e4m3fn).float(),
    ),
    "two dimensions": (None, lambda x, w: F.layer_norm(x, (8, 8))),
    "statistics used": (None, lambda x, w: torch.native_layer_norm(x, (8,), w, None, 1e-5)),
    "mixed dtypes": (None, lambda x, w: F.layer_norm(x.bfloat16(), (8,), w, w)),
    "another mean": (None, lambda x, w: centred(x, 1) * (mean_square(centred(x)) + 0.1).rsqrt()),
    "uncentred spread": (None, lambda x, w: centred(x) * (mean_square(x) + 0.1).rsqrt()),
}


@pytest.mark.parametrize("name", LAYER_NORMS)
def test_layer_norm_and_its_near_misses(name):
    op, function = LAYER_NORMS[name]
    report = compile_and_compare(function, torch.randn(8, 8, 8), torch.randn(8))
    assert report.kernels == ({op: 1} if op else {})


def in_pairs(x, cos, sin, even=0, dim=-1):
    partners = torch.stack((-x[..., 1 - even :: 2], x[..., even::2]), dim).flatten(-2)
    return x * cos + partners * sin


def doubled(*angles):
    return [each[..., :2].repeat_interleave(2, -1) for each in angles]


def partly(x, cos, sin):
    return torch.cat((in_pairs(x[..., :4], cos, sin), x[..., 4:]), -1)


PAIRED_ROPES = {
    "plain": (1, in_pairs),
    "Cohere's": (1, lambda x, c, s: in_pairs(x.transpose(0, 1).float(), c, s).to(x.dtype)),
    "GLM's": (1, lambda x, c, s: partly(x, *doubled(c, s))),
    "tiled angles": (1, lambda x, c, s: partly(x, *(a[..., :2].repeat(1, 2) for a in (c, s)))),
    "odd and even swapped": (0, lambda x, c, s: in_pairs(x, c, s, even=1)),
    "stacked as halves": (0, lambda x, c, s: in_pairs(x, c, s, dim=-2)),
    "one angle": (0, lambda x, c, s: in_pairs(x, c[:, :1], s[:, :1])),
    "left wide": (0, lambda x, c, s: in_pairs(x.float(), c, s)),
}


@pytest.mark.parametrize("name", PAIRED_ROPES)
def test_interleaved_rope_and_its_near_misses(name):
    count, function = PAIRED_ROPES[name]
    inputs = (torch.randn(shape).bfloat16() for shape in ([8, 8, 8], [8, 8], [8, 8]))
    report = compile_and_compare(function, *inputs, rtol=0, atol=0)
    assert report.kernels.get("interleaved_rope", 0) == count
    assert [declined.what for declined in report.declined] == ["rope"] * (1 - count)


AFTER_A_PROJECTION = {
    "gelu": ("activation", lambda y, last: last(F.gelu(y))),
    "spelled-out gelu": ("activation", lambda y, last: last(tanh_gelu(y))),
    "relu": ("activation", lambda y, last: last(y.relu())),
    "another constant": (None, lambda y, last: last(tanh_gelu(y, cubic=0.4))),
    "product": ("scale", lambda y, _: 0.22 * y),
    "quotient": ("scale", lambda y, _: y / 3),
    "rounded quotient": (None, lambda y, _: y.div(0.3, rounding_mode="floor")),
    "complex factor": (None, lambda y, _: y * 2j),
    "soft cap": ("soft_cap", lambda y, _: torch.tanh(y / 0.3) * 0.3),
    "two caps": ("scale", lambda y, _: torch.tanh(y / 0.3) * 0.4),
}


@pytest.mark.parametrize("name", AFTER_A_PROJECTION)
def test_elementwise_ops_and_their_near_misses(name):
    (op, function), layer = AFTER_A_PROJECTION[name], nn.Linear(8, 8)
    report = compile_and_compare(lambda x: function(layer(x), layer), torch.randn(3, 8))
    assert report.kernels.keys() - {"linear"} == ({op} if op else set())


@pytest.mark.parametrize(("dtype", "count"), [(torch.int64, 1), (torch.int32, 0)])
def test_embedding(dtype, count):
    ids = torch.randint(9, (2, 5), dtype=dtype)
    report = compile_and_compare(nn.Embedding(9, 8, padding_idx=3), ids, rtol=0, atol=0)
    assert report.kernels.get("embedding", 0) == count
