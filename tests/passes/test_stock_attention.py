"""transformers' own attention and cache, under `torch.compile`."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import specfx
from tests.support.models import random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")
STATIC = {"cache_implementation": "static", "max_cache_len": 64, "max_new_tokens": 6}
IDS = torch.tensor([[0, 0, *random_prompt(3)], random_prompt(5)])
BATCH = {"input_ids": IDS, "attention_mask": (torch.arange(5) >= torch.tensor([[2], [0]])).long()}


def test_a_static_caches_step_is_one_native_call(new_reports):
    model, config = tiny(), transformers.CompileConfig(backend="specfx", mode=None)
    config._compile_all_devices = True
    expected = model.generate(**BATCH, **STATIC)
    assert model.generate(**BATCH, **STATIC, compile_config=config).tolist() == expected.tolist()
    (report,) = new_reports()
    assert (report.kernels["masked_attention"], report.declined) == (2, ())
    assert report.code["plain"].count("cpu_program(") == 1
    assert not {"index_copy", "index_copy_", "clone"} & report.aten_ops.keys()


@pytest.mark.parametrize("settings", [STATIC, {"max_new_tokens": 3}], ids=["static", "dynamic"])
def test_a_compiled_forward(settings, new_reports):
    model = tiny(num_hidden_layers=1)
    settings = settings | {"output_logits": True, "return_dict_in_generate": True}
    expected = copy.deepcopy(model).generate(IDS[1:], **settings)
    model.forward = torch.compile(model.forward, backend="specfx")
    found = model.generate(IDS[1:], **settings)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found.cache.layers[0].keys, expected.cache.layers[0].keys)
    assert new_reports()[-1].kernels["masked_attention"] == 1


def attending(query, keys, mask):
    return F.scaled_dot_product_attention(query, keys, keys, mask, enable_gqa=True)


@pytest.mark.parametrize(
    ("tokens", "mask", "is_raised"),
    [
        (1, torch.rand(2, 1, 1, 9) < 0.5, True),
        (1, torch.rand(2, 4, 1, 9) < 0.5, False),
        (1, torch.randn(2, 1, 1, 9), False),
        (3, None, False),
    ],
)
def test_only_one_token_under_one_mask_for_all_heads_is_raised(
    tokens, mask, is_raised, new_reports
):
    given = torch.randn(2, 4, tokens, 8), torch.randn(2, 2, 9, 8), mask
    torch.testing.assert_close(specfx.compile(attending)(*given), attending(*given))
    assert ("masked_attention" in new_reports()[0].kernels) == is_raised


def writing(cache, slots, x):
    cache.index_copy_(1, slots, F.rms_norm(x, [8]))
    return cache.sum(1)


def reading_before(cache, slots, x):
    before = cache * 2
    return writing(cache, slots, x) + before.sum(1)


@pytest.mark.parametrize(("function", "copies"), [(writing, False), (reading_before, True)])
def test_a_write_is_in_place_unless_the_earlier_contents_are_read(function, copies, new_reports):
    caches, slots, x = (
        torch.randn(2, 9, 8).repeat(2, 1, 1, 1),
        torch.tensor([7, 2]),
        torch.randn(2, 2, 8),
    )
    ours, theirs, compiled = caches[0].clone(), caches[1].clone(), specfx.compile(function)
    torch.testing.assert_close(compiled(ours, slots, x), function(theirs, slots, x))
    torch.testing.assert_close(ours, theirs)
    assert ("index_copy" in new_reports()[0].aten_ops) == copies
    with pytest.raises(IndexError):
        compiled(ours, slots + 2, x)
