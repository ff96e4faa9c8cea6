"""A model's whole step is one call into C++."""

import pytest

import specfx
from specfx.ir.graph import is_plain_view, layers_of, schema_of
from specfx.lowering.cpu import CpuLowering
from specfx.lowering.cpu.program import Program
from tests.support.families import tiny_model
from tests.support.models import plain_decoding, random_prompt, slow_but_for, tiny

_GROUPED = {"num_key_value_heads": 2}
FAMILIES = {
    "gpt2": ({}, "add_layer_norm"),
    "gpt_neox": ({}, "activation"),
    "phi": ({}, "layer_norm"),
    "cohere": (_GROUPED, "interleaved_rope"),
    "glm": (_GROUPED | {"head_dim": 16}, "interleaved_rope"),
}
WITH_STATES = {
    "gemma4_text": "cached_attention",
    "deepseek_v3": "latent_attention",
    "qwen3_5_text": "delta_rule",
    "nemotron_h": "selective_scan",
    "lfm2": "short_conv",
}
CASES = slow_but_for(FAMILIES, "gpt2")
CASES += [pytest.param(family, marks=pytest.mark.sweep) for family in WITH_STATES]


@pytest.mark.parametrize("family", CASES)
def test_a_step_is_one_segment_with_nothing_of_a_layer_outside_it(family, monkeypatch, new_reports):
    settings, op = FAMILIES.get(family) or (None, WITH_STATES[family])
    graphs, lower = [], CpuLowering.lower
    monkeypatch.setattr(
        CpuLowering, "lower", lambda *given: graphs.append(given[1]) or lower(*given)
    )
    model = tiny_model(family) if settings is None else tiny(family, **settings)
    prompt = random_prompt(7)
    tokens = specfx.Speculator(model, "ngram", 2).generate([prompt], 6).tokens
    assert tokens == [plain_decoding(model, prompt, 6)]

    (report, *_), (graph, *others) = new_reports(), graphs
    assert len(others) <= (settings is None)  # for steps of one token
    assert (op in report.kernels, report.declined) == (True, ())
    # Gemma 4 prepares each layer's own embedding before the first layer.
    segments = sum(isinstance(node.target, Program) for node in graph.nodes)
    assert segments == (3 if family == "gemma4_text" else 1)
    in_layers = (node for node, layer in layers_of(graph).items() if layer is not None)
    assert [node for node in in_layers if schema_of(node) and not is_plain_view(node)] == []


def test_a_llamas_step_leaves_nothing_to_aten(new_reports):
    model, prompt = tiny(num_hidden_layers=1), random_prompt(7)
    tokens = specfx.Speculator(model).generate([prompt], 6).tokens
    assert (tokens, new_reports()[0].aten_ops) == ([plain_decoding(model, prompt, 6)], {})
