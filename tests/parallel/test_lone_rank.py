"""Whatever one rank does alone, every rank gets the right result or an error, and can go on."""

import asyncio
import copy
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import specfx
from specfx.ir.comm import collectives
from specfx.ir.comm.channel import Channel, channel_of
from specfx.parallel.digests import digest_of
from tests.support.blocks import DECLARED, Stack, assert_close, tokens, whole_and_sliced
from tests.support.cluster import on_ranks
from tests.support.models import VOCAB, noisy_copy, plain_decoding, random_prompt
from tests.support.ranks import fails_with, raising, sharded, small, world

PROMPT = random_prompt(6)


@on_ranks(2, 3)
def test_a_collective_says_what_differed_and_the_next_one_works():
    name, is_odd = world().name, dist.get_rank() == 1
    rows = torch.ones(4, 2)
    for own, said in [
        (torch.ones(5, 2), "an all-reduce of 5 x 2 float32"),
        (torch.ones(2, 4), "an all-reduce of 2 x 4 float32"),
        (rows.int(), "an all-reduce of 4 x 2 int32"),
        (torch.ones(0, 2), "an all-reduce of 0 x 2 float32"),
        (torch.ones(400_000, 2), "an all-reduce of 400000 x 2 float32"),
        (None, "a reduce-scatter of 4 x 2 float32"),
    ]:
        call = partial(collectives.all_reduce, own if is_odd else rows)
        if is_odd and own is None:
            call = partial(collectives.reduce_scatter, rows, 1)
        with pytest.raises(specfx.RankError, match=f"of 4 x 2 float32, and rank 1 to {said}"):
            call(name)
        for each in (rows, torch.ones(500_001, 2)):
            assert torch.equal(collectives.all_reduce(each, name), each * dist.get_world_size())


@on_ranks(2)
def test_where_frames_have_one_size_all_data_follows_them():
    with mock.patch("specfx.ir.comm.gloo._INLINE_BYTES", 0):
        channel, rank = Channel(world()), dist.get_rank()
        assert channel.all_gather_object("x" * (1 + 99 * rank), "a test") == ["x", "x" * 100]
    with pytest.raises(specfx.RankError, match="rank 0 came to 0, and rank 1 to 1"):
        channel.all_gather_object(rank, str(rank))
    assert channel.all_gather_object(rank, "a test") == [0, 1]


@pytest.mark.parametrize("size_of_data", [8, 1 << 20])
@on_ranks(2)
def test_an_interrupt_while_a_rank_waits_loses_no_message(size_of_data):
    channel, rank = channel_of(world()), dist.get_rank()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    dist.barrier()
    with fails_with(KeyboardInterrupt, on=0), channel.call():
        if rank:
            time.sleep(0.5)
        else:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        for _ in range(2):
            channel.all_gather_object(bytes(size_of_data), "a test")
    signal.signal(signal.SIGALRM, before)
    assert channel.all_gather_object(rank, "a test") == [0, 1]


@on_ranks(2)
def test_a_sharded_model_refuses_inputs_that_differ():
    model, whole, rank = sharded(), small(), dist.get_rank()
    ids = torch.tensor([PROMPT])
    cache = model(ids).past_key_values
    for named, arguments in {
        "3 x 48 float32, and rank 1 to an all-reduce of 5 x 48": {
            "input_ids": ids[:, : 3 + 2 * rank]
        },
        "same input_ids, but rank 0 has 1 x 6 int64": {"input_ids": (ids + rank) % VOCAB},
        "position_ids": {"input_ids": ids, "position_ids": torch.arange(6)[None] * (1 + rank)},
        "attention_mask": {"input_ids": ids, "attention_mask": (torch.arange(6) >= rank)[None]},
        "inputs_embeds": {"inputs_embeds": whole.model.embed_tokens(ids) + rank},
        "same cache, but rank 0 has 0 tokens": {
            "input_ids": ids,
            "past_key_values": cache if rank else None,
        },
    }.items():
        with pytest.raises(specfx.RankError, match=named):
            model(**arguments)
        assert_close(model(ids).logits, whole(ids).logits)
    for part in (model.model, model.forward, model.model.embed_tokens):
        with pytest.raises(specfx.RankError, match=r"the same .*ids"):
            part((ids + rank) % VOCAB)

    other = specfx.shard(noisy_copy(whole), dist.group.WORLD)
    with pytest.raises(specfx.RankError, match="the same model"):
        [model, other][rank](ids)
    model.model.norm.weight[3] += rank
    with pytest.raises(specfx.RankError, match=r"the same model\.norm\.weight"):
        model(ids)


