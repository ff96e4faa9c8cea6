"""Whole models, a sharded graph and speculative decoding with `lowering="triton"`."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import specfx
from specfx.lowering.triton import kernels
from tests.support.devices import TRITON_DEVICE, expects_a_reference, ops_run_by, quiet_interpreter
from tests.support.models import (
    FAMILIES,
    MIXTURES,
    noisy_copy,
    plain_decoding,
    random_prompt,
    sweep_of,
    tiny,
)

pytestmark = [quiet_interpreter, pytest.mark.usefixtures("no_grad")]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


# The interpreter is slow, so it gets only the families that use the kernels in a way of their own.
UNLIKE = ("llama", "qwen3_moe", "gemma2", "gpt2", "gpt_neox", "deepseek_v3")


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", sweep_of(UNLIKE if TRITON_DEVICE == "cpu" else FAMILIES | MIXTURES, *UNLIKE[:2])
)
def test_a_familys_step_runs_on_the_kernels_alone(family, new_reports):
    model, prompt = tiny(family, num_hidden_layers=1).to(TRITON_DEVICE), random_prompt(9)
    ids = torch.tensor(prompt, device=TRITON_DEVICE)
    runner = specfx.Speculator(model, lowering="triton", replay=False)._pair.target
    runner.warm_up()
    cache = runner.new_cache([9])
    first = runner.run(cache, [0], [6], ids[:6], [5]).logits
    rest, calls = ops_run_by(lambda: runner.run(cache, [0], [3], ids[6:], [0, 1, 2]).logits)
    assert_close(torch.cat([first, rest]), model(ids[None]).logits[0, 5:])
    (report,) = new_reports()
    assert (report.lowering, report.kernels) == ("triton", report.recognised)
    assert all(name.endswith("_triton") for name in calls)
    if family in ("llama", "qwen3_moe"):  # query, key and value share a launch, and RoPE has none
        assert (calls["linears_triton"], calls["rope_triton"], report.declined) == (1, 0, ())


@expects_a_reference
def test_under_torch_compile_and_past_a_limit(new_reports):
    block = torch.nn.Sequential(
        torch.nn.RMSNorm(8), torch.nn.Linear(8, 40_000), torch.nn.RMSNorm(40_000)
    ).to(TRITON_DEVICE)
    x = torch.randn(50, 8, device=TRITON_DEVICE)
    assert_close(
        torch.compile(block, backend="specfx", options={"lowering": "triton"})(x), block(x)
    )
    (report,) = new_reports()
    assert report.kernels == {"rms_norm": 1, "linear": 1}
    assert [str(each).partition(" (")[0] for each in report.declined] == [
        "rms_norm: runs its reference: the kernel takes 1 to 32768 features"
    ]


def test_a_layer_does_not_join_one_that_runs_before_its_weight_is_known():
    def step(x, first, second):
        return F.linear(x, first), F.linear(x, first * 2), F.linear(x, second)

    inputs = [torch.randn(rows, 8, device=TRITON_DEVICE) for rows in (3, 5, 7)]
    compiled = specfx.compile(step, lowering="triton")
    compiled(*inputs)
    results, calls = ops_run_by(lambda: compiled(*inputs))
    assert_close(results, step(*inputs))
    assert calls == {"linears_triton": 1, "linear_triton": 1}


@pytest.mark.parametrize("fault", ["other angles", "a key that is used again", None])
def test_rope_joins_the_cache_write_only_where_that_changes_nothing(fault):
    def step(value, query, key, cos, sin, keys, values, starts, positions):
        query = specfx.ir.ops.rope(query, cos, sin)
        key = specfx.ir.ops.rope(key, *((sin, cos) if fault == "other angles" else (cos, sin)))
        operands = query[0], key[0], value, keys, values, starts, positions
        out = specfx.ir.ops.cached_attention(*operands, 0.5, 0, 0.0)
        return out + (key.sum() if fault == "a key that is used again" else 0)

    with torch.device(TRITON_DEVICE):
        rotated = torch.randn(3, 2, 8), *torch.randn(2, 1, 3, 2, 8), *torch.randn(2, 1, 3, 1, 8)
        ours, theirs = ([torch.zeros(2, 5, 8) for _ in range(2)] for _ in range(2))
        places = torch.ones(3, dtype=torch.int64), torch.arange(3)
    compiled = torch.compile(step, backend="specfx", options={"lowering": "triton"})
    compiled(*rotated, *ours, *places)
    result, calls = ops_run_by(lambda: compiled(*rotated, *ours, *places))
    assert_close((result, ours), (step(*rotated, *theirs, *places), theirs))
    assert (calls["rotary_attention_triton"], calls["rope_triton"]) == (1, 2 * bool(fault))


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_speculative_decoding_gives_the_cpus_tokens(temperature, new_reports):
    target, prompts = tiny(num_hidden_layers=1), [random_prompt(5), random_prompt(2)]
    settings = {"max_new_tokens": 8, "temperature": temperature, "seed": 1}
    expected = specfx.Speculator(target, eager=True).generate(prompts, **settings).tokens
    if not temperature:
        assert expected == [plain_decoding(target, prompt, 8) for prompt in prompts]
    models = [model.to(TRITON_DEVICE) for model in (target, noisy_copy(target))]
    result = specfx.Speculator(*models, 2, lowering="triton").generate(prompts, **settings)
    assert result.tokens == expected
    assert result.stats.mean_acceptance_length > 1.5
    assert [report.lowering for report in new_reports()] == ["triton"] * 2


@pytest.mark.slow
def test_inductor_takes_the_ops():
    norm, project = (
        kernels.KERNELS[op].emit for op in (specfx.ir.ops.rms_norm, specfx.ir.ops.linear)
    )

    def step(x, weight):
        return project(norm(x + 1, None, 1e-5, 0.0, False), weight, None).sin()

    inputs = [torch.randn(rows, 8, device=TRITON_DEVICE) for rows in (3, 5)]
    mode = "reduce-overhead" if TRITON_DEVICE == "cuda" else None
    compiled = torch.compile(step, fullgraph=True, mode=mode)
    for _ in range(3):
        inputs[0].normal_()
        assert_close(compiled(*inputs), step(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preamble", "cause"),
    [("", "they need a GPU"), ("import sys; sys.modules['triton'] = None", "is not installed")],
)
def test_where_triton_cannot_run_the_references_do_and_say_why(preamble, cause):
    program = f"""{preamble}
import torch, specfx
with torch.no_grad():
    specfx.compile(torch.nn.Linear(4, 4), lowering="triton")(torch.ones(2, 4))
print(specfx.reports()[-1].lowering)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (done.stdout, cause in done.stderr) == ("reference\n", True), done.stderr
