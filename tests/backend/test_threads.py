"""Threads that compile and call models at the same time."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import specfx
from specfx.decode.steps.runner import ModelRunner
from specfx.options import parse_options
from tests.support.models import plain_decoding, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")


def together(function, arguments):
    start = threading.Barrier(len(arguments), timeout=60)

    @torch.no_grad()
    def run(argument):
        start.wait()
        return function(argument)

    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(run, arguments))


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.slow
def test_three_speculators_compile_one_graph_each(new_reports):
    models, prompt = [tiny(num_hidden_layers=1, seed=seed) for seed in range(3)], random_prompt(5)

    def decode(model):
        speculator = specfx.Speculator(model, replay=False)  # so that each step meets Dynamo
        return [speculator.generate([prompt], 20).tokens[0] for _ in range(5)]

    assert together(decode, models) == [[plain_decoding(m, prompt, 20)] * 5 for m in models]
    assert [report.lowering for report in new_reports()] == ["cpu"] * 3


class Broken(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.sin()


def test_models_with_a_graph_break_keep_their_own_graphs(new_reports):
    models, x = [Broken(4, 4) for _ in range(3)], torch.randn(3, 4)
    results = together(lambda f: [f(x) for _ in range(50)], list(map(specfx.compile, models)))
    assert_close(results, [[model(x)] * 50 for model in models])
    assert [report.lowering for report in new_reports()] == ["cpu"] * 6


@pytest.mark.usefixtures("frequent_switches")
def test_one_tensor_into_one_module(new_reports):
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    results = together(lambda f: [f(x) for _ in range(300)], [specfx.compile(model)] * 4)
    assert_close(results, [[model(x)] * 300] * 4)
    assert len(new_reports()) == 1
    assert not vars(x)


def test_eager_models_with_compiled_parts_leave_compiling_on(new_reports):
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def eager(entered, awaited):
        model = nn.Sequential(torch.compile(nn.Identity(), backend="specfx"))
        model.forward = lambda: (entered.set(), awaited.wait(30))
        return specfx.compile(model, eager=True)

    first, second = eager(first_is_in, second_is_in), eager(second_is_in, first_is_out)
    calls = [lambda: (first(), first_is_out.set()), lambda: (first_is_in.wait(30), second())]
    together(lambda call: call(), calls)
    specfx.compile(nn.Linear(2, 2))(torch.ones(2))
    assert [report.lowering for report in new_reports()] == ["cpu"]


def test_another_threads_call_during_a_step_is_not_tapped():
    model, ids = tiny(), torch.tensor(random_prompt(4))
    expected = model(ids[None], output_hidden_states=True).hidden_states[1][0]
    runner = ModelRunner(model, parse_options({"eager": True}), taps=(1,))

    def call_meanwhile(*_):
        hook.remove()
        together(model, [ids.flip(0)[None]])

    hook = model.lm_head.register_forward_hook(call_meanwhile)
    step = runner.run(runner.new_cache([4]), [0], [4], ids, [3])
    assert_close(step.states[:, 0], expected, atol=1e-4, rtol=1e-4)
