"""A drafter that reads int8 copies of its weights. test_kernels.py has the kernels."""

import pytest
import torch
from torch import nn

import specfx
from tests.support.models import noisy_copy, plain_decoding, random_prompt, tiny
from tests.support.packed import in_integers, in_q8_0

pytestmark = pytest.mark.usefixtures("no_grad")
INT8 = {"role": "draft", "draft_weights": "int8"}
SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96}


def by_copy(x, weight):
    return (in_integers(x) @ in_q8_0(weight).T).float()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_only_the_drafter_is_rounded_and_the_tokens_stay(family, new_reports):
    target, prompts = tiny(family, **SIZES), [random_prompt(3), random_prompt(20)]
    speculator = specfx.Speculator(target, noisy_copy(target, 0), 3, draft_weights="int8")
    result = speculator.generate(prompts, 30)
    assert result.tokens == [plain_decoding(target, prompt, 30) for prompt in prompts]
    assert result.stats.mean_acceptance_length > 3
    own, drafters = (report.kernels for report in new_reports())
    assert not any("int8" in name for name in own)
    assert (drafters["linear_int8"], "linear" in drafters) == (own["linear"], False)


def test_few_rows_and_many_read_the_copy():
    layer, x = nn.Linear(64, 32), torch.randn(20, 64)
    compiled, rounded = specfx.compile(layer, **INT8), by_copy(x, layer.weight) + layer.bias
    assert (rounded - layer(x)).abs().max() > 1e-3
    torch.testing.assert_close(compiled(x[:2]), rounded[:2])
    torch.testing.assert_close(compiled(x), rounded)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.neg_(),
        lambda layer: layer.weight.data.neg_(),
        lambda layer: layer.load_state_dict(nn.Linear(64, 32, bias=False).state_dict()),
        lambda layer: setattr(layer.weight, "data", torch.randn(32, 64)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(32, 64))),
    ],
)
def test_the_copy_follows_the_weight(change):
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(2, 64)
    compiled = specfx.compile(layer, **INT8)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), by_copy(x, layer.weight))
        change(layer)


@torch.inference_mode()
def test_the_copy_follows_a_weight_that_was_made_in_inference_mode():
    test_the_copy_follows_the_weight(lambda layer: layer.weight.neg_())


def test_what_is_not_rounded_is_reported(new_reports):
    x, weight = torch.randn(2, 8), torch.randn(4, 8)
    torch.testing.assert_close(
        specfx.compile(lambda x, w: x @ w.T, **INT8)(x, weight), x @ weight.T
    )
    torch.testing.assert_close(specfx.compile(layer := nn.Linear(8, 4), **INT8)(x), layer(x))
    pair = (tiny(family, **SIZES) for family in ("llama", "mixtral"))
    specfx.Speculator(*pair, 2, draft_weights="int8").warm_up()
    with pytest.warns(specfx.SpecfxWarning, match="only the CPU kernels"):
        specfx.compile(nn.Linear(8, 4), lowering="reference", **INT8)(x)
    assert [{each.what for each in report.declined} for report in new_reports()] == [
        {"int8 linear"},
        {"int8 linear"},
        set(),
        {"int8 moe_experts"},
        {"int8 weights"},
    ]
