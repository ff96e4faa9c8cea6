"""Whole models with `lowering="npu"`: on one rank, sharded, and with no device at all."""

import copy
import re
import sys
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import specfx
from specfx.ir import devices
from tests.support.aten_work import declined_unexpectedly
from tests.support.cluster import on_ranks
from tests.support.devices import ops_run_by
from tests.support.models import FAMILIES, MIXTURES, noisy_copy, random_prompt, sweep_of, tiny
from tests.support.npu_graphs import (
    follow_the_tokens,
    lowered_graphs,
    run_on_meta_functions,
    runner_of,
)
from tests.support.npu_wheel import NPU_DEVICE, needs_no_npu, needs_npu, npu_group, vendor_ops

pytestmark = pytest.mark.usefixtures("no_grad")
WIDE = {"hidden_size": 1024, "head_dim": 128, "num_hidden_layers": 1, "initializer_range": 0.03}
swept = partial(pytest.param, marks=pytest.mark.sweep)


def vendor_calls(function):
    result, counts = ops_run_by(function, "npu")
    return result, {name.removeprefix("npu_") for name in counts}


@pytest.mark.parametrize("family", sweep_of([*FAMILIES, *MIXTURES], "llama", "qwen3_moe"))
def test_a_model_gives_its_own_logits(family, new_reports):
    model = tiny(family, num_hidden_layers=1).to(NPU_DEVICE)
    compiled = specfx.compile(model, lowering="npu", npu_chip="A2")
    with vendor_ops():
        for shape in ((2, 5), (3, 7)):
            ids = torch.randint(90, shape, device=NPU_DEVICE)
            result, called = vendor_calls(partial(compiled, ids, use_cache=False))
            torch.testing.assert_close(result.logits, model(ids).logits, rtol=1e-4, atol=1e-4)
    report = new_reports()[-1]
    left = {each.what for each in declined_unexpectedly(report, family)}
    assert left == {"gemma2": {"gated_mlp"}}.get(family, set())
    assert report.kernels == {op: n for op, n in report.recognised.items() if op not in left}
    assert all(f"torch.ops.npu.npu_{name}.default(" in report.code["plain"] for name in called)
    if family == "llama":
        assert called == {"rms_norm", "add_rms_norm", "rotary_mul", "swiglu"}
    if family in MIXTURES:
        assert called > {"moe_gating_top_k", "moe_init_routing_v2", "moe_token_unpermute"}


@pytest.mark.slow
def test_speculative_decoding_gives_the_references_tokens(new_reports):
    target = tiny(dtype=torch.float16, num_hidden_layers=1, head_dim=16).to(NPU_DEVICE)
    draft, prompts = noisy_copy(target), [random_prompt(9), random_prompt(4)]
    results = {}
    for lowering in ("reference", "npu"):
        speculator = specfx.Speculator(target, draft, lowering=lowering, num_draft_tokens=3)
        # A cache's memory may hold anything.
        junk = mock.patch("torch.empty", partial(filled_with_nan, torch.empty))
        with vendor_ops():
            speculator.generate(prompts, max_new_tokens=2)
            with junk:
                results[lowering] = speculator.generate(prompts, max_new_tokens=12)
    assert results["npu"].tokens == results["reference"].tokens
    for report in new_reports()[-2:]:
        assert (report.lowering, report.kernels["cached_attention"]) == ("npu", 1)


@pytest.mark.slow
@vendor_ops()
def test_a_request_with_a_nan_leaves_the_others_alone():
    target = tiny(dtype=torch.float16, num_hidden_layers=1, head_dim=16).to(NPU_DEVICE)
    runner, ids = runner_of(target), torch.tensor([1, 2, 3, 70, 4, 5, 6], device=NPU_DEVICE)

    def steps():
        with mock.patch.object(devices, "PAGED_DEVICES", (NPU_DEVICE,)):
            own = runner.new_cache([9, 200, 9])
        places = own.append([0, 1, 2], [1] * 3)
        assert (places[:, -1].tolist(), places.device.type) == ([0, 128, 384], "cpu")
        own.roll_back([0, 1, 2], [0] * 3)  # no step has filled those slots
        first = runner.run(own, [0, 1, 2], [3, 2, 2], ids, [2, 4, 6]).logits
        return torch.stack([first, runner.run(own, [0, 1, 2], [1] * 3, ids[:3], [0, 1, 2]).logits])

    clean = steps()
    target.model.embed_tokens.weight[70] = torch.nan
    spoilt = steps()
    assert torch.equal(spoilt[:, ::2], clean[:, ::2])
    assert spoilt[:, 1].isnan().all()


