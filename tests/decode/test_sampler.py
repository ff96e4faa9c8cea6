"""`specfx.sample` and `specfx.filter_logits`, on the kernel and by sorting."""

import math
from functools import partial

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx

import specfx
from specfx.ir import noise
from tests.support.statistics_of import UNLIKELY, p_value

lowerings = pytest.mark.parametrize("lowering", ["cpu", "reference"])


def kept(logits, **settings):
    filtered = specfx.filter_logits(torch.as_tensor(logits)[None], **settings)[0]
    return (filtered > -math.inf).nonzero().flatten().tolist()


def counts_of(logits, draws, **settings):
    tokens = specfx.sample(logits.expand(draws, -1), **{"seed": torch.arange(draws), **settings})
    return tokens.bincount(minlength=len(logits))


def test_the_generator_gives_philoxs_published_answers():
    answers = {
        (0, 0, 0, 0, 0): (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8),
        (*[0xFFFFFFFF] * 4, -1): (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD),
    }
    for given, expected in answers.items():
        *counter, key = torch.tensor(given)
        assert tuple(map(int, noise.philox(counter, key))) == expected


@lowerings
def test_top_p_applies_to_the_survivors_of_top_k(lowering):
    logits, settings = torch.arange(4, 12) / 20, {"top_k": 4, "top_p": 0.5, "lowering": lowering}
    assert kept(logits, **settings) == [6, 7]
    expected = torch.tensor([0] * 6 + [0.4875, 0.5125])
    assert p_value(counts_of(logits, 40_000, **settings), expected) > UNLIKELY


@lowerings
def test_each_filter_at_its_edges(lowering):
    keep, logits = partial(kept, lowering=lowering), torch.tensor([0.3, 0.4, 0.3, 0]).log()
    assert keep(logits, top_k=2) == [0, 1]
    assert keep(torch.zeros(300), top_k=130) == list(range(130))
    assert keep(torch.zeros(8), top_p=0.5) == [0, 1, 2, 3]
    assert keep(torch.zeros(8), top_p=math.nextafter(0.5, 1)) == [0, 1, 2, 3, 4]
    for no_limit in (0, -1, 4, 2**30, 2**70):
        assert keep(logits, top_k=no_limit) == [0, 1, 2]
    for only_the_best in ({"top_p": 0}, {"min_p": 1}, {"temperature": 0}, {"top_k": 1}):
        assert keep(logits, **only_the_best) == [1]
    assert keep(logits, min_p=0.7) == [0, 1, 2]
    assert keep(logits, min_p=0.7, temperature=0.5) == [1]
    assert keep([0.0, -2000.0], top_p=1) == [0, 1]
    assert keep([1.0, math.inf, 2.0, math.inf], top_p=0.9) == [1, 3]
    assert keep([math.inf, 1.0, math.inf], min_p=0.01, temperature=1e308) == [0, 2]
    assert not specfx.sample(torch.randn(50, 1), -0.0, top_p=0.9, lowering=lowering).any()
    assert keep([3e38, -3e38, 2.9e38], top_p=0.9, temperature=1e-300) == [0]


@lowerings
def test_bad_rows_are_flagged_and_harm_no_others(lowering):
    logits = torch.randn(5, 300)
    logits[1], logits[2], logits[4, -1] = math.nan, -math.inf, math.nan
    settings = {"top_k": 9, "top_p": 0.9, "lowering": lowering}
    tokens = specfx.sample(logits, seed=3, **settings)
    assert tokens[[1, 2, 4]].tolist() == [-1] * 3
    assert torch.equal(tokens[[0, 3]], specfx.sample(logits[[0, 3]], seed=3, **settings))
    filtered = specfx.filter_logits(logits, **settings)
    torch.testing.assert_close(filtered[[1, 2, 4]], logits[[1, 2, 4]], equal_nan=True)
    with pytest.raises(specfx.ArgumentError, match="row 1 of the logits"):
        specfx.sample(logits, check=True, **settings)


