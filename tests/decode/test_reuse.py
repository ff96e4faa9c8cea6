"""A prompt that continues an earlier text reads only its new tokens, and gives a fresh run's."""

import copy
import gc
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import specfx
from specfx.decode.fingerprint import fingerprint_of
from specfx.decode.steps.cache import MARKED_TOKENS
from specfx.parallel.meshes import Grid
from tests.support import recurrences
from tests.support.cluster import on_ranks
from tests.support.families import model_of
from tests.support.head_pairs import pair_of
from tests.support.heads import checking_every_round
from tests.support.models import noisy_copy, plain_decoding, random_prompt, slow_but_for, tiny
from tests.support.ranks import world
from tests.support.targets import CPU

pytestmark = pytest.mark.usefixtures("no_grad")
FIRST, MORE = random_prompt(30), random_prompt(5)
KINDS = ["llama", "qwen3_5_text", "nemotron_h", "lfm2", "deepseek_v3", "gpt_oss", "glm_moe_dsa"]


def turns(speculator, count=3, **settings):
    """Each turn's prompt and result."""
    prompt = FIRST
    for _ in range(count):
        yield prompt, (result := speculator.generate([prompt], 6, eos_token_id=None, **settings))
        prompt = prompt + result.tokens[0] + MORE


def tokens_read_by(runner):
    counts, run = [], runner.run
    runner.run = lambda cache, rows, own, *rest, **more: (
        counts.append(sum(own)) or run(cache, rows, own, *rest, **more)
    )
    return counts


@pytest.mark.parametrize("case", KINDS)
def test_target_and_drafter_read_only_the_new_tokens(case, short_steps):
    model = model_of(case)
    speculator = specfx.Speculator(model, copy.deepcopy(model), 2, eager=True)
    counts, reused = [tokens_read_by(each) for each in speculator._pair.runners], []
    for prompt, result in turns(speculator):
        assert result.tokens == [plain_decoding(model, prompt, 6)]
        assert result.stats.num_accepted_tokens == result.stats.num_draft_tokens > 0
        reused.append(result.stats.num_reused_tokens)
    again = 2 * (case in ("qwen3_5_text", "nemotron_h", "lfm2"))  # at most, the last drafts
    assert all(0 <= n - own <= again for n, own in zip([0, 35, 46], reused, strict=True))
    assert sum(counts[0]) == 57 + 81 - sum(reused)  # each token of the chat once, but its last
    assert sum(counts[1]) <= 56 + 2 * again


@pytest.mark.parametrize("case", slow_but_for(["llama", "qwen3_5_text", "nemotron_h"], "llama"))
def test_the_bits_are_those_of_a_fresh_run(case):
    model = model_of(case).bfloat16()
    kept, fresh = (specfx.Speculator(model, "ngram", 2, reuse=each) for each in (True, False))
    for prompt, result in turns(kept, logprobs=9):
        assert (
            result.logprobs == fresh.generate([prompt], 6, eos_token_id=None, logprobs=9).logprobs
        )
    for text in (prompt, prompt[:-3] + MORE):
        ours, theirs = (each.generate([text], 4, logprobs=9) for each in (kept, fresh))
        assert (ours.logprobs, ours.stats.num_reused_tokens > 40) == (theirs.logprobs, True)


@pytest.mark.parametrize("case", ["qwen3_5_text", "jamba"])
def test_a_hybrid_goes_back_to_the_end_of_its_last_prompt(case):
    """As when a chat template leaves the thinking out of an earlier turn."""
    model = model_of(case)
    speculator = specfx.Speculator(model, copy.deepcopy(model), 2, eager=True)
    drafters = tokens_read_by(speculator._pair.runners[1])
    for shared, reused in [(30, 22), (27, 22), (30 - MARKED_TOKENS, 22), (21, 0)]:
        speculator.forget()
        speculator.generate([FIRST], 12, eos_token_id=None)
        prompt, drafters[:] = FIRST[:shared] + MORE * (shared < 30), []
        result = speculator.generate([prompt], 6, eos_token_id=None)
        assert result.tokens == [plain_decoding(model, prompt, 6)]
        assert (result.stats.num_reused_tokens, drafters[0]) == (reused, len(prompt) - reused)
        assert result.stats.num_accepted_tokens == result.stats.num_draft_tokens