@on_ranks(2)
def test_a_sharded_model_fails_on_all_ranks_that_still_need_the_one():
    model, ids, rank = sharded(), torch.tensor([PROMPT]), dist.get_rank()
    right, layer = small()(ids).logits, model.model.layers[0]
    for error, module in ((KeyboardInterrupt, layer.input_layernorm), (MemoryError, layer)):
        with raising(error, module, on=1), fails_with(error, on=1):
            model(ids)
        dist.barrier()  # which nobody would reach if the others had to wait for another call
        assert_close(model(ids).logits, right)
    with fails_with(IndexError, on=1):
        model(ids + VOCAB * rank)

    # After the last collective, the other rank has its result, and hears nothing.
    for next_call_fails in (False, True):
        with (
            raising(MemoryError, model, on=1),
            pytest.raises(MemoryError) if rank else nullcontext(),
        ):
            assert_close(model(ids).logits, right)
        if next_call_fails:
            with fails_with(IndexError, on=0):
                model(ids + VOCAB * (1 - rank))
        assert_close(model(ids).logits, right)


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_mixture_runs_plain_when_one_rank_turns_eager():
    whole, model, ids = small("mixtral"), sharded("mixtral"), torch.tensor([PROMPT])
    compiled, rank = specfx.compile(model, sp_min_tokens=1), dist.get_rank()
    right = whole(ids).logits
    assert_close(compiled(ids, use_cache=False).logits, right)
    report = specfx.reports()[-1]
    with torch.set_grad_enabled(rank == 1), mock.patch("warnings.warn"):
        assert_close(compiled(ids, use_cache=False).logits, right)
    assert_close([compiled, model][rank](ids, use_cache=False).logits, right)
    assert_close(compiled(ids, use_cache=False).logits, right)
    assert report.calls == {"plain": [2, 0][rank], "sequence_parallel": 2}
    for own in (ids[:, : 3 + 2 * rank], (ids + rank) % VOCAB):
        with pytest.raises(specfx.RankError, match=r"the same .*input_ids|of 3 x 48 .* of 5 x 48"):
            compiled(own, use_cache=False)


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_function_compares_the_ids_that_it_hands_to_a_sharded_model():
    model, ids = sharded(), torch.tensor([PROMPT])
    compiled = specfx.compile(lambda text: model(text[:, 1:], use_cache=False).logits)
    assert_close(compiled(ids), small()(ids[:, 1:]).logits)
    with pytest.raises(specfx.RankError, match="the same argument text"):
        compiled((ids + dist.get_rank()) % VOCAB)


@pytest.mark.slow
@on_ranks(2)
def test_a_first_call_that_would_shard_tokens_meets_a_rank_that_never_compiles():
    model, ids = sharded(), torch.tensor([PROMPT])
    own = model if dist.get_rank() else specfx.compile(model, sequence_parallel=True)
    said = pytest.warns(specfx.SpecfxWarning, match="rank 1 runs this code without specfx")
    with (
        mock.patch("specfx.parallel.ledger._PATIENCE", 0.1),
        [said, nullcontext()][dist.get_rank()],
    ):
        assert_close(own(ids, use_cache=False).logits, small()(ids).logits)


