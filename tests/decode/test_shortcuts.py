"""On a CPU, a Speculator's steps skip Dynamo's guards, and still see what has changed."""

import pytest
import torch
from torch import nn

import specfx
from tests.support.models import plain_decoding, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad", "own_graphs")
PROMPT = random_prompt(6)


def assert_plain(speculator, model):
    assert speculator.generate([PROMPT], 10).tokens == [plain_decoding(model, PROMPT, 10)]


def test_steps_are_replayed_and_follow_the_weights(new_reports):
    model = tiny(num_hidden_layers=1)
    speculator, mlp = specfx.Speculator(model), model.model.layers[0].mlp
    assert_plain(speculator, model)
    (report,) = new_reports()
    assert report.replays["replayed"] == 8  # all but the prefill and the first of one token
    mlp.up_proj.weight.neg_()
    assert_plain(speculator, model)
    assert report.replays["replayed"] == 16
    mlp.down_proj.weight = nn.Parameter(torch.randn_like(mlp.down_proj.weight))
    assert_plain(speculator, model)
    mlp.act_fn = nn.ReLU()
    assert_plain(speculator, model)


def test_a_hook_that_keeps_a_value_still_runs_at_each_step():
    model, seen = tiny(num_hidden_layers=1), {}
    model.model.norm.register_forward_hook(lambda _, __, out: seen.update(last=out))
    states = []
    specfx.Speculator(model).generate([PROMPT], 6, on_chunk=lambda _: states.append(seen["last"]))
    assert len({state.sum().item() for state in states}) == 6


@pytest.mark.parametrize(
    "scales",
    [pytest.param((1, 2, -30, 50), marks=pytest.mark.slow), (torch.ones(()), -torch.ones(()))],
)
def test_each_batch_sees_what_a_hook_reads_only_while_decoding(scales):
    model, state = tiny(num_hidden_layers=1), {"scale": scales[0]}
    model.model.norm.register_forward_hook(
        lambda _, __, out: out * state["scale"] if out.shape[1] == 1 else out
    )
    compiled, eager = (specfx.Speculator(model, eager=eager) for eager in (False, True))
    for state["scale"] in scales:
        assert compiled.generate([PROMPT], 10).tokens == eager.generate([PROMPT], 10).tokens


def test_it_can_be_turned_off(new_reports):
    model = tiny(num_hidden_layers=1)
    assert_plain(specfx.Speculator(model, replay=False), model)
    assert [report.replays for report in new_reports()] == [{}]
