"""Steps replayed as CUDA graphs, and what keeps a graph from being one."""

import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import specfx
from specfx.backend.replay import obstacle_to_replay
from specfx.ir import ops
from specfx.ir.comm import collectives, expert_exchange
from specfx.ir.comm.groups import Group
from tests.support.devices import needs_gpu
from tests.support.heads import DFlash, Eagle3, checking_every_round
from tests.support.models import noisy_copy, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")
aten = torch.ops.aten


@torch.library.custom_op("specfx_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


counted.register_fake(torch.empty_like)


def experts(x):
    ids, stacked = x.long(), aten.unsqueeze(x, 0)
    return ops.moe_experts(x, x, ids, torch.cat([stacked] * 2, 1), stacked, "silu", 0, 1)


OBSTACLES = {
    "masked_select waits for the device": lambda x: torch.masked_select(x, x > 0),
    "moe_experts waits for the device": experts,
    "_to_copy is not on the accelerator": torch.Tensor.cpu,
    "specfx_tests::counted may do work on the host": counted,
    "a result shares memory with an input or another result": torch.t,
    None: lambda x: torch.t(x + 1),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_needs_the_host_is_found_in_the_graph(reason):
    with FakeTensorMode(shape_env=ShapeEnv()):
        graph = make_fx(lambda x: OBSTACLES[reason](x))(torch.empty(4, 4, device="cuda")).graph
    assert getattr(obstacle_to_replay(graph), "reason", None) == reason


@pytest.mark.parametrize(
    ("backend", "is_a_step", "reason"),
    [
        ("cuda:nccl", True, None),
        ("cuda:nccl", False, "all_reduce is a collective"),
        ("cpu:gloo,cuda:gloo", True, "all_reduce is a collective that needs the host"),
    ],
)
def test_only_a_steps_collectives_are_replayed(backend, is_a_step, reason):
    with FakeTensorMode(), mock.patch.object(Group, "backend", backend):
        graph = make_fx(lambda x: collectives.all_reduce(x, "0"))(
            torch.empty(4, device="cuda")
        ).graph
        assert getattr(obstacle_to_replay(graph, is_a_step), "reason", None) == reason


@pytest.mark.parametrize("fixed_up_to", [0, 512])
def test_an_all_to_all_is_replayed_if_it_needs_no_counts(fixed_up_to):
    def there_and_back(x, ids):
        x, _, _, *way = expert_exchange.dispatch_tokens(x, x, ids, 8, 4, fixed_up_to, "0")
        return expert_exchange.combine_tokens(x, *way, 8, fixed_up_to, "0")

    with FakeTensorMode(), mock.patch.multiple(Group, backend="cuda:nccl", size=2):
        x = torch.empty(4, 2, device="cuda")
        graph = make_fx(there_and_back)(x, x.long()).graph
        assert (obstacle_to_replay(graph, is_a_step=True) is None) == bool(fixed_up_to)


def test_on_a_cpu_the_mode_is_declined_aloud_and_other_modes_are_refused():
    x = torch.randn(3)
    with pytest.warns(specfx.SpecfxWarning, match="CUDA graphs: the graph does not run on a GPU"):
        result = torch.compile(lambda x: x + 1, backend="specfx", mode="reduce-overhead")(x)
    assert torch.equal(result, x + 1)
    with pytest.raises(Exception, match="no mode 'max-autotune'"):
        torch.compile(lambda x: x + 2, backend="specfx", mode="max-autotune")(x)


@needs_gpu
def test_reduce_overhead_follows_inputs_weights_and_writes_and_keeps_old_results(new_reports):
    block = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 64)).cuda()

    def step(x, total):
        total += x.sum()
        return block(x).T[3:]

    compiled = torch.compile(step, backend="specfx", mode="reduce-overhead", dynamic=True)
    ours, theirs, results = torch.zeros(1).cuda(), torch.zeros(1).cuda(), []
    for call, rows in enumerate([5, 5, 5, 70, 70, 70, 5, 5, 5, 5]):
        block[0].weight.mul_(1.1)
        if call == 7:
            block[1].weight.data = torch.randn_like(block[1].weight) / 8
        x = torch.randn(rows, 80).cuda()[:, 8:72]
        results.append((compiled(x, ours), step(x, theirs)))
    torch.testing.assert_close(*zip(*results, (ours, theirs), strict=True))
    assert [report.replays for report in new_reports()] == [{"captured": 3, "replayed": 4}]


PROMPTS = [random_prompt(9), random_prompt(3), random_prompt(20)]


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_speculator_replays_its_steps_until_a_weight_moves(family, new_reports):
    target = tiny(family).cuda()
    speculator = specfx.Speculator(target, noisy_copy(target), 3)
    plain = specfx.Speculator(target, eager=True)

    def captures():
        assert speculator.generate(PROMPTS, 30).tokens == plain.generate(PROMPTS, 30).tokens
        return [report.replays["captured"] for report in new_reports()]

    assert all(first := captures())
    assert captures() == first
    assert all(report.replays["replayed"] > 10 for report in new_reports())
    old = target.lm_head.weight.data
    target.lm_head.weight.data = old.roll(1, 0)
    assert captures()[0] > first[0]


@needs_gpu
@pytest.mark.parametrize("kind", [Eagle3, DFlash])
def test_a_head_is_replayed_and_drafts_as_on_a_cpu(kind, tmp_path, new_reports):
    target, head = tiny(), kind("speculators").reduce_vocabulary(range(0, 97, 2))
    speculator = specfx.Speculator(tiny().cuda(), head.save(tmp_path), 3)
    rounds = checking_every_round(speculator, head, target)
    by_steps = speculator.generate(PROMPTS, 12, logprobs=1)
    assert len(rounds) > 5
    whole = speculator.generate(PROMPTS, 12)
    assert whole.stats.num_accepted_by_position == by_steps.stats.num_accepted_by_position
    assert all(r.lowering == "triton" and r.replays["replayed"] > 3 for r in new_reports())


@needs_gpu
@pytest.mark.parametrize("acceptance", ["match", "rejection", "block"])
@pytest.mark.parametrize("draft", ["model", "ngram"])
def test_a_round_waits_for_the_device_once(acceptance, draft):
    target = tiny(num_hidden_layers=1).cuda()
    draft = noisy_copy(target) if draft == "model" else draft
    speculator = specfx.Speculator(target, draft, 3, acceptance=acceptance)
    settings = {"temperature": [0, 0.8, 1], "top_k": 9, "top_p": 0.9, "seed": 1}
    settings |= {"repetition_penalty": [1, 1, 1.2], "logit_bias": {3: 1.0}}
    first = speculator.generate(PROMPTS, 30, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = speculator.generate(PROMPTS, 30, **settings)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]
    assert result.tokens == first.tokens
    # Also once after the prompts, and for two checksums of the weights before them.
    assert len(waits) == result.stats.num_rounds + 3, Counter(waits)
