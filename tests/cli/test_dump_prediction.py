"""What `specfx dump` predicts of a whole model, against the model itself and torch's counter."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import ROOT
from tests.support.models import tiny


def predicted(run, *arguments):
    code, out, err = run("dump", *arguments, "--json")
    assert code == 0, err
    return json.loads(out)["prediction"]


@pytest.fixture
def deep(tmp_path):
    model = tiny(dtype=torch.bfloat16, num_hidden_layers=7, hidden_size=256, intermediate_size=512)
    model.config.to_json_file(path := tmp_path / "deep.json")
    return model, path


def test_two_traced_layers_give_the_figures_of_all_seven(run, deep, no_grad):
    model, path = deep
    speeds = "--bandwidth", "0.001", "--tflops", "1000"
    found = predicted(
        run, path, "--context", 100, "--batch", 3, "--tokens", 1, "--tokens", 200, *speeds
    )
    (held,), (step, prompt) = found["memory"], found["steps"]
    assert held["weights"] == sum(weight.nbytes for weight in model.parameters())
    layers = model(torch.zeros(3, 100, dtype=torch.int64)).past_key_values.layers
    assert held["cache"] == sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert 3 * 100 * 512 * 2 < held["activations"] < 8 * 3 * 100 * 512 * 2

    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(3, 200, dtype=torch.int64), logits_to_keep=1)
    matmuls = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert prompt["flops"] == matmuls + 7 * 3 * 4 * 256 * (200 * 201 // 2)
    read = held["weights"] - model.model.embed_tokens.weight.nbytes + held["cache"]
    assert read < step["bytes"] < 1.06 * read
    assert step["seconds"] == pytest.approx(step["bytes"] / 1e6, rel=1e-3)
    assert (step["rounds"], step["sharded_seconds"]) == (0, None)


@pytest.mark.slow
def test_ranks_and_a_drafter_and_a_stored_prediction(run, deep, tmp_path):
    model, path = deep
    flags = "--tp", 2, "--draft", path, "--link-latency", 1000, "--out", tmp_path / "out"
    found = predicted(run, path, *flags)
    norms = 15 * 256 * 2
    halves = (sum(weight.nbytes for weight in model.parameters()) + 2 * 256 * 2 - norms) // 2
    assert [each["weights"] for each in found["memory"]] == [halves + norms] * 2
    step = found["steps"][0]
    assert step["rounds"] == 2 * 7 + 2
    assert step["sharded_seconds"] / step["seconds"] == pytest.approx(2, rel=0.1)
    # A drafter as slow as its target cannot pay.
    assert set(found["break_even"].values()) == {None}

    code, out, _ = run("dump", tmp_path / "out")
    assert (code, "Prediction for all layers" in out) == (0, True)
    assert "over a link of 5 GB/s and 1000 us" in (tmp_path / "out/index.html").read_text()
    assert predicted(run, path, "--layers", 1) is None


@pytest.mark.slow
def test_deepseek_v3_has_its_published_size(run):
    found = predicted(run, ROOT / "examples/deepseek-v3.json", "--lowering", "reference")
    (held,), step = found["memory"], found["steps"][0]
    assert round(held["weights"] / 2e9) == 671
    assert held["cache"] == 4096 * 61 * (512 + 64) * 2
    assert round((step["bytes"] - held["cache"]) / 2e9) == 37  # the parameters that a token uses


@pytest.mark.parametrize(
    "flag", ["--bandwidth=0", "--tflops=nan", "--tokens=0", "--batch=99999999"]
)
def test_a_speed_or_a_size_that_makes_no_sense_is_refused(run, flag):
    assert run("dump", "target", flag)[0] == 2
