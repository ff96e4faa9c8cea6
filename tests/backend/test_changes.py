"""Compiled code follows what the user changes: between calls, and between two steps."""

import functools
import warnings
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import specfx
from tests.support.cluster import on_ranks
from tests.support.models import plain_decoding, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")
PROMPT = random_prompt(6)


class Helper:
    @classmethod
    def squash(cls, x):
        return x.tanh()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.point = nn.Linear(4, 4), nn.Identity()

    def forward(self, x):
        return self.finish(self.point(self.linear(self.begin(x))))

    @classmethod
    def begin(cls, x):
        return Helper.squash(x)

    def finish(self, x):
        return x.sin()


def plus_one(module, inputs, output):
    return output + 1


def doubled(module, inputs):
    return inputs[0] * 2


BLOCK_CHANGES = {
    "hook": lambda block: block.register_forward_hook(plus_one),
    "inner hook": lambda block: block.point.register_forward_hook(plus_one),
    "pre-hook": lambda block: block.linear.register_forward_pre_hook(doubled),
    "global hook": lambda _: register_module_forward_hook(plus_one),
    "global pre-hook": lambda _: register_module_forward_pre_hook(doubled),
    "forward": lambda block: patch.object(block.point, "forward", lambda x: -x),
    "forward of the class": lambda _: patch.object(nn.Identity, "forward", lambda _, x: -x),
    "method of the class": lambda _: patch.object(Block, "finish", lambda _, x: x.cos()),
    "submodule": lambda block: patch.dict(block._modules, point=nn.Tanh()),
}
CALL_CHANGES = {
    "class method": lambda _: patch.object(Block, "begin", classmethod(lambda _, x: -x)),
    "helper's method": lambda _: patch.object(Helper, "squash", classmethod(lambda _, x: -x)),
    "call of the class": lambda _: patch.object(nn.Identity, "__call__", lambda _, x: -x),
    "inner call": lambda _: patch.object(nn.Identity, "_call_impl", lambda _, x: -x),
}
COMPILERS = {
    "specfx.compile": specfx.compile,
    "torch.compile": lambda block: torch.compile(lambda x: block(x), backend="specfx"),
}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    "change",
    [*BLOCK_CHANGES, *(pytest.param(name, marks=pytest.mark.slow) for name in CALL_CHANGES)],
)
def test_a_change_and_its_undoing(change, compiler, new_reports):
    torch._dynamo.reset()
    block, x = Block(), torch.randn(3, 4)
    compiled = COMPILERS[compiler](block)
    before = compiled(x)
    with (BLOCK_CHANGES | CALL_CHANGES)[change](block):
        assert not torch.allclose(block(x), before)
        assert_close(compiled(x), block(x))
    assert_close(compiled(x), before)
    # A hook that doubles a projection's result gets a kernel too.
    assert [{**report.kernels, "scale": 0} for report in new_reports()] == [
        {"linear": 1, "scale": 0}
    ] * 2


def test_a_hook_on_code_that_computed_nothing_and_one_on_the_wrapper():
    point, x = nn.Identity(), torch.zeros(2)
    compiled = specfx.compile(point)
    with pytest.warns(specfx.SpecfxWarning, match="no graph"):
        compiled(x)
    point.register_forward_hook(plus_one)
    compiled.register_forward_hook(plus_one)
    assert (compiled(x).tolist(), point(x).tolist()) == ([2, 2], [1, 1])


def test_a_backward_hook_that_is_added_later():
    block, x, seen = Block(), torch.randn(3, 4, requires_grad=True), []
    compiled = specfx.compile(block)
    with torch.enable_grad():
        with pytest.warns(specfx.SpecfxWarning, match="no_grad"):
            compiled(x)
        block.linear.register_full_backward_hook(lambda *_: seen.append(None))
        compiled(x).sum().backward()
    assert len(seen) == 1


def negating(kind):
    return lambda module, _, output: -output if isinstance(module, kind) else None


def mlp_of(model):
    return model.model.layers[0].mlp


def noise_like(weight):
    return nn.Parameter(torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)))


MODEL_CHANGES = {
    "hook": lambda model: model.lm_head.register_forward_hook(negating(nn.Linear)),
    "global hook": lambda _: register_module_forward_hook(negating(nn.Embedding)),
    "parameter": lambda m: patch.dict(m.lm_head._parameters, weight=noise_like(m.lm_head.weight)),
    "submodule": lambda model: patch.dict(mlp_of(model)._modules, act_fn=nn.Tanh()),
    "forward": lambda model: patch.object(mlp_of(model), "forward", lambda x: -9 * x),
    "class": lambda model: patch.object(type(mlp_of(model)), "forward", lambda _, x: 9 * x),
    "attribute": lambda model: patch.object(model.model.layers[0].self_attn, "scaling", -3.0),
    "function": lambda _: patch.object(modeling_llama, "rotate_half", lambda x: -9 * x),
}


