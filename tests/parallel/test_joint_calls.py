"""However a sharded model is entered, its ranks compare their inputs and fail as one."""

import copy
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import specfx
from specfx.ir.comm import collectives
from specfx.ir.comm.channel import Channel
from specfx.parallel.sharding.staging import staged
from tests.support.blocks import assert_close
from tests.support.cluster import on_ranks, shared_folder
from tests.support.models import VOCAB, random_prompt, tiny
from tests.support.ranks import fails_with, one_folder, raising, sharded, small, world

IDS = torch.tensor([random_prompt(6)])


def generate(model, max_new_tokens=4, **settings):
    settings |= {"do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    return model.generate(IDS, max_new_tokens=max_new_tokens, **settings).tolist()


def assert_saved(folder):
    saved = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(saved, small().state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@on_ranks(3)
def test_any_group_saves_and_two_may_share_a_folder():
    groups = {ranks: dist.new_group(list(ranks)) for ranks in ((0, 1), (1, 2))}
    rank = dist.get_rank()
    models = {ranks: specfx.shard(small(), groups[ranks]) for ranks in groups if rank in ranks}
    states = {ranks: model.state_dict() for ranks, model in models.items()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shared_folder(name))
        if rank:
            models[1, 2].save_pretrained(folder, max_shard_size="20KB")
            assert_saved(folder)
        dist.barrier()
        if own := {0: (0, 1), 1: (1, 2)}.get(rank):  # both write and read at once
            for _ in range(3):
                models[own].save_pretrained(folder, state_dict=dict(states[own]))
                assert_saved(folder)
        dist.barrier()
        assert [file.name for file in folder.glob("*.safetensors")] == ["model.safetensors"]
        assert not list(folder.glob(".*"))
        dist.barrier()


def test_a_staged_save_shows_nothing_until_it_is_done(tmp_path):
    old = {"model.safetensors": "old", "model.fp16-00001-of-00002.safetensors": "a variant"}
    for name, text in old.items():
        (tmp_path / name).write_text(text)

    def save(error=None):
        with staged(tmp_path) as stage:
            (stage / "model.safetensors").write_text("new")
            assert (tmp_path / "model.safetensors").read_text() == "old"
            if error:
                raise error

    with pytest.raises(MemoryError):
        save(MemoryError)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == old
    save()
    new = old | {"model.safetensors": "new"}
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == new


class Streamer:
    def __init__(self, fails_at):
        self.left = fails_at

    def put(self, _):
        self.left -= 1
        if not self.left and dist.get_rank() == 0:
            raise ValueError("the client has gone")

    def end(self):
        pass


@on_ranks(2)
def test_generate_ends_on_all_ranks_and_works_again():
    model, right, rank = sharded(), generate(small()), dist.get_rank()
    for fails_at in (1, 3, 5):  # before the first step, between two, and after the last
        with fails_with(ValueError, on=0):
            generate(model, streamer=Streamer(fails_at))
        assert generate(model) == right
    with pytest.raises(specfx.RankError, match="rank 0 came to the end of generate"):
        generate(model, 2 + rank)
    with pytest.raises(specfx.RankError, match="the same input_ids"):
        generate(model, suppress_tokens=[right[0][6]] if rank else None)
    assert generate(copy.deepcopy(model)) == right

    custom = small()
    custom.generate = partial(lambda ids, model: model(ids).logits, model=custom)
    assert_close(specfx.shard(custom, dist.group.WORLD).generate(IDS), small()(IDS).logits)


@on_ranks(2)
def test_a_method_keeps_its_model_alive_and_saves_it_under_its_own_name():
    method = sharded().generate
    settings = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(method(IDS, **settings), small().generate(IDS, **settings))
    assert len(sharded()(IDS, output_hidden_states=True).hidden_states) == 2
    with one_folder() as folder:
        sharded().save_pretrained(save_directory=folder)
        assert_saved(folder)
        assert AutoConfig.from_pretrained(folder).architectures == ["LlamaForCausalLM"]


@on_ranks(2)
def test_generate_of_a_compiled_model_ends_on_all_ranks():
    compiled, right = specfx.compile(sharded(), eager=True), generate(small())
    with fails_with(ValueError, on=0):
        generate(compiled, streamer=Streamer(3))
    assert generate(compiled) == right


@on_ranks(2)
def test_beside_devices_the_hosts_meet_around_each_step_of_a_generation():
    """Without devices: the channel is only told that collectives were launched."""
    channel = Channel(world())

    def run(fails):
        with channel.call(), channel.handing_over():
            for _ in range(2):
                with channel.call():
                    assert channel.can_offer(on_device=True)
                    channel.before_device_work()
                if fails:
                    raise MemoryError

    with fails_with(MemoryError, on=1):
        run(fails=dist.get_rank() == 1)
    run(fails=False)


@on_ranks(2)
def test_every_argument_that_bears_on_the_result_is_compared():
    model, right, rank = sharded(), small()(IDS).logits, dist.get_rank()
    mask = torch.ones(1, 1, 6, 6, dtype=torch.bool).tril(rank)
    for named, arguments in {
        "logits_to_keep": {"logits_to_keep": torch.tensor([3 * rank])},
        "labels": {"labels": (IDS + rank) % VOCAB},
        "is_causal": {"is_causal": bool(rank)},
        "further arguments": {"is_causal": False} if rank else {},
        "attention_mask": {"attention_mask": mask},
    }.items():
        with pytest.raises(specfx.RankError, match=f"the same {named}"):
            model(IDS, **arguments)
    harmless = {"output_hidden_states": True, "use_cache": False, "logits_to_keep": 0}
    assert_close(model(IDS, **harmless if rank else {}).logits, right)


@on_ranks(2)
def test_a_loaded_buffer_is_compared():
    model = specfx.shard(tiny("deepseek_v3"), dist.group.WORLD)
    state = model.state_dict()
    name = next(name for name in state if name.endswith("e_score_correction_bias"))
    model.load_state_dict(state | {name: state[name] + dist.get_rank()})
    with pytest.raises(specfx.RankError, match=f"the same {name}"):
        model(IDS)


@on_ranks(2)
def test_a_model_that_a_callback_calls_is_compared():
    target, other, own = sharded(), sharded(), (IDS + dist.get_rank()) % VOCAB
    speculator, seen = specfx.Speculator(target, eager=True), []
    with pytest.raises(specfx.RankError, match="the same input_ids"):
        speculator.generate([[1, 2, 3]], 2, on_chunk=lambda _: other(own))
    with pytest.raises(specfx.RankError, match="the same input_ids"):
        specfx.Speculator(target, eager=True, on_progress=lambda _: other(own)).warm_up()
    speculator.generate([[1, 2, 3]], 2, on_chunk=lambda _: seen.append(other(IDS).logits))
    assert_close(seen[-1], small()(IDS).logits)


@on_ranks(2)
def test_a_layer_that_is_called_directly_compares_its_inputs_and_fails_on_all():
    model, whole, rank = sharded("mixtral"), small("mixtral"), dist.get_rank()
    hidden = torch.randn(1, 3, model.config.hidden_size)
    for name in ("lm_head", "model.layers.0.mlp"):
        layer = model.get_submodule(name)
        with pytest.raises(specfx.RankError, match="the same hidden states"):
            layer(hidden + rank)
        with pytest.raises(specfx.RankError, match="the ranks differ"):
            layer(hidden[:, rank:])
        assert_close(model(IDS).logits, whole(IDS).logits)
        assert_close(layer(hidden), whole.get_submodule(name)(hidden))
    with fails_with(IndexError, on=1):
        model.get_input_embeddings()(IDS + VOCAB * rank)


@on_ranks(2)
def test_a_late_failure_reaches_nothing_that_follows():
    model, whole, rank = sharded(), small(), dist.get_rank()
    hidden = torch.randn(1, 3, model.config.hidden_size)
    for follow, right in [
        (partial(model.model.embed_tokens, IDS), whole.model.embed_tokens(IDS)),
        (partial(model.model.layers[0].mlp, hidden), whole.model.layers[0].mlp(hidden)),
        (partial(collectives.all_reduce, hidden, world().name), 2 * hidden),
    ]:
        late = nullcontext() if rank else pytest.raises(MemoryError)
        with raising(MemoryError, model, on=0), late:
            model(IDS)
        assert_close(follow(), right)
        assert_close(model(IDS).logits, whole(IDS).logits)
