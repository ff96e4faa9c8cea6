"""`specfx check` blames no pass for rounding, for an overflow or for too few samples."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import specfx
from specfx.cli.check import correctness
from specfx.cli.check.reference import Reference
from specfx.lowering.cpu import int8
from tests.support.checks import check, faults_of
from tests.support.cluster import on_ranks
from tests.support.models import random_prompt, tiny


def with_huge_attention_scores(dtype):
    """As Pythia has: beyond float16's range, with differences far smaller than they are."""
    model = tiny("gpt_neox", dtype, num_hidden_layers=1, attn_implementation="eager")
    bias = model.gpt_neox.layers[0].attention.query_key_value.bias
    bias.data.view(4, 3, 12)[:, :2, 6:] = 300  # the features of query and key that RoPE leaves
    return model


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        pytest.param(torch.float32, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, marks=pytest.mark.sweep),
    ],
)
def test_a_model_that_amplifies_rounding_has_no_fault(dtype):
    model = with_huge_attention_scores(dtype)
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all() == (dtype != torch.float16)
    results = check(model)
    assert faults_of(results) == {}
    assert "from eager mode's" in (text := results.correctness[-1].text) or "all 24" in text
    assert model.config._attn_implementation == "eager"


def test_logits_that_are_not_finite_are_not_compared():
    logits = torch.eye(3)
    logits[1] = torch.nan
    found = correctness.check_tokens([[0, 2, 2]], [Reference(logits)], False, True)
    assert found.verdict == "note"
    assert "not finite at 1 of 3 tokens" in found.text
    assert (
        correctness.check_tokens([[0, 2, 1]], [Reference(logits)], False, True).verdict == "fault"
    )


def int8_faults():
    model = tiny(num_hidden_layers=1, hidden_size=64, intermediate_size=96)
    settings = {"eager": False, "draft_weights": "int8"}
    return faults_of(check(model, model, tokens=6, eager=True, draft_options=settings))


def test_an_int8_drafter_has_no_fault_in_float32(new_reports):
    assert int8_faults() == {}
    assert "linear_int8" in new_reports()[0].kernels


@pytest.mark.slow
def test_a_wrong_int8_copy_is_named():
    right = int8.rounded
    with mock.patch.object(int8, "rounded", lambda weight, *rest: right(weight * 1.1, *rest)):
        faults = int8_faults()
    assert re.match(r"linear .* is off by 1.0e-01", faults["drafter: lower"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_mixture_has_a_reference_in_each_dtype(dtype):
    results = check(tiny("mixtral", dtype, num_hidden_layers=1), tokens=4, eager=True)
    assert (faults_of(results), results.correctness[-1].topic) == ({}, "tokens")


@pytest.mark.parametrize(("tokens", "verdict"), [(4, "note"), (40, "fault")])
def test_a_few_rejected_drafts_are_no_fault(tokens, verdict):
    target, stranger = (tiny(num_hidden_layers=1, seed=seed) for seed in (0, 1))
    results = check(target, stranger, [random_prompt(7)], tokens, eager=True)
    assert [each.verdict for each in results.acceptance if each.topic == "fit"] == [verdict]


def test_a_model_that_gives_nan_by_itself_is_a_fault_of_no_pass():
    model = tiny(num_hidden_layers=1)
    model.get_input_embeddings().weight.data[70] = torch.nan
    with pytest.warns(specfx.SpecfxWarning, match="prompt 2 of 2 ended early"):
        faults = faults_of(check(model, prompts=[[4, 5], [6, 70, 8]], tokens=2))
    assert list(faults) == ["tokens"]
    assert re.search("in answer 2 have a NaN.*Eager mode's are no better", faults["tokens"])


@pytest.mark.sweep
@on_ranks(2)
def test_a_sharded_mixture_in_bfloat16_has_no_fault():
    model = tiny("qwen3_moe", torch.bfloat16, num_hidden_layers=1)
    results = check(model, "ngram", mesh=dist.group.WORLD)
    assert faults_of(results) == {}
    assert "target: sequence parallel on and off" in [each.topic for each in results.correctness]
