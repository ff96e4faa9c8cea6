"""A model's whole step is one call into C++."""

import pytest

import specfx
from specfx.ir.graph import is_plain_view, layers_of, schema_of
from specfx.lowering.cpu import CpuLowering
from specfx.lowering.cpu.program import Program
from tests.support.models import plain_decoding, random_prompt, slow_but_for, tiny

_GROUPED = {"num_key_value_heads": 2}
FAMILIES = {
    "gpt2": ({}, "add_layer_norm"),
    "gpt_neox": ({}, "activation"),
    "phi": ({}, "layer_norm"),
    "cohere": (_GROUPED, "interleaved_rope"),
    "glm": (_GROUPED | {"head_dim": 16}, "interleaved_rope"),
}


@pytest.mark.parametrize("family", slow_but_for(FAMILIES, "gpt2", "cohere"))
def test_a_step_is_one_segment_with_nothing_of_a_layer_outside_it(family, monkeypatch, new_reports):
    (settings, op), graphs, lower = FAMILIES[family], [], CpuLowering.lower
    monkeypatch.setattr(
        CpuLowering, "lower", lambda *given: graphs.append(given[1]) or lower(*given)
    )
    model, prompt = tiny(family, **settings), random_prompt(7)
    tokens = specfx.Speculator(model, "ngram", 2).generate([prompt], 6).tokens
    assert tokens == [plain_decoding(model, prompt, 6)]

    (report,), (graph,) = new_reports(), graphs
    assert (op in report.kernels, report.declined) == (True, ())
    assert sum(isinstance(node.target, Program) for node in graph.nodes) == 1
    in_layers = (node for node, layer in layers_of(graph).items() if layer is not None)
    assert [node for node in in_layers if schema_of(node) and not is_plain_view(node)] == []