def filled_with_nan(empty, *args, **kwargs):
    tensor = empty(*args, **kwargs)
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def test_a_sampler_in_a_graph_gets_the_kernel_if_its_top_k_is_fixed(new_reports):
    def filtered(logits, top_k, lowering="auto"):
        return [specfx.filter_logits(logits, k, 0.8, lowering=lowering) for k in (7, top_k)]

    inputs = torch.randn(3, 50).to(NPU_DEVICE), torch.tensor([1, 0, 20]).to(NPU_DEVICE)
    with vendor_ops():
        results = specfx.compile(filtered, lowering="npu", npu_chip="A3")(*inputs)
    torch.testing.assert_close(results, filtered(*inputs, "reference"), rtol=0, atol=0)
    (report,) = new_reports()
    assert report.code["plain"].count("npu_top_k_top_p.default") == 1
    assert ["limit on top-k" in each.reason for each in report.declined] == [True]


def check_logits(runner, whole, count):
    ids = torch.tensor(random_prompt(count), device=whole.device)
    step = partial(runner.run, runner.new_cache([count]), [0], [count], ids, list(range(count)))
    result, called = vendor_calls(step)
    expected, rows = whole(ids[None], output_router_logits=True), slice(None)
    if routers := expected.get("router_logits"):  # in 16 bits a near tie may go either way
        _, last_chosen, next_best = routers[0].topk(3).values.unbind(1)
        rows = last_chosen - next_best > 0.005
        assert rows.sum() >= 0.9 * count
    torch.testing.assert_close(result.logits[rows], expected.logits[0, rows], rtol=0, atol=0.02)
    return called


@on_ranks(2)
def test_a_sequence_parallel_graph_fuses_its_matmuls_with_their_collectives():
    group = npu_group()
    whole = tiny(dtype=torch.float16, intermediate_size=512, **WIDE).to(NPU_DEVICE)
    with vendor_ops():
        sharded = specfx.shard(copy.deepcopy(whole), group)
        runner = runner_of(sharded, sequence_parallel=True, npu_chip="A2")
        for count in (1, 4, 7):
            called = check_logits(runner, whole, count)
            assert called > {"mm_reduce_scatter_base", "all_gather_base_mm"}
    report = specfx.reports()[-1]
    fused = {"linear_reduce_scatter": 2, "gather_linear": 1, "gather_gated_mlp": 1}
    assert (fused.items() <= report.kernels.items(), report.declined) == (True, ())


@on_ranks(2)
def test_ranks_that_would_fuse_differently_keep_their_all_reduce():
    group, torch_ops = npu_group(), torch.ops._c10d_functional
    make = partial(torch.ones, dtype=torch.float16, device=NPU_DEVICE)
    bias = make(8) if group.rank() == 0 else None

    def block(x, weight):
        term = torch.nn.functional.linear(x, weight, bias)
        total = torch_ops.wait_tensor(torch_ops.all_reduce(term, "sum", group.group_name))
        return torch.nn.functional.rms_norm(total, [8])

    compiled = specfx.compile(block, lowering="npu", npu_chip="A2", sequence_parallel=True)
    with vendor_ops(), pytest.warns(specfx.SpecfxWarning, match="biases or slices differ"):
        torch.testing.assert_close(compiled(make(5, 256), make(8, 256)), make(5, 8))


@on_ranks(2)
def test_a_matmul_is_not_fused_beyond_what_the_vendors_kernel_checks():
    group, torch_ops = npu_group(), torch.ops._c10d_functional
    x, wide = (torch.ones(n, 512, dtype=torch.float16, device=NPU_DEVICE) for n in (5, 8))

    def block(x, weight):
        term = torch.nn.functional.linear(x[:, : weight.shape[1]] + 0, weight)
        total = torch_ops.wait_tensor(torch_ops.all_reduce(term, "sum", group.group_name))
        return torch.nn.functional.rms_norm(total, [8])

    cases = {"must be contiguous": (wide[:, :256], "200"), "HCCL_BUFFSIZE of": (wide, "100")}
    for reason, (weight, megabytes) in cases.items():
        compiled = specfx.compile(block, lowering="npu", npu_chip="A2", sequence_parallel=True)
        with vendor_ops(), mock.patch.dict("os.environ", HCCL_BUFFSIZE=megabytes):
            torch.testing.assert_close(compiled(x, weight), x[:, :8])
        assert reason in str(specfx.reports()[-1])


@on_ranks(2, 4)
def test_tokens_go_by_mc2_while_they_fit_and_padding_is_masked():
    group = npu_group()
    lone = dist.new_group([0])  # so that the ranks are in different numbers of groups
    whole = tiny("qwen3_moe", torch.float16, **WIDE).to(NPU_DEVICE)
    # This leaves room for 18 rows on each rank.
    with vendor_ops(), mock.patch.dict("os.environ", HCCL_BUFFSIZE="11"):
        runner = runner_of(specfx.shard(copy.deepcopy(whole), group), npu_chip="A3")
        report = specfx.reports()[-1]
        beyond = report.moe_comm["all_to_all"]
        assert (report.moe_comm["mc2"], beyond % group.size()) == (1, 1)
        for count in (1, 2, 5, beyond - 1, beyond):
            called = check_logits(runner, whole, count)
            assert ("moe_distribute_combine_v2" in called) == (count < beyond)
            assert report.forward_context.moe_comm == ("mc2" if count < beyond else "all_to_all")
    assert report.kernels["mc2"] == 1
    dist.destroy_process_group(lone)


