"""The verifier on hand-written code: each fault is planted, and refused with its line."""

import inspect

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F

import specfx
from specfx.backend import pipeline
from specfx.ir.comm import collectives
from tests.support.blocks import DECLARED, HIDDEN, Stack, assert_close, tokens, whole_and_sliced
from tests.support.cluster import on_ranks, run_on


def pad(x):
    return F.pad(x, (0, 0, 0, -x.shape[0] % dist.get_world_size()))


def scatter(x):
    return functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD)


def gather(x):
    return functional.all_gather_tensor(x, 0, dist.group.WORLD)


def bounds(x):
    rows = (x.shape[0] + dist.get_world_size() - 1) // dist.get_world_size()
    return dist.get_rank() * rows, (dist.get_rank() + 1) * rows


# All take replicated states, a replicated norm weight, and a rank's slices of an MLP.
# The line to be blamed is marked.


def founding_bug(x, scale, up, down):
    shard = functional.reduce_scatter_tensor(pad(x), "sum", 0, dist.group.WORLD)  # here
    return gather(shard * scale)[: x.shape[0]]


def all_reduce_of_replicated(x, scale, up, down):
    y = x * scale
    dist.all_reduce(y)  # here
    return y


def residual_before_the_sum(x, scale, up, down):
    y = x + x @ up @ down  # here
    dist.all_reduce(y)
    return y


def norm_of_partial(x, scale, up, down):
    return F.layer_norm((x @ up).relu() @ down, [HIDDEN])  # here


def returned_partial(x, scale, up, down):
    return (x @ up).relu() @ down  # here


def split_of_partial(x, scale, up, down):
    return specfx.split_tokens(x @ up @ down)  # here


def mean_over_a_shard(x, scale, up, down):
    shard = specfx.split_tokens(x)
    return shard - shard.mean(0)  # here


def attention_on_a_shard(x, scale, up, down):
    shard = specfx.split_tokens(x)[None, None]
    return F.scaled_dot_product_attention(shard, shard, shard)  # here


def shard_through_a_slice(x, scale, up, down):
    return specfx.split_tokens(x) @ up  # here


def shard_with_other_tokens(x, scale, up, down):
    shard = specfx.split_tokens(x)
    return shard + x[: shard.shape[0]]  # here


def padding_in_the_output(x, scale, up, down):
    return functional.all_gather_tensor(specfx.split_tokens(x), 0, dist.group.WORLD)  # here


def padded_count(x, scale, up, down):
    shard = specfx.split_tokens(x)
    return specfx.gather_tokens(shard, shard.shape[0] * dist.get_world_size())  # here


def padding_in_a_mean(x, scale, up, down):
    return gather(scatter(pad(x @ up @ down))).mean(0)  # here


def padding_in_a_cache(x, scale, up, down):
    whole, cache = gather(specfx.split_tokens(x)), torch.zeros(16, HIDDEN)
    cache[: whole.shape[0]] = whole  # here
    return cache


def split_by_a_view(x, scale, up, down):
    first, end = bounds(x)
    shard = x[first:end]  # here
    return shard.mul_(scale)


def split_into_its_input(x, scale, up, down):
    first, end = bounds(x)
    mine = x[first:end].clone()
    x[: mine.shape[0]] = mine  # here
    return x[: end - first]


def gather_of_whole(x, scale, up, down):
    return specfx.gather_tokens(x, x.shape[0])  # here


def sum_on_one_rank(x, scale, up, down):
    y = x @ up @ down
    if dist.get_rank() == 1:
        dist.all_reduce(y)  # here
    return y


def other_collective_on_one_rank(x, scale, up, down):
    y = x @ up @ down
    if dist.get_rank() == 1:
        return functional.all_reduce(y.half(), "sum", dist.group.WORLD).float()  # here
    return functional.all_reduce(y, "sum", dist.group.WORLD)


def sorted_partial(x, scale, up, down):
    return torch.einsum("tk,kh->th", x @ up, down).sort(-1).values  # here


def gathered_partial(x, scale, up, down):
    return functional.all_gather_tensor(x @ up @ down, 0, dist.group.WORLD)  # here


def replicated_beside_partial(x, scale, up, down):
    both = torch.cat([x @ up @ down, x], -1)  # here
    return functional.all_reduce(both, "sum", dist.group.WORLD)


def softmax_over_a_batch_first_shard(x, scale, up, down):
    partial = (pad(x) @ up @ down).expand(3, -1, -1)
    shard = functional.reduce_scatter_tensor(partial, "sum", 1, dist.group.WORLD)
    return shard.softmax(1)  # here


