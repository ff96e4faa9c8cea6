"""Any module gives eager's result."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import specfx
from specfx.ir import ops

pytestmark = pytest.mark.usefixtures("no_grad")


class Block(nn.Module):
    def __init__(self, middle=lambda x: x):
        super().__init__()
        self.norm, self.middle = nn.RMSNorm(13), middle
        self.gate, self.up, self.down = nn.Linear(13, 21), nn.Linear(13, 21), nn.Linear(21, 13)

    def forward(self, x):
        hidden = self.norm(x)
        return x + self.down(self.middle(F.silu(self.gate(hidden)) * self.up(hidden)))


KERNELS = {"rms_norm": 1, "gated_mlp": 1, "linear": 1}


@pytest.fixture(params=["specfx.compile", "torch.compile"])
def compile_(request):
    torch._dynamo.reset()
    if request.param == "specfx.compile":
        return specfx.compile
    return lambda model, **options: torch.compile(model, backend="specfx", options=options)


@torch.library.custom_op("specfx_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)


def test_an_unknown_op_stays_between_the_kernels(compile_, new_reports):
    model, x = Block(cube), torch.randn(2, 3, 13)
    assert_close(compile_(model)(x), model(x))
    (report,) = new_reports()
    assert (report.role, report.lowering, report.kernels) == ("target", "cpu", KERNELS)
    assert report.aten_ops == {"specfx_tests::cube": 1, "add": 1}


def test_the_pieces_of_one_split_in_two_segments():
    def function(x, w):
        first, second = F.linear(x, w).chunk(2)
        return F.linear(F.linear(first, w).erf(), w) + F.linear(second, w)

    inputs = torch.randn(4, 5), torch.randn(5, 5)
    assert_close(torch.compile(function, backend="specfx")(*inputs), function(*inputs))
    assert specfx.reports()[-1].kernels == {"linear": 4}


def test_a_graph_break_is_reported(compile_, new_reports):
    model = Block(lambda x: x.cos() if x.sum() > 0 else x.sin())
    compiled = compile_(model)
    for x in torch.randn(6, 3, 13):
        assert_close(compiled(x), model(x))
    breaks = [d for report in new_reports() for d in report.declined if d.what == "graph break"]
    assert breaks[0].source.startswith(__file__)
    assert sum(report.kernels.get("gated_mlp", 0) for report in new_reports()) == 1


class Mutating(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(4, 13))

    def forward(self, x):
        before = super().forward(x) + super().forward(self.history)
        x.mul_(2)
        self.history[1:3] += before[:2]
        self.down.weight.mul_(0.9)
        return before, super().forward(x) + super().forward(self.history), x[1:]


def test_mutated_inputs_buffers_and_weights(compile_, new_reports):
    ours, x = Mutating(), torch.randn(4, 13)
    theirs, y, compiled = copy.deepcopy(ours), x.clone(), compile_(ours)
    for _ in range(3):
        results = compiled(x)
        assert_close((results, x, ours.state_dict()), (theirs(y), y, theirs.state_dict()))
    assert results[2].data_ptr() == x[1:].data_ptr()
    assert new_reports()[0].kernels["gated_mlp"] == 4


INPUTS = {
    "transposed": lambda: torch.randn(13, 5).t(),
    "stepped": lambda: torch.randn(3, 7, 30)[:, 1::2, 3:29:2],
    "expanded": lambda: torch.randn(1, 13).expand(4, 13),
    "one row": lambda: torch.randn(13),
    "no rows": lambda: torch.randn(2, 0, 13),
    "six dimensions": lambda: torch.randn(2, 1, 2, 1, 2, 13),
    "not finite": lambda: torch.randn(3, 13) / torch.tensor([[1.0], [0.0], [1.0]]),
}


@pytest.mark.parametrize("name", INPUTS)
def test_odd_inputs(name, new_reports):
    model, x = Block(), INPUTS[name]()
    assert_close(specfx.compile(model)(x), model(x), equal_nan=True, check_stride=x.numel() > 0)
    assert new_reports()[0].recognised


def test_a_weight_with_no_contiguous_dimension_is_declined(new_reports):
    x, weight = torch.randn(3, 8), torch.randn(10, 16)[::2, ::2]
    assert_close(torch.compile(F.linear, backend="specfx")(x, weight), F.linear(x, weight))
    (report,) = new_reports()
    assert (report.recognised, report.kernels) == ({"linear": 1}, {})
    assert "contiguous along" in report.declined[0].reason


def test_autocast(compile_, new_reports):
    model, x = Block(), torch.randn(5, 13)
    compiled = compile_(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(x), model(x), rtol=1.6e-2, atol=1e-2)
    assert_close(compiled(x), model(x))
    assert [report.kernels for report in new_reports()] == [KERNELS, KERNELS]


def test_float64_runs_the_references_and_says_so(compile_, new_reports):
    model, x = Block().double(), torch.randn(5, 13, dtype=torch.float64)
    assert_close(compile_(model)(x), model(x), rtol=1e-13, atol=1e-13)
    (report,) = new_reports()
    assert (report.recognised, report.kernels) == (KERNELS, {})
    refused = {
        each.what for each in report.declined if "no kernel for torch.float64" in each.reason
    }
    assert refused == KERNELS.keys()


def test_another_device_runs_the_references_with_a_warning(new_reports):
    with pytest.warns(specfx.SpecfxWarning, match="none for meta"):
        out = specfx.compile(Block().to("meta"))(torch.empty(4, 13, device="meta"))
    assert (out.shape, new_reports()[0].lowering) == ((4, 13), "reference")


def test_weights_changed_after_compiling(compile_, new_reports):
    model, x = Block(), torch.randn(5, 13)
    compiled = compile_(model)
    changes = [
        lambda: None,
        lambda: model.gate.weight.mul_(2),
        lambda: model.load_state_dict(Block().state_dict()),
        lambda: setattr(model.up.weight, "data", torch.randn(21, 13)),
        lambda: setattr(model.down, "weight", nn.Parameter(torch.randn(13, 21))),
    ]
    for change in changes:
        change()
        assert_close(compiled(x), model(x))
    assert len(new_reports()) == 1
    model.down.weight.data = torch.randn(21, 13).t()
    assert_close(compiled(x), model(x))


def test_kernels_do_not_rely_on_guards():
    model, x = nn.Linear(8, 6), torch.randn(3, 8)
    compiled = torch.compile(
        model, backend="specfx", options={"guard_filter_fn": lambda g: [False] * len(g)}
    )
    compiled(x)
    model.weight.data = torch.randn(8, 6).t()
    assert_close(compiled(x), model(x))
    model.bfloat16()
    with pytest.raises(specfx.ArgumentError, match="bfloat16 where the kernel takes"):
        compiled(x)
    torch._dynamo.reset()


def test_results_outlive_later_calls_and_threads_do_not_share_buffers():
    model, inputs = Block(), [torch.randn(2 + i % 5, 13) for i in range(200)]
    compiled = torch.no_grad()(specfx.compile(model))
    compiled(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(compiled, inputs)), [model(x) for x in inputs])


def test_gradients_are_right_and_the_warning_comes_once(compile_, new_reports):
    model = Block(lambda x: x.cos() if x.sum() > 0 else x.sin())
    compiled = compile_(model)
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (3, 5):
            x = torch.randn(rows, 13, requires_grad=True)
            leaves = [x, *model.parameters()]
            assert_close(
                *(torch.autograd.grad(f(x).square().sum(), leaves) for f in (compiled, model))
            )
    (warning,) = (w for w in caught if w.category is specfx.SpecfxWarning)
    assert "no_grad" in str(warning.message)
    assert {report.lowering for report in new_reports()} == {"eager"}
    assert_close(compiled(x), model(x))
    assert new_reports()[-1].lowering == "cpu"


def test_a_gradient_through_an_assignment_into_an_input(compile_):
    def assign(rows, row):
        rows[0] = row
        return rows

    row = torch.randn(4, requires_grad=True)
    with torch.enable_grad(), pytest.warns(specfx.SpecfxWarning, match="no_grad"):
        compile_(assign)(torch.zeros(3, 4), row).square().sum().backward()
    assert_close(row.grad, 2 * row)


def test_forward_mode_gradients(compile_):
    model, x = Block(), torch.randn(3, 13)
    compiled = compile_(model)
    compiled(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        with pytest.warns(specfx.SpecfxWarning, match="forward-mode"):
            ours = compiled(dual)
        assert_close(forward_ad.unpack_dual(ours), forward_ad.unpack_dual(model(dual)))


def test_frozen_weights_take_the_fast_path_with_gradients_on(new_reports):
    model, x = Block().requires_grad_(False), torch.randn(3, 13)
    with torch.enable_grad():
        assert_close(specfx.compile(model)(x), model(x))
    assert new_reports()[0].kernels == KERNELS


STEPS = {
    "linear": lambda a, b, w: F.linear(a, w),
    "norm": lambda a, b, w: F.rms_norm(a, (6,), w[0]),
    "add and norm": lambda a, b, w: F.rms_norm(a + b, (6,)),
    "mlp": lambda a, b, w: F.silu(a @ w) * (a @ w.t()),
    "as weight": lambda a, b, w: a @ b / 6,
    "view": lambda a, b, w: a.t(),
    "pieces": lambda a, b, w: torch.cat(a.chunk(2)[::-1]),
    "copy": lambda a, b, w: a.clone(),
    "aten": lambda a, b, w: a.sin() * b,
    "mutate": lambda a, b, w: a.mul_(0.5),
}


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)),
        min_size=4,
        max_size=10,
    ),
    st.sets(st.integers(1, 5), max_size=3),
)
def test_random_programs(steps, returned):
    def program(x, w):
        values = [x, F.linear(x, w)]
        for name, a, b in steps:
            values.append(STEPS[name](values[~(a % len(values))], values[b % len(values)], w))
        return [values[-1], values[1], *(values[i] for i in returned)]

    torch.manual_seed(0)
    torch._dynamo.reset()
    x, w = torch.randn(6, 6), torch.randn(6, 6) / 3
    y = x.clone()
    ours = torch.compile(program, backend="specfx", fullgraph=True)(x, w)
    assert_close((ours, x), (program(y, w), y), rtol=1e-4, atol=1e-4)
    assert specfx.reports()[-1].kernels


def attend(x, keys, values, position):
    places = torch.zeros(1, dtype=torch.int64), torch.full((1,), position)
    return ops.cached_attention(x, x + 1, x + 2, keys, values, *places, 0.5, 0, 0.0)


CACHE_USERS = {
    "twice": (0, lambda x, k, v: attend(attend(x, k, v, 1), k, v, 2)),
    "read before and after": (0, lambda x, k, v: (k.sum(), attend(x, k, v, 1), k.sum(), v * 2)),
    "result unused": (0, lambda x, k, v: (attend(x, k, v, 1), k.sum())[1]),
    "old view read": (1, lambda x, k, v: (k[:, 1].sum(), attend(x, k, v, 1), k[:, 1].sum())),
    "view of a cache": (1, lambda x, k, v: attend(x, k[:, 1:], v[:, 1:], 1)),
    "copy of a cache": (1, lambda x, k, v: attend(x, k.clone(), v, 1) + k.sum()),
}


@pytest.mark.parametrize("lowering", ["cpu", "reference"])
@pytest.mark.parametrize("name", CACHE_USERS)
def test_cache_writes_keep_their_order(name, lowering, new_reports):
    copies, function = CACHE_USERS[name]
    ours = [torch.randn(1, 2, 4), torch.randn(2, 5, 4), torch.randn(2, 5, 4)]
    theirs = copy.deepcopy(ours)
    compiled = torch.compile(function, backend="specfx", options={"lowering": lowering})
    assert_close((compiled(*ours), ours), (function(*theirs), theirs))
    (report,) = new_reports()
    assert sum("copies its cache" in declined.reason for declined in report.declined) == copies
    assert ("copy_" in report.aten_ops) == bool(copies)