def test_a_window_that_has_moved_on_is_read_again(short_steps):
    model = tiny("mistral")
    speculator = specfx.Speculator(model, eager=True)
    for shared, reused in [(27, 27), (20, 0)]:
        speculator.generate([FIRST], 1)
        result = speculator.generate([FIRST[:shared] + MORE], 6)
        assert result.tokens == [plain_decoding(model, FIRST[:shared] + MORE, 6)]
        assert result.stats.num_reused_tokens == reused


@pytest.mark.parametrize(
    "name", ["eagle3", "eagle3 with a window", "dflash", "deepseek, three modules"]
)
def test_a_head_drafts_as_its_reference_does_after_reused_tokens(name, tmp_path):
    target, head, arguments = pair_of(name, tmp_path)
    speculator = specfx.Speculator(*arguments, 3, eager=True)
    rounds = checking_every_round(speculator, head, target)
    speculator.generate([FIRST[:20]], 1)  # the head has not read this one
    results = [result for _, result in turns(speculator)]
    results += [speculator.generate([FIRST[:shared] + MORE], 6) for shared in (12, 25)]
    least = [17, 33, 44, 9, 22]
    assert all(r.stats.num_reused_tokens >= n for r, n in zip(results, least, strict=True))
    assert len(rounds) > 15


def test_chats_that_begin_alike_take_turns_and_the_oldest_gives_way():
    model = tiny()
    speculator = specfx.Speculator(model, eager=True, max_batch_size=2)
    chats = [FIRST + random_prompt(10, seed) for seed in range(3)]
    reused = []
    for at in (0, 1, 0, 1, 2, 1, 0):
        result = speculator.generate([chats[at]], 3)
        assert result.tokens == [plain_decoding(model, chats[at], 3)]
        chats[at] = chats[at] + result.tokens[0] + [1]
        reused.append(result.stats.num_reused_tokens)
    assert reused == [0, 30, 42, 42, 30, 46, 30]


def test_a_wide_recurrence_goes_on_with_any_number_of_new_tokens():
    """Its kernel takes a head in blocks of columns, which share the entries of a log."""
    torch.manual_seed(0)
    layer = recurrences.scan(torch.float32, 40, 1, 1, 16, 256, is_fine=True)
    whole = layer.step(CPU.kernel, layer.new_cache(1), [0], [[*range(40)]])
    for end in range(21, 41):
        cache = layer.new_cache(1)
        layer.step(CPU.kernel, cache, [0], [[*range(20)]], [3])
        cache.take_over(0, 0, first := cache.reach(0, 20))
        drafts = [cache.drafts_before_a_mark(end - first)]
        out = layer.step(CPU.kernel, cache, [0], [[*range(first, end)]], drafts)
        assert (first, torch.equal(out, whole[first:end])) == (17, True)
    with pytest.raises(specfx.SpecfxError, match="log its drafts over those that it replays"):
        cache.append([0], [8], [4])


def in_inference_mode(model):
    with torch.inference_mode():
        model.model.layers[0].mlp.up_proj.weight.data.neg_()


def swap_rows(model):
    weight = model.model.embed_tokens.weight.data
    weight[[FIRST[3], 50]] = weight[[50, FIRST[3]]]


def first_layer(model):
    return model.model.layers[0]


