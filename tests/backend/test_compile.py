"""Options, the number of graphs, and the eager fallback."""

import copy
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close

import specfx
import specfx.backend.compiler
from specfx.backend import pipeline
from specfx.backend.dump.records import PASSES
from tests.support.models import VOCAB, tiny

pytestmark = pytest.mark.usefixtures("no_grad")


def test_the_entry_point_needs_no_import_and_importing_loads_nothing():
    code = """
import sys, specfx
assert "torch" not in sys.modules
del sys.modules["specfx"]
import torch
with torch.no_grad():
    torch.compile(torch.nn.Linear(4, 4), backend="specfx")(torch.ones(2, 4))
assert "transformers" not in sys.modules
print(sys.modules["specfx"].reports()[0].kernels)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert done.stdout == "{'linear': 1}\n", done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lowring": "cpu"}, "unknown option 'lowring'; did you mean 'lowering'"),
        ({"zzz": 1}, "choose from 'role', 'lowering'"),
        ({"role": "drafter"}, "did you mean 'draft'"),
        ({"eager": 1}, "eager cannot be 1; choose from False, True"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message) as caught:
        specfx.compile(nn.Linear(2, 2), **options)
    assert isinstance(caught.value, specfx.SpecfxError)
    with pytest.raises(Exception, match=message):
        torch.compile(nn.Linear(2, 2), backend="specfx", options=options)(torch.ones(2))


def test_eager_under_torch_compile_says_what_to_use():
    with pytest.raises(Exception, match=r"use specfx.compile\(model, eager=True\)"):
        torch.compile(nn.Linear(2, 2), backend="specfx", options={"eager": True})(torch.ones(2))


@pytest.mark.slow
def test_four_graphs_serve_every_batch_and_token_count(new_reports):
    model = tiny(num_hidden_layers=1)
    compiled = specfx.compile(model)
    for batch in (3, 1, 2, 7):
        for tokens in (3, 1, 2, 5, 48, 37):
            ids = torch.randint(VOCAB, (batch, tokens))
            ours, theirs = (each(ids, use_cache=False).logits for each in (compiled, model))
            assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
            assert not vars(ids)
    assert len(new_reports()) == 4
    assert all(report.kernels["rope"] == 2 and not report.declined for report in new_reports())


def test_the_wrapper_stands_in_for_the_module():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    compiled, x = specfx.compile(model).eval(), torch.randn(2, 3)
    compiled.load_state_dict(nn.Sequential(nn.Linear(3, 3)).state_dict())
    compiled.note = "set through the wrapper"
    assert (model.training, model.note) == (False, compiled.note)
    assert compiled.state_dict().keys() == model.state_dict().keys()
    assert_close(compiled(x), model(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_weights(duplicate):
    compiled, x = specfx.compile(nn.Linear(3, 3, bias=False)), torch.randn(2, 3)
    twin = duplicate(compiled)
    twin.weight.neg_()
    assert_close(twin(x), -compiled(x))


def test_a_wrapper_inside_another_module():
    outer, plain = (nn.Sequential(wrap(nn.Linear(3, 3))) for wrap in (specfx.compile, lambda m: m))
    outer.load_state_dict(plain.state_dict())
    assert dict(outer.named_parameters()).keys() == outer.state_dict().keys()
    x = torch.randn(2, 3, dtype=torch.float64)
    assert_close(outer.double()(x), plain.double()(x))


def test_a_break_in_a_loop_is_reported_though_it_gives_no_graph(new_reports):
    def function(x, layers):
        for layer in layers:
            x = layer(x)
            if x.abs().max() > 1e4:
                break
        return norm(x)

    def norm(x):
        return nn.functional.rms_norm(x, (3,))

    compiled, inputs = specfx.compile(function), (torch.randn(2, 3), [nn.Linear(3, 3)] * 2)
    for _ in range(2):
        assert_close(compiled(*inputs), function(*inputs))
    assert [report.lowering for report in new_reports()] == ["cpu", "eager"]
    assert "Data-dependent branching" in str(new_reports()[1])


def test_an_eager_drafter_that_shares_a_part_compiled_in_place(new_reports):
    shared, x = nn.Sequential(nn.Linear(3, 3)), torch.randn(2, 3)
    shared[0].forward = lambda x: x @ shared[0].weight
    shared[0].compile(backend="specfx")
    drafted = specfx.compile(shared, role="draft", eager=True)(x)
    assert not new_reports()
    assert_close(drafted, shared(x))
    assert len(new_reports()) == 1


class Scaled(nn.Linear):
    def forward(self, x, label, pause=False):
        if pause:
            torch._dynamo.graph_break()
        return super().forward(x) * len(label)  # Dynamo compiles anew for each label


@pytest.mark.parametrize("pause", [False, True])
def test_models_of_one_class_do_not_share_a_budget(pause, new_reports):
    x = torch.randn(2, 3)
    with torch._dynamo.config.patch(recompile_limit=3):
        for model in (Scaled(3, 3), Scaled(3, 3), Scaled(3, 3)):
            compiled = specfx.compile(model)
            for label in ("a", "bb"):
                assert_close(compiled(x, label, pause), model(x, label))
    compiled = [report.kernels for report in new_reports() if report.lowering == "cpu"]
    assert compiled == [{"linear": 1, "scale": 1}] * 6


@pytest.mark.parametrize("compile_", [specfx.compile, lambda m: torch.compile(m, backend="specfx")])
def test_reaching_dynamos_limit_is_reported(compile_, new_reports):
    torch._dynamo.reset()
    model, x = Scaled(3, 3), torch.randn(2, 3)
    compiled = compile_(model)
    with torch._dynamo.config.patch(recompile_limit=3):
        compiled(x, "a"), compiled(x, "bb")
        with pytest.warns(specfx.SpecfxWarning, match="limit of 3 graphs"):
            compiled(x, "ccc")
    assert [[d.what for d in report.declined] for report in new_reports()] == [
        [],
        [],
        ["recompiling"],
    ]
    with torch._dynamo.config.patch(recompile_limit=3):
        assert_close(compiled(x, "dddd"), model(x, "dddd"))
    if compile_ is specfx.compile:
        assert "recompile limit exceeded" in str(new_reports()[3])


class Branching(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def forward(self, ids):
        assert not torch.compiler.is_compiling()
        return self.embedding(ids) * (2 if ids.sum().item() % 2 else 3)


def test_dynamo_never_sees_an_eager_drafter(new_reports):
    target = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))
    drafter, ids = Branching(target[0]), torch.arange(5)
    compiled, eager = specfx.compile(target), specfx.compile(drafter, role="draft", eager=True)
    compiled(ids)
    frames = counters["frames"]["total"]
    assert_close(eager(ids), drafter(ids))
    assert_close(specfx.compile(torch.compile(drafter), eager=True)(ids), drafter(ids))
    assert_close(compiled(ids), target(ids))
    assert counters["frames"]["total"] == frames

    outer = torch.compile(lambda ids: target[1](eager(ids)), backend="specfx")
    assert_close(outer(ids), target[1](drafter(ids)))
    assert [(report.role, report.kernels) for report in new_reports()] == [
        ("target", {"embedding": 1, "linear": 1}),
        ("target", {"linear": 1}),
    ]


@torch.library.custom_op("specfx_tests::untraceable", mutates_args=())
def untraceable(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@untraceable.register_fake
def _(x):
    raise RuntimeError("planted fault")


@pytest.fixture(params=["in Dynamo", "in the backend"])
def failing(request, monkeypatch):
    """A function that runs eagerly and cannot be compiled."""
    if request.param == "in Dynamo":
        return lambda x: untraceable(x) * 2

    def broken_pass(*_):
        raise RuntimeError("planted fault")

    monkeypatch.setattr("specfx.backend.pipeline.recognise", broken_pass)
    return lambda x: x * 2 + 2


@pytest.mark.parametrize("options", [{"role": "draft"}, {"on_error": "eager"}])
def test_a_failed_drafter_runs_eagerly_with_one_warning(failing, options, new_reports):
    compiled = specfx.compile(failing, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (torch.randn(3, 2), torch.randn(1, 2), torch.randn(4)):
            assert_close(compiled(x), x * 2 + 2)
    (warning,) = (w for w in caught if w.category is specfx.SpecfxWarning)
    assert "planted fault" in str(warning.message)
    assert new_reports()[0].lowering == "eager"
    assert "planted fault" in new_reports()[0].declined[0].reason


@pytest.mark.parametrize("options", [{}, {"role": "draft", "on_error": "raise"}])
def test_a_failed_target_raises(failing, options):
    with pytest.raises(specfx.CompileError, match="planted fault"):
        specfx.compile(failing, **options)(torch.randn(3))


def test_a_guard_that_a_pass_adds_is_reported(monkeypatch, new_reports):
    recognise = pipeline.recognise

    def guarding(graph, *rules):
        assert graph.output_node().all_input_nodes[0].meta["val"].shape[0] > 4
        return recognise(graph, *rules)

    monkeypatch.setattr("specfx.backend.pipeline.recognise", guarding)
    specfx.compile(torch.sin)(torch.randn(9, 2))
    assert "does not serve every token count" in new_reports()[0].declined[0].reason


def test_a_bad_input_does_not_turn_a_drafter_eager(new_reports):
    compiled = specfx.compile(nn.Linear(3, 3), role="draft")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compiled(torch.randn(2, 5))
    compiled(torch.randn(2, 3))
    assert [report.lowering for report in new_reports()] == ["cpu"]


def test_a_fallback_behind_a_graph_break_repeats_nothing(new_reports):
    def function(x):
        x.mul_(2)
        torch._dynamo.graph_break()
        return untraceable(x)

    compiled, x = specfx.compile(function, role="draft"), torch.ones(2)
    with pytest.warns(specfx.SpecfxWarning, match="planted fault"):
        assert compiled(x).tolist() == [3, 3]
    assert x.tolist() == [2, 2]
    assert compiled(x).tolist() == [5, 5]
    assert [report.lowering for report in new_reports()] == ["cpu", "eager"]


def test_a_function_that_is_disabled_without_its_callees_is_not_traced():
    @torch.compiler.disable(recursive=False)
    def plain(x):
        return x + torch.compiler.is_compiling()

    assert specfx.compile(lambda x: plain(x * 2))(torch.ones(1)) == 2


def test_a_function_that_dynamo_skips_is_reported(new_reports):
    compiled = specfx.compile(torch.compiler.disable(lambda x: x + 1))
    with pytest.warns(specfx.SpecfxWarning, match="captured no graph"):
        assert compiled(torch.ones(1)) == 2
    assert new_reports()[0].lowering == "eager"


def test_the_dumps_names_for_passes_are_the_pipelines():
    assert [name for name in pipeline.PIPELINE if name in PASSES] == [*PASSES[1:]]
