"""The pass, on real ranks: the values are the unsharded model's, and the rewrite fired."""

import re
import tempfile
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import ProfilerActivity, profile

import specfx
import specfx.backend.compiler
from specfx.backend import compiler
from tests.support.aten_work import declined_unexpectedly
from tests.support.blocks import (
    DECLARED,
    HIDDEN,
    Mlp,
    Stack,
    WrittenNorm,
    assert_close,
    sum_functionally,
    tokens,
    whole_and_sliced,
)
from tests.support.cluster import on_ranks, shared_folder
from tests.support.models import VOCAB, tiny

forced = partial(specfx.compile, sequence_parallel=True)


def last():
    return specfx.reports()[-1]


def regions(count, gathers=None):
    return {"reduce_scatter": count, "all_gather": count if gathers is None else gathers}


@on_ranks(2, 3, 4)
def test_one_graph_serves_every_token_count():
    whole, sliced = whole_and_sliced(Stack())
    compiled, before = forced(sliced, replicated=DECLARED), len(specfx.reports())
    for count in (8, 5, 2, 3, 4, 9, 7, 64):
        x = tokens(count)
        kept = x.clone()
        assert_close(compiled(x), whole(x))
        assert torch.equal(x, kept)
    assert len(specfx.reports()) == before + 1
    assert (last().collectives, last().declined) == (regions(3), ())
    assert last().calls == {"plain": 0, "sequence_parallel": 8}


@on_ranks(3)
def test_every_batch_shape():
    whole, sliced = whole_and_sliced(Stack())
    for shape in ((1,), (0,), (3, 3), (1, 5), (5, 1), (1, 1), (2, 3, 2)):
        x = tokens(*shape)
        assert_close(forced(sliced, replicated=DECLARED)(x), whole(x))
        assert last().collectives == regions(3), shape


@on_ranks(3)
def test_it_needs_none_of_the_guards_that_some_hosts_drop():
    whole, sliced = whole_and_sliced(Stack(total=sum_functionally))
    graphs = []

    def keep(captured, inputs):
        options = {"sequence_parallel": True, "replicated": DECLARED}
        graphs.append((compiler.backend(captured, inputs, options), list(inputs)))
        return graphs[-1][0]

    x = tokens(12)
    torch._dynamo.mark_dynamic(x, 0)
    torch.compile(lambda x: sliced(x), backend=keep)(x)
    ((function, inputs),) = graphs
    for count in (1, 2, 3, 13):
        y = tokens(count)
        given = [y if i is x else count if isinstance(i, torch.SymInt) else i for i in inputs]
        assert_close(function(*given)[0], whole(y))
    assert last().calls["sequence_parallel"] == 5


class Viewed(WrittenNorm):
    def forward(self, x):
        return super().forward(x.view(-1, HIDDEN)).view(x.shape)


class Grouped(WrittenNorm):
    def forward(self, x):
        heads = x.unflatten(-1, (2, 4))
        spread = heads.var(-1, keepdim=True).sqrt() + heads.abs().amax(-1, keepdim=True)
        return (heads / spread).flatten(-2) * self.weight * 0.22


NORMS = {
    "built-in": partial(nn.RMSNorm, HIDDEN),
    "written": WrittenNorm,
    "layer": partial(nn.LayerNorm, HIDDEN),
    "epsilon": partial(WrittenNorm, 1e-8),
    "viewed": Viewed,
    "unheard-of": Grouped,
}


@pytest.mark.parametrize("norm", NORMS)
@on_ranks(2)
def test_any_norm_gives_the_same_regions(norm):
    whole, sliced = whole_and_sliced(Stack(norm=NORMS[norm]))
    x = tokens(3, 3)
    assert_close(forced(sliced, replicated=DECLARED, role="draft")(x), whole(x))
    assert (last().collectives, declined_unexpectedly(last(), norm)) == (regions(3), ())


@torch.library.custom_op("specfx_tests::stir", mutates_args=())
def stir(x: torch.Tensor) -> torch.Tensor:
    return x + x.roll(1, 0)


