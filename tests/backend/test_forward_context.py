"""Each call of each model sees its own context, and nobody else's."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  (defines the grouped matmul)
from torch import nn

import specfx
from tests.support.models import tiny
from tests.support.routers import HIDDEN, Mixture, TreeDrafter, all_of_them, grouped, in_a_loop

pytestmark = pytest.mark.usefixtures("no_grad")

seen = []
actions = []  # what the op does next, in the middle of a model's call


@torch.library.custom_op("tests::peek", mutates_args=())
def peek(x: torch.Tensor) -> torch.Tensor:
    if actions:
        actions.pop()()
    seen.append(specfx.forward_context())
    return x.clone()


peek.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def nothing_seen():
    seen.clear()
    actions.clear()


class Peeking(nn.Module):
    """Asks for the context before it computes anything."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(peek(x))


def compiled(is_moe, **options):
    return specfx.compile(Peeking(Mixture(grouped) if is_moe else TreeDrafter()), **options)


def tokens(count):
    return torch.randn(count, HIDDEN)


def summary(context):
    return context.role, context.is_moe, context.num_tokens


@pytest.mark.parametrize("eager", [False, True])
def test_every_pairing_of_target_and_drafter_interleaved(eager):
    targets = {is_moe: compiled(is_moe) for is_moe in (False, True)}
    drafters = {is_moe: compiled(is_moe, role="draft", eager=eager) for is_moe in (False, True)}
    for target_is_moe, target in targets.items():
        for drafter_is_moe, drafter in drafters.items():
            drafter(tokens(3))
            assert summary(seen[-1]) == ("draft", drafter_is_moe, 3)
            target(tokens(5))
            assert seen[-1] == specfx.ForwardContext("target", target_is_moe, 5, 5)
            assert specfx.forward_context() is None
    assert seen[-1].group is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[-1].is_moe = False


@pytest.mark.parametrize("eager", [False, True])
def test_nested_calls_and_exceptions_leave_the_outer_context(eager):
    target, drafter = compiled(True), compiled(False, role="draft", eager=eager)
    drafter(tokens(2))

    def fail():
        raise KeyError

    def draft_twice():
        drafter(tokens(3))
        actions.append(fail)
        with pytest.raises(KeyError):
            drafter(tokens(4))

    actions.append(draft_twice)
    target(tokens(5))
    assert list(map(summary, seen[-2:])) == [("draft", False, 3), ("target", True, 5)]
    actions.append(fail)
    with pytest.raises(KeyError):
        target(tokens(5))
    assert specfx.forward_context() is None


def test_threads_inside_models_at_the_same_time():
    target, drafter = compiled(True), compiled(False, role="draft", eager=True)
    calls = [(target, 5), (target, 6), (drafter, 3)]
    for model, count in calls:
        model(tokens(count))
    seen.clear()
    everyone, elsewhere = threading.Barrier(4, timeout=30), threading.Event()
    actions.extend([lambda: (everyone.wait(), elsewhere.wait(30))] * 3)
    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(torch.no_grad()(model), tokens(count)) for model, count in calls]
        everyone.wait()
        assert specfx.forward_context() is None
        elsewhere.set()
        for each in running:
            each.result()
    expected = [("draft", False, 3), ("target", True, 5), ("target", True, 6)]
    assert sorted(map(summary, seen)) == expected


def test_the_report_shows_it_under_bare_torch_compile_too(new_reports):
    model = Peeking(Mixture(grouped))
    function = torch.compile(model, backend="specfx", dynamic=True, options={"role": "draft"})
    function(tokens(7))
    function(tokens(9))
    (report,) = new_reports()
    assert report.forward_context == seen[-1] == specfx.ForwardContext("draft", True, 9, 9)
    assert "last call: draft, MoE, 9 tokens, sequence parallel off" in str(report)


def test_a_model_is_moe_if_any_of_its_graphs_is(new_reports):
    first, mixture = nn.Linear(HIDDEN, HIDDEN), Mixture(grouped)
    between = torch.compiler.disable(lambda: seen.append(specfx.forward_context()))

    def broken(x):
        x = mixture(x)
        between()
        return first(peek(x))

    specfx.compile(broken)(tokens(4))
    assert [report.is_moe for report in new_reports() if report.recognised] == [True, False]
    assert list(map(summary, seen)) == [("target", True, 4)] * 2