@pytest.fixture(scope="module")
def speculators():
    model = tiny(num_hidden_layers=1)
    return model, specfx.Speculator(model), specfx.Speculator(model, eager=True)


def tokens_with(speculator, change):
    """The change holds from the fourth token to the eighth."""
    chunks = []
    with ExitStack() as changed:

        def on_chunk(chunk):
            chunks.append(chunk)
            if len(chunks) == 4:
                changed.enter_context(change())
            elif len(chunks) == 8:
                changed.close()

        return speculator.generate([PROMPT], 12, on_chunk=on_chunk).tokens[0]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(name, marks=[] if name in ("hook", "parameter") else [pytest.mark.sweep])
        for name in MODEL_CHANGES
    ],
)
def test_a_change_between_two_steps(change, speculators):
    model, *both = speculators
    ours, eagers = (tokens_with(each, lambda: MODEL_CHANGES[change](model)) for each in both)
    assert ours == eagers != plain_decoding(model, PROMPT, 12)


def test_a_callback_that_changes_nothing_keeps_the_shortcuts(speculators):
    _, speculator, _ = speculators
    speculator.warm_up()
    reports = speculator._pair.target.reporter.reports
    before = sum(report.replays["replayed"] for report in reports)
    speculator.generate([PROMPT], 10, on_chunk=lambda _: None)
    assert sum(report.replays["replayed"] for report in reports) == before + 8