def test_off_the_cpu_nothing_waits_for_a_value():
    """Meta tensors have none."""
    logits, top_p = torch.empty(3, 9, device="meta"), torch.empty(3, device="meta")
    assert specfx.sample(logits, top_p=top_p, seed=1).shape == (3,)
    one = torch.ones(3, device="meta")
    settings = one, one.long(), top_p, one, one.long(), one.long(), 0
    assert specfx.ir.sampling.sample(logits, *settings).dtype == torch.int64


@lowerings
def test_ids_stay_inside_the_vocabulary(lowering):
    tokens = specfx.sample(torch.randn(8, 32_000), top_p=0.9999999, lowering=lowering)
    assert ((tokens >= 0) & (tokens < 32_000)).all()
    one_hot = torch.eye(5)[1].log()
    assert counts_of(one_hot, 100, top_k=2**30, top_p=1, lowering=lowering)[1] == 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kept_set_of_two_million_nearly_equal_tokens_is_the_sorts(dtype):
    logits = (0.01 * torch.randn(2_000_000)).to(dtype)
    ranked, ids = logits.double().sort(descending=True, stable=True)
    for top_k, top_p in ((0, 0.9), (1_500_000, 0.3), (70_001, 1)):
        chances = ranked[: top_k or None].softmax(0)
        count = int((chances.cumsum(0) - chances < top_p).sum())
        assert kept(logits, top_k=top_k, top_p=top_p) == sorted(ids[:count].tolist())


SETTINGS = {"temperature": 0.7, "top_k": 12, "top_p": 0.95, "min_p": 0.05}


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_follow_the_filtered_distribution_and_a_bias_would_show(varied):
    logits, draws = torch.randn(20), 200_000
    expected = (specfx.filter_logits(logits[None], **SETTINGS)[0] / 0.7).softmax(0)
    assert 5 < (expected > 0).sum() < 12
    which = {"seed": 5, varied: torch.arange(draws)}
    assert p_value(counts_of(logits, draws, **SETTINGS, **which), expected) > UNLIKELY
    logits[expected.argmax()] += 0.03
    assert p_value(counts_of(logits, draws, **SETTINGS, **which), expected) < UNLIKELY


def test_streams_and_positions_are_independent():
    logits, seeds = torch.zeros(50_000, 4), torch.arange(50_000)
    first = specfx.sample(logits, seed=seeds)
    for other in ({"stream": 1}, {"position": 1}, {"position": 2**32}, {"seed": seeds + 2**32}):
        pairs = 4 * first + specfx.sample(logits, **{"seed": seeds, **other})
        assert p_value(pairs.bincount(), torch.full((16,), 1 / 16)) > UNLIKELY


@pytest.mark.slow
def test_rare_tokens_are_drawn_as_often_as_they_should_be():
    logits = torch.zeros(129_280)
    logits[7] = 18
    tail = 100_000 - counts_of(logits, 100_000)[7]
    assert abs(tail - 197) < 3 * 14


def test_a_seeded_row_does_not_depend_on_its_batch_or_much_on_its_logits():
    logits, seeds = 2 * torch.randn(2000, 500), torch.arange(2000)
    tokens = specfx.sample(logits, top_p=0.9, seed=seeds)
    assert torch.equal(specfx.sample(logits.flip(0), top_p=0.9, seed=seeds.flip(0)), tokens.flip(0))
    assert specfx.sample(logits[4:5], top_p=0.9, seed=4) == tokens[4]
    nudged = specfx.sample(logits + 0.005 * torch.randn_like(logits), top_p=0.9, seed=seeds)
    assert (nudged != tokens).float().mean() < 0.01


