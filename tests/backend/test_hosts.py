"""What a serving engine relies on, as far as it needs no engine. tests/vllm has the rest."""

import json

import pytest
import torch

import specfx


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"role": "draft"}, "vLLM says which model is the drafter"),
        ({"draft_options": {"replay": True}}, "cudagraph_mode"),
        ({"eager": True}, "enforce_eager"),
        ({"draft_options": ["eager"]}, "must be dicts"),
        ({"pass_only": True}, "did you mean 'passes_only'"),
    ],
)
def test_a_bad_option_is_refused_before_vllm_starts(options, message):
    with pytest.raises(specfx.ArgumentError, match=message):
        specfx.vllm.compilation_config(**options)


@pytest.mark.parametrize("passes_only", [False, True])
def test_a_config_is_json(passes_only):
    config = specfx.vllm.compilation_config(passes_only=passes_only, replicated=["*norm*"])
    assert json.loads(json.dumps(config)) == config


@torch.library.custom_op("host::add_to", mutates_args=["out"])
def add_to(x: torch.Tensor, out: torch.Tensor) -> None:
    out += x


@torch.library.custom_op("host::double_into", mutates_args=["out"])
def double_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(2 * x)


def test_an_op_writes_directly_only_to_a_tensor_that_was_made_for_it(no_grad, new_reports):
    def function(x):
        fresh, shared = torch.empty_like(x), x + 1
        before = shared * 3
        double_into(x, fresh.view(x.shape))
        add_to(x, shared)
        return fresh + shared + before

    x = torch.randn(5, 4)
    torch.testing.assert_close(specfx.compile(function)(x), function(x))
    code = new_reports()[0].code["plain"]
    assert "= torch.ops.host.double_into.default(" in code
    assert "auto_functionalized_v2(torch.ops.host.add_to" in code