def split_by_a_reshape(x, scale, up, down):
    return x[1:].view(dist.get_world_size(), -1, HIDDEN)[dist.get_rank()]  # here


def other_length_on_each_rank(x, scale, up, down):
    y = (x @ up @ down)[: 3 + dist.get_rank()]
    return functional.all_reduce(y, "sum", dist.group.WORLD)  # here


FAULTS = {
    sorted_partial: "sort uses a partial value as whole",
    gathered_partial: "uses a partial value as whole",
    replicated_beside_partial: "adds a replicated value to a partial one",
    softmax_over_a_batch_first_shard: "mixes tokens on a shard",
    split_by_a_reshape: "split that aliases its input",
    other_length_on_each_rank: "collective sequences differ.*3 x 8.*4 x 8",
    founding_bug: "sums a replicated value.*split_tokens",
    all_reduce_of_replicated: "sums a replicated value",
    residual_before_the_sum: "adds a replicated value to a partial one.*sum first",
    norm_of_partial: "uses a partial value as whole.*sum it first",
    returned_partial: "partial value.*sum it first",
    split_of_partial: "uses a partial value as whole",
    mean_over_a_shard: "mixes tokens on a shard.*gather_tokens",
    attention_on_a_shard: "mixes tokens on a shard",
    shard_through_a_slice: "differs between ranks.*gather_tokens",
    shard_with_other_tokens: "holds other tokens.*split_tokens",
    padding_in_the_output: "padding.*real token count",
    padded_count: "padding",
    padding_in_a_mean: "padding",
    padding_in_a_cache: "padding",
    split_by_a_view: "split that aliases its input.*split_tokens",
    split_into_its_input: "split that aliases its input",
    gather_of_whole: "not a shard",
    sum_on_one_rank: "collective sequences differ.*missing on rank 0",
    other_collective_on_one_rank: "collective sequences differ.*float32.*float16",
}


def glue(x, scale, up, down):
    shard = F.rms_norm(specfx.split_tokens(x), [HIDDEN], scale)
    shard = shard + specfx.split_tokens(torch.arange(x.shape[0]))[:, None]
    return specfx.gather_tokens(shard[None].transpose(1, 2).softmax(1)[0].T, x.shape[0])


def torchs_collectives(x, scale, up, down):
    shard = scatter(pad(x @ up @ down)) + specfx.split_tokens(x)
    return (gather(shard * scale) @ up)[: x.shape[0]].cumsum(0)


def careful_split(x, scale, up, down):
    first, end = bounds(x)
    return specfx.gather_tokens(pad(x).clone()[first:end].clone() * scale, x.shape[0])


def bias_on_one_rank(x, scale, up, down):
    y = x @ up @ down + x / dist.get_world_size()
    if dist.get_rank() == 0:
        y = y + scale
    dist.all_reduce(y)
    return y


def along_features(x, scale, up, down):
    shard = torch.einsum("th,hk->tk", specfx.split_tokens(x), scale[:, None] * scale).flip(-1)
    shard[:, :4] *= shard[:, scale.argsort()[:4]]
    parts = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, shard)
    return torch.cat(parts)[: x.shape[0]]


def inputs(count=5):
    torch.manual_seed(0)
    x, scale = tokens(count), torch.randn(HIDDEN)
    torch.manual_seed(dist.get_rank() + 1)
    weights = torch.randn(HIDDEN, 6), torch.randn(6, HIDDEN)
    return x, scale, *map(torch.nn.Parameter, weights)


def blamed_line(function):
    lines, first = inspect.getsourcelines(function)
    (offset,) = (index for index, line in enumerate(lines) if line.endswith("# here\n"))
    return f"test_verify.py:{first + offset}"


@pytest.mark.parametrize("function", FAULTS)
@on_ranks(2)
def test_a_planted_fault_is_refused_on_every_rank(function):
    given = inputs()
    kept = given[0].clone()
    with pytest.raises(specfx.VerificationError, match=FAULTS[function]) as refusal:
        specfx.verify(function, *given, replicated=["x", "scale"])
    assert blamed_line(function) in str(refusal.value)
    assert torch.equal(given[0], kept)


@pytest.mark.parametrize(
    "function", [glue, torchs_collectives, careful_split, bias_on_one_rank, along_features]
)
@on_ranks(2)
def test_right_code_passes(function):
    for count in (5, 8):
        assert specfx.verify(function, *inputs(count), replicated=["x", "scale"]) is None