def test_without_a_seed_rows_differ_and_torchs_generator_decides():
    results = []
    for _ in range(2):
        torch.manual_seed(9)
        results.append(specfx.sample(torch.zeros(20, 1000)).tolist())
    assert results[0] == results[1]
    assert len(set(results[0])) > 15


def test_settings_for_each_row_and_other_kinds_of_logits():
    logits = torch.tensor([[1.0, 2, 4, 3]] * 3, requires_grad=True)
    filtered = specfx.filter_logits(logits, [1, 0, 0], torch.tensor([1, 0.8, 1]), (0, 0, 0.1))
    assert filtered.isfinite().sum(1).tolist() == [1, 2, 3]
    assert specfx.sample(logits, 0, seed=2**64 - 1).tolist() == [2, 2, 2]
    assert specfx.sample(logits[:0]).shape == (0,)
    narrow = logits.detach().to(torch.float8_e5m2)
    assert specfx.filter_logits(narrow, 1)[0].tolist() == [-math.inf, -math.inf, 4, -math.inf]
    assert specfx.sample(narrow.to(torch.float8_e4m3fn), top_k=1).tolist() == [2, 2, 2]


BAD = {
    "temperature must be finite": [
        {"temperature": t} for t in (-1, math.nan, torch.tensor(math.inf))
    ],
    "top_k must be": [{"top_k": k} for k in (-2, 1.5, True, torch.tensor([1, -2]))],
    "top_k cannot be a tensor of torch.float32": [{"top_k": torch.ones(2)}],
    "top_p must be from 0 to 1": [
        {"top_p": p} for p in (1.1, "0.5", None, torch.tensor([1, -0.1]))
    ],
    "min_p must be from 0 to 1": [{"min_p": [0, 2]}, {"min_p": torch.tensor(math.nan)}],
    "one for each of the 2 rows": [{"top_p": [1, 1, 1]}, {"seed": torch.ones(2, 1).long()}],
    "seed must be": [{"seed": 2**64}, {"seed": 0.5}],
    "position must be": [{"position": -1}],
    "stream must be": [{"stream": -1}],
    "floating-point tensor": [{"logits": [[1.0]]}, {"logits": torch.ones(2, 3).long()}],
    r"\[rows, vocabulary\]": [{"logits": torch.ones(3)}, {"logits": torch.ones(2, 0)}],
    "lowering cannot be": [{"lowering": "sort"}],
}


@lowerings
@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_raise(message, lowering):
    for arguments in BAD[message]:
        with pytest.raises(specfx.ArgumentError, match=message):
            specfx.sample(**{"logits": torch.ones(2, 3), "lowering": lowering, **arguments})


@pytest.mark.usefixtures("no_grad")
def test_in_a_compiled_graph_it_is_one_op_with_a_kernel(new_reports):
    def step(logits, seed, top_p):
        filtered = specfx.filter_logits(logits * 2, top_k=9)
        return specfx.sample(filtered, 0.8, top_p=top_p, seed=seed, position=3)

    compiled = torch.compile(step, backend="specfx", fullgraph=True, dynamic=True)
    for rows, top_p in ((3, 0.9), (5, 0.8), (4, 0.35)):
        inputs = torch.randn(rows, 200), torch.arange(rows), top_p
        assert torch.equal(compiled(*inputs), step(*inputs))
    assert [report.kernels for report in new_reports()] == [{"filter_logits": 1, "sample": 1}]


def test_wrapped_tensors_tracers_and_other_backends_reach_the_kernel_too():
    def step(logits):
        return specfx.sample(logits, top_p=0.9, seed=1)

    logits = torch.randn(3, 200)
    expected, traced = step(logits), make_fx(step)(torch.randn(3, 200))
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    compiled(logits)
    with torch.profiler.profile() as recording:
        results = traced(logits), compiled(logits), step(AsyncCollectiveTensor(logits))
    assert [result.tolist() for result in results] == [expected.tolist()] * 3
    assert "aten::sort" not in {event.name for event in recording.events()}