def test_fallbacks_have_it_too():
    class Untraceable(Peeking):
        def forward(self, x):
            torch._dynamo.comptime.comptime(lambda _: 1 / 0)
            return super().forward(x)

    with pytest.warns(specfx.SpecfxWarning, match="runs eagerly"):
        specfx.compile(Untraceable(Mixture(grouped)), role="draft")(tokens(3))
    assert summary(seen[-1]) == ("draft", True, 3)

    with torch.enable_grad(), pytest.warns(specfx.SpecfxWarning, match="gradients"):
        torch.compile(Peeking(Mixture(all_of_them)), backend="specfx")(tokens(6))
    assert summary(seen[-1]) == ("target", True, 6)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_the_moe_option_overrides(declared, eager):
    compiled(not declared, moe=declared, eager=eager)(tokens(3))
    assert [context.is_moe for context in seen] == [declared]


@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize("wrap", [lambda f: f, torch.compiler.allow_in_graph])
def test_it_is_an_error_in_traced_code(wrap, role):
    scaled = wrap(lambda x: x * specfx.forward_context().num_tokens)
    with pytest.raises(specfx.SpecfxError, match=r"in traced code.* custom op"):
        specfx.compile(lambda x: scaled(x + 1), role=role)(tokens(3))


class Listed(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.router = nn.Linear(HIDDEN, 3)
        self.add_module(name, nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(3)))

    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("make", "is_moe"),
    [
        (lambda: Mixture(in_a_loop), True),
        (lambda: Mixture(all_of_them), True),
        (lambda: Listed("experts"), True),
        (lambda: Listed("layers"), False),
        (TreeDrafter, False),
    ],
)
def test_an_eager_model_is_classified_by_its_modules_before_they_run(make, is_moe, new_reports):
    model = Peeking(make())
    for callee in (model, model.forward):
        specfx.compile(callee, eager=True)(tokens(3))
    assert [context.is_moe for context in seen] == [is_moe] * 2
    assert not new_reports()


def test_asking_for_the_context_does_not_run_the_model_again():
    model, calls = tiny("mixtral", num_hidden_layers=1), []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    specfx.Speculator(model, eager=True).generate([[1, 2]], 3)
    without_asking = len(calls)
    model.register_forward_pre_hook(lambda *_: seen.append(specfx.forward_context()))
    specfx.Speculator(model, eager=True).generate([[1, 2]], 3)
    assert len(calls) == 2 * without_asking
    assert [context.is_moe for context in seen] == [True] * without_asking


def test_a_dense_eager_model_does_not_take_after_a_mixture_that_it_calls():
    inner, outer = compiled(True), nn.Linear(HIDDEN, HIDDEN)
    specfx.compile(lambda x: outer(inner.forward(peek(x))), role="draft", eager=True)(tokens(3))
    assert list(map(summary, seen[-2:])) == [("draft", False, 3), ("target", True, 3)]


def test_a_speculators_eager_models_are_each_classified_alone():
    stray = tiny(num_hidden_layers=1, num_experts=8, num_local_experts=8, moe_intermediate_size=8)
    for target, draft in [(tiny("mixtral"), stray), (stray, tiny("mixtral"))]:
        seen.clear()
        hooks = [
            model.register_forward_pre_hook(lambda *_: seen.append(specfx.forward_context()))
            for model in (target, draft)
        ]
        options = {"moe": True} if draft is stray else {}
        specfx.Speculator(target, draft, 2, eager=True, **options).generate([[1, 2, 3]], 6)
        expected = {("target", target is not stray), ("draft", draft is not stray)}
        assert {(context.role, context.is_moe) for context in seen} == expected
        assert ("target", target is not stray, 3) in map(summary, seen)
        for hook in hooks:
            hook.remove()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moe": 1}, "moe cannot be 1"),
        ({"moe_comm": "alltoall"}, "'all_to_all'"),
        ({"moe_comm": "mc2"}, "Ascend"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(specfx.ArgumentError, match=message):
        specfx.compile(nn.Identity(), **options)