@on_ranks(2)
def test_padding_is_found_even_if_the_example_has_none():
    with pytest.raises(specfx.VerificationError, match="padding"):
        specfx.verify(padding_in_the_output, *inputs(8), replicated=["x"])


@on_ranks(2)
def test_declarations_are_asked_for_and_checked():
    with pytest.raises(specfx.VerificationError, match=r"replicated=\['scale'\]"):
        specfx.verify(glue, *inputs(), replicated=["x"])
    with pytest.raises(specfx.VerificationError, match="up should be replicated, but differs"):
        specfx.verify(torchs_collectives, *inputs(), replicated=["x", "scale", "up"])
    with pytest.warns(specfx.SpecfxWarning, match=r"replicated=\['x'\] shows the fault"):
        specfx.verify(lambda x: scatter(pad(x)), torch.ones(5, 2))


@on_ranks(2)
def test_code_that_one_rank_cannot_trace_is_an_error_on_all():
    def function(x):
        if dist.get_rank() == 1:
            torch._dynamo.graph_break()
        return specfx.split_tokens(x)

    with pytest.raises(specfx.CompileError, match="rank 1 got none"):
        specfx.verify(function, tokens(3), replicated=["x"])


@on_ranks(2)
def test_when_compiling_a_models_own_sum_keeps_its_meaning():
    given = inputs()
    compiled = specfx.compile(all_reduce_of_replicated, replicated=["x", "scale"])
    with pytest.warns(specfx.SpecfxWarning, match=blamed_line(all_reduce_of_replicated)):
        assert_close(compiled(*given), given[0] * given[1] * 2)


@on_ranks(2)
def test_when_compiling_other_faults_are_refused():
    with pytest.raises(specfx.VerificationError, match=blamed_line(mean_over_a_shard)):
        specfx.compile(mean_over_a_shard, replicated=["x"])(*inputs())
    with pytest.raises(specfx.VerificationError, match="collective sequences differ"):
        specfx.compile(other_collective_on_one_rank)(*inputs())
    given = inputs()
    assert_close(specfx.compile(glue, replicated=["x", "scale"])(*given), glue(*given))


@pytest.mark.parametrize("fault", ["reduce", "guard"])
@on_ranks(2)
def test_the_verifier_runs_after_the_passes(fault):
    rewrite = pipeline.sequence_parallel

    def faulty(graph, typing):
        variant, record = rewrite(graph, typing)
        (split,) = variant.graph.find_nodes(op="call_function", target=collectives.split_tokens)
        if fault == "reduce":
            split.target = collectives.reduce_scatter
        else:
            assert split.meta["val"].shape[0] > 1
        return variant, record

    _, sliced = whole_and_sliced(Stack(1))
    message = {"reduce": r"blocks.py:\d+: .*sums a replicated", "guard": "every token count"}[fault]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "sequence_parallel", faulty)
        with pytest.raises(specfx.VerificationError, match=message):
            specfx.compile(sliced, replicated=DECLARED, sp_min_tokens=64)(tokens(5))


def split_rows(rows):
    x = torch.arange(1.0, rows + 1)[:, None]
    shard = specfx.split_tokens(x, dist.group.WORLD)
    assert torch.equal(specfx.gather_tokens(shard, rows, dist.group.WORLD), x)
    values = shard.flatten().tolist()
    shard.add_(1)
    assert x.flatten().tolist() == list(range(1, rows + 1))
    return values


def test_a_split_copies_and_pads_with_zeros():
    assert run_on(2, split_rows, 5) == [[1, 2, 3], [4, 5, 0]]
    assert run_on(2, split_rows, 4) == [[1, 2], [3, 4]]
    assert run_on(2, split_rows, 1) == [[1], [0]]


@pytest.mark.sweep
def test_a_split_of_fewer_rows_than_three_ranks():
    assert run_on(3, split_rows, 2) == [[1], [2], [0]]


@on_ranks(2)
def test_a_shard_of_another_count_is_an_error():
    with pytest.raises(specfx.ArgumentError, match="9 tokens over 2 ranks has 5 rows, not 3"):
        specfx.gather_tokens(torch.zeros(3, 2), 9)


def test_without_a_process_group_the_error_says_so():
    with pytest.raises(specfx.ArgumentError, match="no process group"):
        specfx.split_tokens(torch.zeros(3, 2))