stir.register_fake(torch.empty_like)


@on_ranks(2)
def test_an_op_without_a_rule_is_gathered_around():
    whole, sliced = whole_and_sliced(Stack(between=lambda x: x.cummax(0).values))
    x = tokens(7)
    assert_close(forced(sliced, replicated=DECLARED)(x), whole(x))
    assert last().collectives == regions(3)
    (declined,) = last().declined
    assert "no rule for cummax" in declined.reason
    assert "test_sequence_parallel.py" in declined.source


@on_ranks(2)
def test_another_librarys_op_is_not_assumed_to_give_equal_results():
    whole, sliced = whole_and_sliced(Stack(between=lambda x: stir(x)))
    x = tokens(7)
    with pytest.warns(specfx.SpecfxWarning, match=r"replicated=\['specfx_tests::stir'\]"):
        assert_close(forced(sliced, replicated=DECLARED)(x), whole(x))
    assert last().collectives == {**regions(2), "all_reduce": 1}
    assert_close(forced(sliced, replicated=[*DECLARED, "specfx_tests::*"])(x), whole(x))
    assert last().collectives == regions(3)


@torch.library.custom_op("specfx_tests::quantised", mutates_args=())
def quantised(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ (weight * 64).round().T / 64


quantised.register_fake(lambda x, weight: x.new_empty((*x.shape[:-1], weight.shape[0])))


class Quantised(Mlp):
    def forward(self, x):
        y = quantised(quantised(x, self.up.weight).relu(), self.down.weight)
        return self.total(y) if self.is_sliced else y


@on_ranks(2)
def test_quantised_matmuls_pass_through():
    model = Stack()
    for layer in model.layers:
        layer.mlp = Quantised()
    whole, sliced = whole_and_sliced(model)
    x = tokens(5)
    assert_close(forced(sliced, replicated=DECLARED)(x), whole(x))
    assert last().collectives == regions(3)


class WithSideInputs(nn.Module):
    """Like a drafter's block: a second input for each token, positions, and a mask."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = Mlp(), Mlp(), WrittenNorm()

    def forward(self, x, hidden, positions, keep):
        x = self.first(x) + hidden + positions[:, None].sin()
        x = torch.where(keep[..., None], self.norm(x), 0.5)
        return torch.cat([self.second(x) * x, hidden], -1), x


@on_ranks(2, 4)
def test_per_token_side_inputs_are_split():
    whole, sliced = whole_and_sliced(WithSideInputs())
    compiled = forced(sliced, replicated=[*DECLARED, "hidden", "positions", "keep"])
    for batch, length in ((3, 7), (2, 3)):
        hidden = tokens(length, batch).transpose(0, 1)
        inputs = tokens(batch, length), hidden, torch.arange(length).float()
        keep = torch.rand(batch, 1) > 0.3
        for result, expected in zip(
            compiled(*inputs, keep=keep), whole(*inputs, keep), strict=True
        ):
            assert_close(result, expected, check_stride=True)
    assert last().collectives == regions(2)


@on_ranks(2)
def test_what_the_caller_can_observe_is_unchanged():
    whole, sliced = whole_and_sliced(Mlp())

    def step(mlp, x, residual):
        residual += mlp(x)
        y = residual.transpose(0, 1).contiguous().transpose(0, 1) * 2 + mlp(x)
        return y, y[..., :4], residual

    x, residual = tokens(3, 5), tokens(3, 5)
    expected = step(whole, x, residual.clone())
    results = forced(step, replicated=["x", "residual"])(sliced, x, residual)
    assert_close(results, expected, check_stride=True)
    assert results[2] is residual
    assert results[1].data_ptr() == results[0].data_ptr()
    assert last().collectives == regions(2)


@on_ranks(2)
def test_the_threshold_chooses_at_call_time():
    whole, sliced = whole_and_sliced(Stack(1))
    compiled = specfx.compile(sliced, replicated=DECLARED, sp_min_tokens=64)
    before, sharded = len(specfx.reports()), []
    for shape in ((2, 3), (7, 9), (8, 8), (5, 13), (2, 2)):
        x = tokens(*shape)
        assert_close(compiled(x), whole(x))
        sharded.append(last().calls["sequence_parallel"])
    assert sharded == [0, 0, 1, 2, 2]
    assert len(specfx.reports()) == before + 1
    assert re.search(r"from 64 tokens up: .*s\d+\*s\d+ \+ 1\)//2", str(last()))

    specfx.compile(sliced, replicated=DECLARED)(tokens(1000))
    assert last().sp_min_tokens is None
    assert "predicted to be slower at every size" in str(last())
    specfx.compile(sliced, sequence_parallel=False)(tokens(5))
    assert (last().sp_min_tokens, last().collectives) == (None, {"all_reduce": 1})


@on_ranks(2)
def test_nothing_is_assumed_replicated_and_the_report_says_what_to_declare():
    whole, sliced = whole_and_sliced(Stack())
    x, options = tokens(6), {"sequence_parallel": True}
    with pytest.warns(specfx.SpecfxWarning, match="not known to be equal"):
        assert_close(torch.compile(sliced, backend="specfx", options=options)(x), whole(x))
    assert last().collectives == {"all_reduce": 3}
    advice = "replicated=['layers.1.norm.weight', 'layers.2.norm.weight', 'norm.weight', 'x']"
    assert last().declined[0].reason.endswith(advice)

    options = {**options, "replicated": re.findall(r"'(.*?)'", advice)}
    assert_close(torch.compile(sliced, backend="specfx", options=options)(x), whole(x))
    assert last().collectives == regions(3)


@on_ranks(2)
def test_a_weight_that_differs_between_ranks_is_never_given_shards():
    whole, sliced = whole_and_sliced(Stack(1))
    sliced.norm.weight += dist.get_rank()
    x = tokens(6)
    with pytest.warns(specfx.SpecfxWarning, match=r"replicated=\['norm.weight'\]"):
        assert_close(forced(sliced, replicated=["x"])(x), sliced(x))
    with pytest.raises(specfx.VerificationError, match=r"norm\.weight should be replicated"):
        forced(sliced, replicated=DECLARED)(x)
    sliced.norm.weight.copy_(whole.norm.weight)
    assert_close(forced(sliced, replicated=DECLARED)(x), sliced(x))


@on_ranks(2)
def test_a_rank_hidden_in_a_constant_is_noticed():
    _, mlp = whole_and_sliced(Mlp())
    x, rank = tokens(5), dist.get_rank()

    def scaled_by(factor):
        return lambda x: (mlp(x) + x) * factor

    forced(scaled_by(1), replicated=["x"])(x)  # which must not vouch for the next one
    scaled = scaled_by(rank + 1)

    def own_features(x):
        return (mlp(x) + x)[:, 4 * rank : 4 * rank + 4].contiguous()

    with pytest.warns(specfx.SpecfxWarning, match="treat tokens differently: only some run mul"):
        assert_close(forced(scaled, replicated=["x"])(x), scaled(x))
    assert_close(forced(own_features, replicated=["x"])(x), own_features(x))
    assert last().calls["sequence_parallel"] == 1


@on_ranks(2)
def test_a_part_picked_by_rank_is_noticed_although_every_rank_has_every_part():
    _, mlp = whole_and_sliced(Mlp())
    x, head = tokens(5), torch.randn(6, HIDDEN)

    def with_part(index):
        def function(x, head):
            first, second = (mlp(x) + x).chunk(2, -1)
            return torch.cat([second, first], -1) @ head.chunk(2)[index].T

        return function

    def by_argument(x, factor):
        return (mlp(x) + x) * factor

    forced(with_part(0), replicated=["x", "head"])(x, head)
    own = with_part(dist.get_rank())
    with pytest.warns(specfx.SpecfxWarning, match="only some run getitem"):
        assert_close(forced(own, replicated=["x", "head"])(x, head), own(x, head))
    options = {"sequence_parallel": True, "replicated": ["x", "factor"]}
    compiled = torch.compile(by_argument, backend="specfx", dynamic=True, options=options)
    with pytest.raises(specfx.VerificationError, match="factor should be replicated"):
        compiled(x, dist.get_rank() + 100)


@on_ranks(2)
def test_a_variable_behind_a_graph_break_is_not_the_argument_of_its_name():
    _, mlp = whole_and_sliced(Mlp())

    def function(x):
        x = x * (dist.get_rank() + 1)
        torch._dynamo.graph_break()
        return (mlp(x) + x).tanh()

    x = tokens(5)
    with pytest.warns(specfx.SpecfxWarning, match=r"replicated=\['function@\d+\.x'\]"):
        assert_close(forced(function, replicated=["x"])(x), function(x))


@on_ranks(2)
def test_integer_division_never_sees_padding():
    _, mlp = whole_and_sliced(Mlp())

    def function(x, divisors):
        return (mlp(x) * 100).long() // divisors

    x, divisors = tokens(3), torch.full((3, 1), 7)
    assert_close(forced(function, replicated=["*s"])(x, divisors), function(x, divisors))
    assert "could fail on padding" in last().declined[0].reason


@pytest.mark.parametrize("lowering", ["cpu", "reference"])
@on_ranks(2)
def test_matmuls_and_their_collectives_are_ops_of_their_own(lowering):
    whole, sliced = whole_and_sliced(Stack(2))
    compiled, x = forced(sliced, replicated=DECLARED, lowering=lowering), tokens(5)
    assert_close(compiled(x), whole(x))
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        compiled(x)
    ran = {event.name for event in recording.events()}
    fused = {"specfx::linear_reduce_scatter", "specfx::gather_linear"}
    assert fused <= ran if lowering == "reference" else not fused & ran
    assert last().kernels["linear"] == 4


@on_ranks(2)
def test_a_dtensor_plan():
    whole, _ = whole_and_sliced(Stack(2))
    sharded, x = whole_and_sliced(Stack(2))[0], tokens(3, 3)
    sharded.load_state_dict(whole.state_dict())
    plan = {"layers.*.mlp.up": ColwiseParallel(), "layers.*.mlp.down": RowwiseParallel()}
    parallelize_module(sharded, init_device_mesh("cpu", (2,)), plan)
    # A placement outweighs a declaration.
    assert_close(forced(sharded, replicated=["*"])(x), whole(x))
    assert (last().collectives, last().declined) == (regions(2), ())


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.sweep)])
@on_ranks(2)
def test_transformers_own_plan_needs_no_declarations(tied):
    whole = tiny("qwen2", vocab_size=96, tie_word_embeddings=tied)
    with tempfile.TemporaryDirectory() as folder:
        whole.save_pretrained(folder)
        settings = transformers.distributed.DistributedConfig(tp_plan="auto")
        sharded = transformers.AutoModelForCausalLM.from_pretrained(
            shared_folder(folder), distributed_config=settings
        )
        dist.barrier()
    ids, options = torch.randint(96, (3, 5)), {"sequence_parallel": True}
    compiled = (
        forced(sharded) if tied else torch.compile(sharded, backend="specfx", options=options)
    )
    logits = compiled(ids, use_cache=False).logits
    assert_close(logits, whole(ids).logits)
    assert "all_reduce" not in last().collectives
    assert last().collectives["reduce_scatter"] >= 4
    assert (last().calls["sequence_parallel"], last().declined) == (1, ())


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        *(
            pytest.param(name, marks=pytest.mark.sweep)
            for name in ("gemma2", "gpt2", "gpt_neox", "granite")
        ),
    ],
)
@on_ranks(2)
def test_a_model_of_l_layers_has_2l_of_each(family):
    whole, sharded = tiny(family), specfx.shard(tiny(family), init_device_mesh("cpu", (2,)))
    ids = torch.randint(VOCAB, (3, 5))
    logits = forced(sharded)(ids, use_cache=False).logits
    assert_close(logits, whole(ids).logits)
    # One more of each for the embedding, and one more gather for the logits.
    assert (last().collectives, declined_unexpectedly(last(), family)) == (regions(5, 6), ())
