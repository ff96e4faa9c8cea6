"""An option that another one leaves without effect is said to be."""

import pytest

import specfx
from specfx.options import split_options
from tests.support.models import tiny


@pytest.mark.parametrize(
    ("shared", "own", "draft_eager", "message"),
    [
        (
            {"draft_weights": "int8"},
            {},
            True,
            "'int8' has no effect, since the draft model runs eag",
        ),
        ({"draft_weights": "int8", "eager": True}, {}, False, "since the draft model runs eagerly"),
        ({}, {"lowering": "cpu"}, True, "lowering='cpu' has no effect"),
        ({"eager": True, "dump_dir": "graphs"}, {}, False, "dump_dir='graphs' has no effect"),
        ({"sequence_parallel": False, "sp_min_tokens": 0}, {}, False, "sequence_parallel is False"),
        ({"lowering": "cpu", "npu_chip": "A2"}, {}, False, "since lowering is 'cpu'"),
        ({"eager": True, "replay": True}, {"eager": False, "replay": False}, False, "the target"),
    ],
)
def test_an_option_without_effect_warns_once(shared, own, draft_eager, message):
    with pytest.warns(specfx.SpecfxWarning, match=message) as caught:
        split_options(shared, own, draft_eager)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("shared", "own", "draft_eager"),
    [
        ({"draft_weights": "int8"}, {}, False),
        ({"sequence_parallel": True, "lowering": "cpu"}, {}, True),
        ({"eager": True, "sequence_parallel": True}, {"eager": False}, False),
        ({"eager": True, "sequence_parallel": False, "replay": False, "moe": True}, {}, False),
        ({"sp_min_tokens": 8}, {"sequence_parallel": False}, False),
    ],
)
def test_an_option_that_one_model_heeds_does_not(shared, own, draft_eager, recwarn):
    split_options(shared, own, draft_eager)
    assert not recwarn.list


def test_a_speculator_says_that_an_eager_drafter_reads_no_int8():
    model = tiny(num_hidden_layers=1)
    with pytest.warns(specfx.SpecfxWarning, match="draft_weights='int8' has no effect"):
        specfx.Speculator(model, model, draft_weights="int8", draft_eager=True)