@pytest.mark.slow
@on_ranks(2)
def test_what_is_declared_replicated_is_compared_bit_for_bit_and_in_every_call():
    whole, sliced = whole_and_sliced(Stack(1))
    x, rank = tokens(5), dist.get_rank()
    compiled = specfx.compile(sliced, sequence_parallel=True, replicated=DECLARED)
    assert_close(compiled(x), whole(x))
    with pytest.raises(specfx.RankError, match="the same x, which should be replicated"):
        compiled(x + rank)
    assert_close(compiled(x), whole(x))
    with pytest.raises(specfx.RankError, match=r"of 5 x 8 .* of 3 x 8"):
        compiled(x[: 5 - 2 * rank].clone())

    def scaled(x, weight):
        dist.all_reduce(x := x.clone())
        return x * weight

    given = torch.ones(4, 576).bfloat16(), torch.full((576,), 1.0 + rank).bfloat16()
    with pytest.raises(specfx.VerificationError, match="weight should be replicated"):
        specfx.verify(scaled, *given, replicated=["weight"])
    with pytest.raises(specfx.VerificationError, match="weight should be replicated"):
        specfx.compile(scaled, sequence_parallel=True, replicated=["weight"])(*given)


def test_a_digest_shows_one_bit_and_no_strides():
    x = torch.randn(2100, 2100).bfloat16()
    changed = x.clone()
    changed.view(torch.int16)[-1, -1] ^= 1
    assert digest_of(x) == digest_of(x.T.contiguous().T) != digest_of(changed)


@on_ranks(2, 4)
def test_a_speculator_works_again_after_any_exception_at_any_point():
    target = small()
    right, draft = [plain_decoding(target, PROMPT, 8)], noisy_copy(target)
    speculator = specfx.Speculator(target, draft, 2, mesh=dist.group.WORLD, eager=True)

    def cancel(_):
        if dist.get_rank() == 0:
            raise asyncio.CancelledError

    with fails_with(asyncio.CancelledError, on=0):
        speculator.generate([PROMPT], 8, on_chunk=cancel)
    assert speculator.generate([PROMPT], 8).tokens == right
    for error, module, on, after in [
        (KeyboardInterrupt, target.model.embed_tokens, 1, 0),
        (SystemExit, target.model.layers[0].mlp.up_proj, 0, 1),
        (MemoryError, target.lm_head, 1, 2),
        (RuntimeError, draft.model.layers[0], 1, 1),
    ]:
        with raising(error, module, on, after), fails_with(error, on):
            speculator.generate([PROMPT], 8)
        assert speculator.generate([PROMPT], 8).tokens == right

    speculator.forget()  # so that the next call needs a new cache
    no_memory = mock.patch("specfx.decode.steps.compiled_model.BatchCache", side_effect=MemoryError)
    with no_memory, pytest.raises(MemoryError):
        speculator.generate([PROMPT], 8)
    with no_memory if dist.get_rank() == 1 else nullcontext(), fails_with(MemoryError, on=1):
        speculator.generate([PROMPT], 8)
    assert speculator.generate([PROMPT], 8).tokens == right


@pytest.mark.slow
@on_ranks(2)
def test_an_interrupt_while_one_rank_compiles_ends_the_others_wait():
    speculator = specfx.Speculator(small(), mesh=dist.group.WORLD)
    interrupt = mock.patch(
        "specfx.decode.steps.compiled_model.BatchCache", side_effect=KeyboardInterrupt
    )
    with interrupt if dist.get_rank() else nullcontext(), fails_with(KeyboardInterrupt, on=1):
        speculator.warm_up()
    assert speculator.generate([PROMPT], 4).tokens == [plain_decoding(small(), PROMPT, 4)]