def test_a_global_hook_between_two_calls_and_its_tensor_rebound_between_two_steps(speculators):
    model, *both = speculators
    shift = torch.zeros(48)

    @contextmanager
    def steered():
        nonlocal shift
        earlier, shift = shift, torch.linspace(-3, 3, 48)
        yield
        shift = earlier

    def steer(module, _, output):
        return output + shift if isinstance(module, nn.Embedding) else None

    both[0].generate([PROMPT], 2)
    with register_module_forward_hook(steer):
        ours, eagers = (tokens_with(each, steered) for each in both)
    assert ours == eagers != plain_decoding(model, PROMPT, 12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forward", "rotate_half"])
def test_users_code_under_a_stock_name_and_stock_code_after_it(name, new_reports):
    model, state = tiny(num_hidden_layers=1), {"scale": torch.tensor(1.0)}
    owner = mlp_of(model) if name == "forward" else modeling_llama
    original = getattr(owner, name)
    scaled = functools.wraps(original)(lambda x: original(x) * state["scale"])
    with patch.object(owner, name, scaled):
        both = [specfx.Speculator(model, eager=eager) for eager in (False, True)]
        ours, eagers = (
            tokens_with(each, lambda: patch.dict(state, scale=torch.tensor(-9.0))) for each in both
        )
    assert ours == eagers != plain_decoding(model, PROMPT, 12)
    both[0].generate([PROMPT], 10, on_chunk=lambda _: None)
    assert new_reports()[-1].replays["replayed"] == 8


def test_a_window_that_is_changed_in_the_config():
    model = tiny("mistral", num_hidden_layers=1)
    speculator, before = specfx.Speculator(model, eager=True), plain_decoding(model, PROMPT, 12)
    model.config.sliding_window = 2
    assert (
        speculator.generate([PROMPT], 12).tokens[0] == plain_decoding(model, PROMPT, 12) != before
    )


def test_a_hook_that_mixes_tokens_is_refused_when_it_is_added_later():
    model = tiny(num_hidden_layers=1)
    speculator = specfx.Speculator(model)
    model.model.norm.register_forward_hook(lambda _, __, out: out + out.roll(1, dims=1))
    with pytest.raises(specfx.ArgumentError, match="not supported"):
        speculator.generate([PROMPT], 4)


def test_a_compiled_block_gives_a_hooks_list_each_activation_once():
    block, inputs, seen = Block(), torch.randn(5, 3, 4), []
    compiled, expected = specfx.compile(block), [block.linear(block.begin(x)) for x in inputs]
    block.point.register_forward_hook(lambda _, __, out: seen.append(out))
    limit = torch._dynamo.config.patch(recompile_limit=2)
    with limit, pytest.warns(specfx.SpecfxWarning, match="limit of 2 graphs"):
        results = [compiled(x) for x in inputs]
    assert_close((seen, results), (expected, [each.sin() for each in expected]))


def test_a_hook_that_collects_activations(new_reports):
    model, ours, theirs = tiny(num_hidden_layers=1), [], []
    with model.model.norm.register_forward_hook(lambda _, __, out: theirs.append(out)):
        expected = plain_decoding(model, PROMPT, 12)
    with model.model.norm.register_forward_hook(lambda _, __, out: ours.append(out)):
        speculator = specfx.Speculator(model)
        ours.clear()  # of the probe's
        with pytest.warns(specfx.SpecfxWarning, match="adds to a list"):
            assert speculator.generate([PROMPT], 12).tokens == [expected]
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert [report.lowering for report in new_reports()] == ["eager"]


def in_two_statements(seen, out):
    values = out[0, -1].tolist()
    seen.append(values)


COLLECTORS = {
    "tolist": lambda seen, out: seen.append(out[0, -1].tolist()),
    "two statements": in_two_statements,
    "slice": lambda seen, out: seen.__setitem__(slice(len(seen), None), [out[0, -1].tolist()]),
    "branch": lambda seen, out: seen.append(out[0, -1] if out.isfinite().all() else None),
}


@pytest.mark.slow
@pytest.mark.parametrize("collector", COLLECTORS)
def test_a_collecting_hook_that_dynamo_cannot_trace(collector, new_reports):
    model, seen = tiny(num_hidden_layers=1), []
    model.model.norm.register_forward_hook(lambda _, __, out: COLLECTORS[collector](seen, out))
    expected, theirs = plain_decoding(model, PROMPT, 6), seen.copy()
    speculator = specfx.Speculator(model)
    seen.clear()
    with pytest.warns(specfx.SpecfxWarning, match="adds to a list"):
        assert speculator.generate([PROMPT], 6).tokens == [expected]
    assert_close(seen, theirs, atol=1e-4, rtol=1e-4)
    assert [report.lowering for report in new_reports()] == ["eager"]


@pytest.mark.slow
def test_a_list_of_a_hooks_own_does_not_excuse_a_failed_trace():
    def hook(module, inputs, out):
        parts = []
        parts.append(out if out.isfinite().all() else -out)
        return parts[0]

    model = tiny(num_hidden_layers=1)
    model.model.norm.register_forward_hook(hook)
    with pytest.raises(specfx.CompileError, match="failed to compile"):
        specfx.Speculator(model).generate([PROMPT], 2)


@pytest.mark.slow
def test_a_hook_that_only_writes_to_python_runs_at_each_step(new_reports):
    model, state = tiny(num_hidden_layers=1), {"calls": 0}
    model.lm_head.register_forward_hook(lambda *_: state.update(calls=state["calls"] + 1))
    speculator = specfx.Speculator(model)
    speculator.warm_up()
    earlier = state["calls"]
    speculator.generate([PROMPT], 6)
    assert state["calls"] == earlier + 6
    endings = {(r.lowering, *(each.what for each in r.declined[-2:])) for r in new_reports()}
    assert endings == {("cpu", "replaying steps", "storing the graph")}


@pytest.mark.slow
def test_a_model_that_needs_ever_new_graphs_goes_on_eagerly(new_reports):
    model, seen = tiny(num_hidden_layers=1), {}
    expected = plain_decoding(model, PROMPT, 8)
    hook = model.lm_head.register_forward_hook(lambda _, __, out: seen.update({len(seen): out}))
    speculator = specfx.Speculator(model)
    with torch._dynamo.config.patch(recompile_limit=2), pytest.warns(specfx.SpecfxWarning):
        assert speculator.generate([PROMPT], 8).tokens == [expected]
    assert [report.lowering for report in new_reports()] == ["cpu", "cpu", "eager"]
    assert [each[0, -1].argmax() for each in list(seen.values())[-8:]] == expected
    hook.remove()
    assert speculator.generate([PROMPT], 8).tokens == [expected]
    assert new_reports()[-1].lowering == "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("from_chunk", [pytest.param(0, marks=pytest.mark.sweep), 3])
@on_ranks(2)
def test_only_one_rank_collects_activations(from_chunk):
    model, chunks, seen = tiny(num_hidden_layers=1), [], []
    expected = plain_decoding(model, PROMPT, 8)
    speculator = specfx.Speculator(model, mesh=dist.group.WORLD, sequence_parallel=True)

    def hook_in_time():
        if dist.get_rank() == 0 and len(chunks) == from_chunk:
            model.lm_head.register_forward_hook(lambda _, __, out: seen.append(out))

    hook_in_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", specfx.SpecfxWarning)  # that the model runs eagerly
        out = speculator.generate(
            [PROMPT], 8, on_chunk=lambda c: (chunks.append(c), hook_in_time())
        )
    assert out.tokens == [expected]
    if dist.get_rank() == 0:
        assert [each[0, -1].argmax() for each in seen[-5:]] == expected[-5:]