CHANGES = {
    "a weight": lambda m: first_layer(m).mlp.up_proj.weight.mul_(2),
    "one element through .data": lambda m: first_layer(m).mlp.up_proj.weight.data[40, 7].add_(9),
    "in inference mode": in_inference_mode,
    "two rows swapped": swap_rows,
    "a new weight": lambda m: setattr(m.model.norm, "weight", nn.Parameter(-m.model.norm.weight)),
    "a buffer": lambda m: m.model.rotary_emb.inv_freq.data.mul_(2),
    "an attribute": lambda m: setattr(first_layer(m).self_attn, "scaling", 1.0),
    "a hook": lambda m: first_layer(m).mlp.register_forward_hook(lambda *given: -given[2]),
    "a method": lambda m: setattr(first_layer(m).mlp, "forward", torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_drops_what_is_kept(change):
    model = tiny()
    speculator = specfx.Speculator(model, eager=True)
    speculator.generate([FIRST], 2)
    CHANGES[change](model)
    results = [speculator.generate([FIRST], 6) for _ in range(2)]
    assert [result.stats.num_reused_tokens for result in results] == [0, 29]
    assert [result.tokens for result in results] == [[plain_decoding(model, FIRST, 6)]] * 2


STEERING = {"strength": 1.0}


@pytest.mark.parametrize("place", ["a global", "an attribute", "a tensor", "an array"])
def test_so_does_a_change_to_what_a_hook_reads(place, monkeypatch):
    model, held = (
        tiny(),
        SimpleNamespace(by=1.0, tensor=torch.ones(48, 2)[:, 0], array=torch.ones(1).numpy()),
    )
    first_layer(model).mlp.register_forward_hook(
        lambda *given: given[2] * STEERING["strength"] * held.by * held.tensor * held.array.item()
    )
    speculator = specfx.Speculator(model, eager=True)
    assert [speculator.generate([FIRST], 2).stats.num_reused_tokens for _ in range(2)] == [0, 29]
    {
        "a global": lambda: monkeypatch.setitem(STEERING, "strength", -3.0),
        "an attribute": lambda: setattr(held, "by", -3.0),
        "a tensor": lambda: held.tensor.data.fill_(-3),
        "an array": lambda: held.array.fill(-3),
    }[place]()
    result = speculator.generate([FIRST], 6)
    assert (result.tokens, result.stats.num_reused_tokens) == ([plain_decoding(model, FIRST, 6)], 0)


def test_a_hook_that_collects_sees_every_token():
    model, seen = tiny(), []
    speculator = specfx.Speculator(model, eager=True, max_batch_size=1)
    first_layer(model).mlp.register_forward_hook(lambda *given: seen.append(given[2].shape[1]))
    results = [speculator.generate([FIRST, FIRST], 1) for _ in range(2)]
    assert seen == [30] * 4
    assert "changed during the call" in results[1].stats.notes[0]


def test_a_change_that_a_later_callback_takes_back():
    model, held = tiny(), [1.0]
    first_layer(model).mlp.register_forward_hook(lambda *given: given[2] * held[0])
    speculator, values = specfx.Speculator(model, eager=True), iter([-3.0, -3.0, 1.0, 1.0])
    answer = speculator.generate([FIRST], 4, on_chunk=lambda _: held.__setitem__(0, next(values)))
    prompt = FIRST + answer.tokens[0]
    result = speculator.generate([prompt], 6)
    assert (result.tokens, result.stats.num_reused_tokens) == (
        [plain_decoding(model, prompt, 6)],
        0,
    )


def test_an_adapter_is_kept_for_until_it_is_switched_or_scaled():
    import peft

    settings = peft.LoraConfig(r=4, target_modules=["k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny(), settings).eval()
    speculator = specfx.Speculator(model, eager=True)

    def reused():
        result = speculator.generate([FIRST], 6, on_chunk=lambda _: None)
        assert result.tokens == [plain_decoding(model.get_base_model(), FIRST, 6)]
        return result.stats.num_reused_tokens

    assert [reused(), reused()] == [0, 29]
    with model.disable_adapter():
        assert reused() == 0
    assert [reused(), reused()] == [0, 29]
    model.get_base_model().model.layers[0].self_attn.k_proj.scaling["default"] = 9.0
    assert reused() == 0


def test_it_can_be_turned_off_or_cleared_and_no_two_speculators_share():
    model = tiny()
    ours, another = (specfx.Speculator(model, eager=True, max_batch_size=1) for _ in range(2))

    def reused(speculator):
        return speculator.generate([FIRST, FIRST], 2).stats.num_reused_tokens

    assert [reused(ours), reused(another), reused(ours)] == [29, 29, 58]
    ours.forget()
    assert (ours.kept_bytes, reused(ours)) == (0, 29)
    ours.reuse = False
    assert [reused(ours), reused(ours)] == [0, 0]


def test_nothing_is_kept_of_a_call_that_failed():
    speculator = specfx.Speculator(tiny(), eager=True)
    with pytest.raises(ZeroDivisionError):
        speculator.generate([FIRST], 5, on_chunk=lambda _: 1 / 0)
    assert (speculator.kept_bytes, speculator.generate([FIRST], 1).stats.num_reused_tokens) == (
        0,
        0,
    )


def test_what_is_kept_stays_within_its_bound():
    model = tiny(max_position_embeddings=4096, num_hidden_layers=1)
    most = 2048 * 2 * 24 * 4  # bytes, of so many tokens' keys and values
    speculator = specfx.Speculator(model, eager=True, max_kept_bytes=most)
    prompts = [random_prompt(700, seed) for seed in range(4)]
    speculator.generate(prompts, 1)
    assert most // 2 < speculator.kept_bytes <= most
    reused = [speculator.generate([each], 1).stats.num_reused_tokens for each in prompts[::-1]]
    assert [count > 600 for count in reused] == [True, True, False, False]
    notes = speculator.generate([random_prompt(3000)], 1).stats.notes
    assert (speculator.kept_bytes <= most, "max_kept_bytes" in notes[0]) == (True, True)


@pytest.mark.slow
def test_a_thousand_calls_leave_memory_flat():
    target = tiny(num_hidden_layers=1)
    speculator = specfx.Speculator(target, noisy_copy(target), 2, max_batch_size=4)

    def after(seeds):
        for seed in seeds:
            speculator.generate([MORE + random_prompt(1 + seed % 7, seed)], 3, logprobs=2)
        gc.collect()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return tracemalloc.get_traced_memory()[0], tensors, speculator.kept_bytes

    after(range(100))
    tracemalloc.start()
    try:
        early, late = after(range(100, 200)), after(range(200, 1000))
    finally:
        tracemalloc.stop()
    assert late[0] - early[0] < 100_000
    assert (late[1] - early[1] < 50, late[2]) == (True, early[2])


@on_ranks(2)
def test_ranks_and_stages_reuse_alike():
    """Only the first stage has a recurrent layer, so the second could go further back."""
    whole = model_of("jamba", num_hidden_layers=2, attn_layer_period=2, attn_layer_offset=1)
    for mesh in (Grid(world()), Grid(pp=world())):
        models = copy.deepcopy(whole), copy.deepcopy(whole)
        speculator = specfx.Speculator(*models, 2, mesh=mesh, eager=True)
        results = [*turns(speculator, 2), (MORE * 2, speculator.generate([MORE * 2], 6))]
        results += [(p, speculator.generate([p], 6)) for p in [FIRST[:15] + MORE]]
        assert [result.stats.num_reused_tokens for _, result in results] == [0, 34, 0, 0]
        assert all(r.tokens == [plain_decoding(whole, prompt, 6)] for prompt, r in results)


def test_an_object_that_a_model_holds_is_watched_without_running_its_code():
    class Touchy:
        def __getattr__(self, name):
            raise RuntimeError(name)

    model = nn.Linear(2, 2)
    vars(model).update(device=torch.device("cpu"), note=(note := Touchy()))
    before = fingerprint_of([model])
    assert fingerprint_of([model]) == before
    note.strength = 2
    assert fingerprint_of([model]) != before