@contextmanager
def imagined_ranks(size):
    dist.init_process_group("fake", rank=0, world_size=size)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def on_meta(family, **sizes):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


LLAMA_8B = partial(on_meta, "llama", intermediate_size=14336, num_key_value_heads=8)
QWEN_30B = partial(on_meta, "qwen3_moe", head_dim=128, norm_topk_prob=True)


@pytest.mark.slow
@needs_no_npu
@pytest.mark.parametrize(
    ("make", "ranks", "expected"),
    [
        (LLAMA_8B, 1, "fused_infer_attention_score"),
        (QWEN_30B, 1, "grouped_matmul"),
        (LLAMA_8B, 8, "mm_reduce_scatter_base"),
        (QWEN_30B, 4, "moe_distribute_dispatch_v2"),
    ],
    ids=["dense", "MoE", "dense SP", "MoE SP"],
)
def test_real_sizes_run_on_the_wheels_meta_functions(make, ranks, expected, new_reports):
    """Meta tensors have no values, so this also shows that a step never waits for the device."""
    with imagined_ranks(ranks) as group, mock.patch.object(devices, "PAGED_DEVICES", ("meta",)):
        model = specfx.shard(make(), group) if ranks > 1 else make()
        graphs = lowered_graphs(model, npu_chip="A3")  # with nothing of torch_npu defined
        (report,) = new_reports()
        assert report.declined == ()
        assert any(f"torch.ops.npu.npu_{expected}." in code for code in report.code.values())
        run_on_meta_functions(graphs)
        assert all(all(follow_the_tokens(before)) for before, _ in graphs)


def test_sixteen_ranks_take_a_matmul_and_its_collective_apart(new_reports):
    with imagined_ranks(16) as group:
        model = on_meta("llama", intermediate_size=14336, num_key_value_heads=16)
        runner_of(specfx.shard(model, group), npu_chip="A3", sequence_parallel=True)
    (report,) = new_reports()
    assert report.declined
    assert all("does not take 16 ranks of the A3" in each.reason for each in report.declined)
    assert not any(re.search("base_mm|mm_reduce", code) for code in report.code.values())


@pytest.mark.parametrize(
    ("chip", "ranks", "experts", "methods"),
    [
        ("A2", 16, 32, {"mc2": 1, "all_gather": 16 * 256 + 1}),
        ("A3", 4, 30, {"all_to_all": 1}),
        swept("310P", 2, 32, {"all_gather": 1}),
        swept("A2", 4, 32, {"all_gather": 1}),
        swept("A2", 16, 400, {"all_gather": 1}),
        swept("A3", 2, 16, {"mc2": 1, "all_to_all": 2 * 512 + 1}),
        swept("A5", 4, 16, {"mc2": 1, "all_gather": 4 * 512 + 1}),
        swept("A5", 16, 16, {"mc2": 1, "all_to_all": 16 * 512 + 1}),
    ],
)
def test_the_exchange_follows_the_chip(chip, ranks, experts, methods, new_reports):
    with imagined_ranks(ranks) as group:
        block = specfx.shard(QWEN_30B(num_experts=experts), group)
        runner_of(block, npu_chip=chip)
    (report,) = new_reports()
    assert report.moe_comm == methods
    assert any(each.what == "MC2" for each in report.declined) == ("mc2" not in methods)


def test_mc2_that_was_asked_for_and_cannot_run_warns():
    with imagined_ranks(2) as group, pytest.warns(specfx.SpecfxWarning, match="MC2: .* not 512"):
        runner_of(specfx.shard(QWEN_30B(hidden_size=512), group), moe_comm="mc2")


@needs_no_npu
def test_without_torch_npu_the_error_says_so_and_nothing_imports_it():
    with pytest.raises(specfx.CompileError, match=r"needs torch_npu .* on the meta device"):
        specfx.compile(torch.nn.RMSNorm(8), lowering="npu")(torch.ones(2, 8))
    assert "torch_npu" not in sys.modules


@needs_npu
def test_a_graph_is_replayed_as_an_npu_graph(new_reports):
    model, ids = tiny(dtype=torch.float16).to("npu"), torch.randint(90, (1, 5), device="npu")
    compiled = specfx.compile(model, replay=True)
    first, *later = (compiled(ids, use_cache=False).logits for _ in range(4))
    assert all(torch.equal(first, each) for each in later)
    assert new_reports()[-1].replays == {"captured": 1, "replayed": 2}
