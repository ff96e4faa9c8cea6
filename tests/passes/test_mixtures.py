"""A mixture's routing and experts become ops, and a graph is MoE by what it computes."""

from functools import partial

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  (defines the grouped matmul)

import specfx
from specfx.cli.bench.reading import weights_used
from specfx.lowering.cpu.program import Program
from tests.support.aten_work import declined_unexpectedly
from tests.support.models import MIXTURES, VOCAB, plain_decoding, random_prompt, sweep_of, tiny
from tests.support.routers import HIDDEN, TOP_K, Mixture, TreeDrafter, all_of_them, grouped, swiglu

pytestmark = pytest.mark.usefixtures("no_grad")


def compile_and_compare(function, *inputs, lowering="cpu", **tolerance):
    torch._dynamo.reset()
    options = {"lowering": lowering}
    compiled = torch.compile(function, backend="specfx", options=options, fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), function(*inputs), **tolerance)
    return specfx.reports()[-1]


def moe_ops(counts):
    return {name for name in counts if name.startswith("moe")}


@pytest.mark.parametrize("family", MIXTURES)
def test_a_family_in_bfloat16_is_recognised_without_changing_a_bit(family):
    model, ids = tiny(family, torch.bfloat16, num_hidden_layers=1), torch.randint(VOCAB, (2, 9))
    report = compile_and_compare(lambda: model(ids).logits, lowering="reference", rtol=0, atol=0)
    assert (report.recognised["moe_route"], report.recognised["moe_experts"]) == (1, 1)
    assert report.is_moe
    assert not declined_unexpectedly(report, family)
    assert not {"topk", "sort", "histc", "_grouped_mm"} & report.aten_ops.keys()


@pytest.mark.parametrize("family", sweep_of(MIXTURES, "granitemoe"))
def test_a_family_decodes_as_transformers_does_from_one_graph(family, new_reports):
    model, prompts = tiny(family), [random_prompt(1), random_prompt(9) * 3]
    out = specfx.Speculator(model, "ngram", 3).generate(prompts, 12)
    assert out.tokens == [plain_decoding(model, prompt, 12) for prompt in prompts]
    (report,) = new_reports()
    assert (report.kernels["moe_route"], report.kernels["moe_experts"]) == (2, 2)
    assert not declined_unexpectedly(report, family)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_a_speculator_takes_experts_that_do_not_trace_or_do_not_run(implementation, new_reports):
    settings = {"dtype": torch.float64, "num_hidden_layers": 1}
    model, prompt = tiny("mixtral", **settings, experts_implementation=implementation), [1, 2, 3]
    (tokens,) = specfx.Speculator(model, "ngram", 3).generate([prompt], 8).tokens
    oracle = tiny("mixtral", **settings, experts_implementation="eager")
    assert tokens == plain_decoding(oracle, prompt, 8)
    assert new_reports()[0].recognised["moe_experts"] == 1
    assert model.config._experts_implementation == implementation


def block_of(family, dtype=torch.float32, **settings):
    layer = tiny(family, dtype, num_hidden_layers=1, **settings).model.layers[0]
    return getattr(layer, "mlp", None) or layer.block_sparse_moe


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "granitemoe", "deepseek_v3"])
def test_routing_and_experts_run_in_one_native_call(family, implementation, monkeypatch):
    calls, run = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *args: calls.append(1) or run(*args))
    block = block_of(family, experts_implementation=implementation, hidden_act="gelu")
    report = compile_and_compare(block, torch.randn(2, 5, 48), rtol=1e-4, atol=1e-4)
    assert moe_ops(report.kernels) == {"moe_route", "moe_experts"}
    assert len(calls) == 1


def test_float64_runs_the_references_and_says_so():
    x = torch.randn(1, 5, 48, dtype=torch.float64)
    block = block_of("mixtral", torch.float64, experts_implementation="batched_mm")
    report = compile_and_compare(block, x, rtol=1e-12, atol=1e-12)
    assert moe_ops(report.recognised) == {"moe_route", "moe_experts"}
    assert "no kernel for torch.float64" in str(report)


def biased_sigmoid(logits):
    scores = logits.sigmoid()
    ids = (scores + torch.linspace(0, 0.3, 4)).topk(TOP_K).indices
    return scores.gather(-1, ids), ids


def softmax_over_tokens(logits):
    return logits.softmax(0).topk(TOP_K)


def worst_experts(logits):
    return logits.softmax(-1).topk(TOP_K, largest=False)


def weights_of_other_scores(logits):
    ids = logits.softmax(-1).topk(TOP_K).indices
    return logits.sigmoid().gather(-1, ids), ids


BOTH, EXPERTS_ONLY = {"moe_route", "moe_experts"}, {"moe_experts"}
SPELLINGS = {
    "masked and inverted": (partial(Mixture, grouped), BOTH),
    "a biased sigmoid": (partial(Mixture, grouped, biased_sigmoid), BOTH),
    "softmax over tokens": (partial(Mixture, grouped, softmax_over_tokens), EXPERTS_ONLY),
    "the worst experts": (partial(Mixture, grouped, worst_experts), EXPERTS_ONLY),
    "weights of other scores": (partial(Mixture, grouped, weights_of_other_scores), EXPERTS_ONLY),
    "up before gate": (
        partial(Mixture, partial(grouped, gating=lambda p: swiglu(p.flip(-1)))),
        set(),
    ),
    "other bins": (partial(Mixture, partial(grouped, bins=8)), set()),
    "another order back": (partial(Mixture, partial(grouped, undo=lambda o: o.flip(0))), set()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_rewritten_and_a_near_miss_reported(spelling):
    make, expected = SPELLINGS[spelling]
    report = compile_and_compare(make(), torch.randn(7, HIDDEN))
    assert moe_ops(report.kernels) == expected
    assert report.is_moe
    missed = {item.what for item in report.declined if "near miss" in item.reason}
    assert missed == (BOTH - expected if expected else EXPERTS_ONLY)


def test_an_unsorted_top_k_keeps_its_values_paired_with_its_ids():
    block = block_of("mixtral", num_experts_per_tok=5)

    def routed(x):
        best, ids = (
            torch.nn.functional.linear(x, block.gate.weight).softmax(-1).topk(5, sorted=False)
        )
        return block.experts(x, ids, best + best / best.sum(-1, keepdim=True))

    report = compile_and_compare(routed, torch.randn(9, 48), rtol=1e-4, atol=1e-4)
    assert moe_ops(report.kernels) == BOTH


def test_a_graph_is_moe_by_what_it_computes():
    x = torch.randn(7, HIDDEN)
    unrecognised = compile_and_compare(Mixture(all_of_them), x)
    assert unrecognised.is_moe
    assert not moe_ops(unrecognised.recognised)
    drafter = compile_and_compare(TreeDrafter(), x)
    assert not drafter.is_moe
    assert drafter.declined == ()

    # A mixture's config, and not one expert.
    model, ids = tiny("qwen3_moe", num_hidden_layers=1, mlp_only_layers=[0]), torch.tensor([[1, 2]])
    assert not compile_and_compare(lambda: model(ids).logits, rtol=1e-4, atol=1e-4).is_moe


def test_the_benchmark_reads_the_chosen_experts_and_no_others():
    model = tiny("mixtral", num_hidden_layers=1)
    experts = sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name)
    others = sum(p.nbytes for p in model.parameters()) - model.model.embed_tokens.weight.nbytes
    used = sum(tensor.nbytes for tensor in weights_used(model, [1, 2, 3], [4]))
    assert used == others - experts * 6 // 8