@pytest.mark.sweep
@pytest.mark.parametrize("keeps", [[], {}], ids=["at once", "at the recompile limit"])
@on_ranks(2)
def test_one_rank_of_a_speculator_may_turn_eager(keeps):
    def log(*_):
        keeps.append(1) if isinstance(keeps, list) else keeps.update({len(keeps): 1})

    target = small()
    if dist.get_rank() == 1:
        target.model.norm.register_forward_hook(log)
    speculator = specfx.Speculator(target, mesh=dist.group.WORLD, sequence_parallel=True)
    with torch._dynamo.config.patch(recompile_limit=2), mock.patch("warnings.warn"):
        for _ in range(2):
            assert speculator.generate([PROMPT], 6).tokens == [plain_decoding(small(), PROMPT, 6)]
    assert (specfx.reports()[-1].lowering == "eager") == (dist.get_rank() == 1)


@on_ranks(2)
def test_a_rank_without_dynamo_makes_all_eager():
    with torch._dynamo.config.patch(disable=dist.get_rank() == 1):
        result = specfx.Speculator(small(), mesh=dist.group.WORLD).generate([PROMPT], 3)
    assert result.tokens == [plain_decoding(small(), PROMPT, 3)]


@pytest.mark.sweep
@on_ranks(2)
def test_torch_compile_takes_a_sharded_model_as_one_graph_and_compares_its_inputs():
    model, ids, before = sharded(), torch.tensor([PROMPT]), len(specfx.reports())
    compiled = torch.compile(model, backend="specfx", options={"sequence_parallel": True})
    assert_close(compiled(ids, use_cache=False).logits, small()(ids).logits)
    (report,) = specfx.reports()[before:]
    assert report.calls == {"plain": 0, "sequence_parallel": 1}
    with pytest.raises(specfx.RankError, match="the same input_ids"):
        compiled((ids + dist.get_rank()) % VOCAB, use_cache=False)
    assert_close(compiled(ids, use_cache=False).logits, small()(ids).logits)


@on_ranks(2)
def test_two_speculators_and_their_threads_share_a_group():
    models, rank = [small(), noisy_copy(small(), 0.5)], dist.get_rank()
    right = [[plain_decoding(model, PROMPT, 6)] for model in models]
    assert right[0] != right[1]
    both = [specfx.Speculator(each, mesh=dist.group.WORLD, eager=True) for each in models]
    with pytest.raises(specfx.RankError, match="the same Speculator"):
        both[rank].generate([PROMPT], 6)

    def outcome(index):
        try:
            return both[index].generate([PROMPT], 6).tokens
        except specfx.RankError as error:  # the ranks' threads came in different orders
            return right[index] if "the same Speculator" in str(error) else error

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(outcome, [0, 1] * 3)) == right * 3
        same = pool.map(lambda _: both[0].generate([PROMPT], 6).tokens, range(4))
        assert list(same) == [right[0]] * 4
    assert both[1].generate([PROMPT], 6).tokens == right[1]


@on_ranks(2)
def test_beside_devices_the_hosts_compare_a_call_and_notice_collectives_left_unmet():
    """Without devices: the channel is only told that collectives were launched."""
    channel, rank = Channel(world()), dist.get_rank()

    def call(tokens=3, fails=False):
        with channel.call():
            channel.note({"input_ids": f"{tokens} int64"})
            channel.before_device_work()
            if fails:
                raise MemoryError
            channel.before_device_work()

    with pytest.raises(specfx.RankError, match="the same input_ids"):
        call(3 + rank)
    with pytest.raises(MemoryError):  # at the same point on both
        call(fails=True)
    call()
    with fails_with(MemoryError, on=1):
        call(fails=rank == 1)
    with pytest.raises(specfx.RankError, match="others had launched collectives"):
        channel.barrier("a test")


@on_ranks(2)
def test_a_copy_of_a_sharded_model_runs_its_own_weights():
    model, ids = sharded(), torch.tensor([PROMPT])
    twin = copy.deepcopy(model)
    model.lm_head.weight.zero_()
    del model
    assert_close(twin(ids).logits, small()(ids).logits)
