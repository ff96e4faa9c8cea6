"""A bad option is refused by name, and one that another leaves without effect is said to be."""

from pathlib import Path

import pytest

import specfx
from specfx.options import parse_options, split_options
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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"sequence_parallel": 1},
            "sequence_parallel cannot be 1; choose from 'auto', False, True",
        ),
        ({"moe": "true"}, "moe cannot be 'true'; did you mean True"),
        ({"moe": 0}, "choose from False, True, None"),
        ({"lowering": ["cpu"]}, r"lowering cannot be \['cpu'\]"),
        ({"lowering": "\udc80"}, "lowering cannot be"),
        ({"sp_min_tokens": -1}, "sp_min_tokens must be None or a number of tokens, not -1"),
        ({"sp_min_tokens": True}, "a number of tokens, not True"),
        ({"sp_min_tokens": 8.0}, "a number of tokens, not 8.0"),
        ({"replicated": "*norm*"}, "replicated must be a list of names"),
        ({"replicated": [1]}, "replicated must be a list of names"),
        *(({"dump_dir": bad}, "dump_dir must be None or a folder") for bad in ("", "a\0", b"a", 1)),
    ],
)
def test_a_bad_value_is_refused_with_its_name_and_the_cause(options, message):
    with pytest.raises(specfx.ArgumentError, match=message):
        parse_options(options)


def test_paths_and_sets_become_plain_values():
    given = {"dump_dir": Path("a/\udc80"), "replicated": {"b", "a"}, "sp_min_tokens": 10**30}
    options = parse_options(given)
    assert (options.dump_dir, options.replicated) == ("a/\udc80", ("a", "b"))
    assert options.sp_min_tokens == 10**30
