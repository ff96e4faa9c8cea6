"""Stop strings, log-probabilities, logits processors, streams and cancelling."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import transformers
from hypothesis import given
from hypothesis import strategies as st

import specfx
from specfx.decode.text import StopStrings
from specfx.parallel.meshes import Grid
from tests.support.cluster import on_ranks
from tests.support.models import byte_tokenizer, noisy_copy, plain_decoding, random_prompt, tiny
from tests.support.ranks import world

pytestmark = pytest.mark.usefixtures("no_grad")
PROMPTS = [random_prompt(6), random_prompt(11), random_prompt(2)]


def speculator_of(model, **settings):
    models = copy.deepcopy(model), noisy_copy(model)
    return specfx.Speculator(*models, 3, eager=True, tokenizer=byte_tokenizer(), **settings)


@pytest.fixture(scope="module")
def model():
    return tiny(vocab_size=94)  # these ids are printable ASCII


@pytest.fixture(scope="module")
def speculator(model):
    return speculator_of(model)


@pytest.fixture(scope="module")
def prompts():
    return [[token % 94 for token in prompt] for prompt in PROMPTS]


letters = st.text("ab", min_size=1, max_size=4)


@given(st.lists(letters, max_size=8), st.lists(letters, min_size=1, max_size=3))
def test_the_cut_does_not_depend_on_the_pieces(pieces, strings):
    whole, stops = "".join(pieces), StopStrings(strings)
    ends = (n for n in range(len(whole) + 1) if whole[:n].endswith(tuple(strings)))
    end = next(ends, None)
    expected = (
        whole if end is None else min((whole[:end].removesuffix(s) for s in strings), key=len)
    )
    assert "".join(map(stops.push, pieces)) + stops.rest() == expected
    assert stops.is_found == (end is not None)


def test_a_stop_string_spans_tokens_and_is_never_streamed(speculator, prompts):
    whole, chunks = speculator.generate(prompts, 20), []
    text = whole.texts[0]
    stop = [[text[9:12]], [whole.texts[1][5:7] + "\n"], None]
    result = speculator.generate(prompts, 20, stop=stop, on_chunk=chunks.append)
    at = text.index(text[9:12])
    assert result.texts == [text[:at], *whole.texts[1:]]
    assert result.tokens == [whole.tokens[0][: at + 3], *whole.tokens[1:]]
    assert result.finish_reasons == ["stop", "length", "length"]
    assert result.stats.num_new_tokens == at + 43
    assert "".join(chunk.text for chunk in chunks if chunk.index == 0) == text[:at]


def test_a_stop_string_may_be_a_special_token():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    speculator = specfx.Speculator(tiny(vocab_size=257), tokenizer=tokenizer, eager=True)
    result = speculator.generate(["a"], 5, stop="<end>", logit_bias={256: 99})
    assert (result.tokens, result.texts, result.finish_reasons) == ([[256]], [""], ["stop"])


def assert_logprobs_are_the_models(speculator, model, prompts):
    settings = {"temperature": 1.5, "seed": 3, "logit_bias": {5: 3.0}}
    result = speculator.generate(prompts, 12, logprobs=[2, 0, None], **settings)
    assert result.tokens == speculator.generate(prompts, 12, **settings).tokens
    assert (result.logprobs[2], result.stats.num_accepted_tokens > 0) == (None, True)
    for prompt, tokens, found, count in zip(
        prompts, result.tokens, result.logprobs, (2, 0), strict=False
    ):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        for row, token, own in zip(logits.log_softmax(-1), tokens, found, strict=True):
            ids = [*row.topk(count).indices.tolist(), token]
            assert own == pytest.approx({at: float(row[at]) for at in ids}, abs=1e-4)


def test_logprobs_are_the_models_own(speculator, model, prompts):
    assert_logprobs_are_the_models(speculator, model, prompts)


class Recording(transformers.LogitsProcessor):
    """It bans the likeliest token at every fourth call, so it is right only if called in order."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        banned = scores.argmax(-1, keepdim=True)
        return scores.scatter(1, banned, -torch.inf) if len(self.seen) % 4 == 0 else scores


def assert_processors_are_called_as_by_transformers(speculator, model, prompts, is_called=True):
    ours, theirs = ([Recording(), Recording()] for _ in range(2))
    lists = [[ours[0]], None, [ours[1]]]
    result = speculator.generate(prompts, 16, logits_processors=lists, repetition_penalty=1.3)
    for prompt, tokens, own in zip(
        prompts, result.tokens, [theirs[:1], [], theirs[1:]], strict=True
    ):
        settings = {"max_new_tokens": 16, "logits_processor": own, "repetition_penalty": 1.3}
        assert prompt + tokens == model.generate(torch.tensor([prompt]), **settings)[0].tolist()
    assert [each.seen for each in ours] == [each.seen * is_called for each in theirs]
    assert 0 < result.stats.num_accepted_tokens < result.stats.num_draft_tokens


def test_a_processor_with_a_state_never_sees_a_draft_that_is_undone(speculator, model, prompts):
    assert_processors_are_called_as_by_transformers(speculator, model, prompts)


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
def test_a_processor_comes_before_the_temperature_and_keeps_a_seeds_text(
    acceptance, model, prompts
):
    settings = {"temperature": 0.7, "top_k": 9, "seed": 1}
    bias = torch.zeros(94).index_fill_(0, torch.tensor([3, 4]), 4.0)
    ours = speculator_of(model, acceptance=acceptance).generate(
        prompts, 12, logits_processors=[lambda _, scores: scores + bias], **settings
    )
    plain = specfx.Speculator(model, eager=True)
    assert ours.tokens == plain.generate(prompts, 12, logit_bias={3: 4, 4: 4}, **settings).tokens


def test_answers_fit_a_schema_through_a_grammar_library():
    import json_output

    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    target = tiny(vocab_size=260, max_position_embeddings=512)
    speculator = specfx.Speculator(target, noisy_copy(target), 3, tokenizer=tokenizer, eager=True)
    result = json_output.answer(speculator, ["One", "Two"])
    assert [[*json.loads(text)] for text in result.texts] == [json_output.SCHEMA["required"]] * 2
    assert (result.finish_reasons, result.stats.num_accepted_tokens > 0) == (["stop"] * 2, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": [""]}, "each stop must be a string of 1 to"),
        ({"stop": 5}, "stop must be a list"),
        ({"stop": ["a"] * 65}, "limit of 64"),
        ({"stop": [["a"], ["b"]]}, "one for each of the 3 prompts"),
        ({"logprobs": -1}, "logprobs must be an integer from 0 to 1024"),
        ({"logits_processors": print}, "must be a list"),
        ({"logits_processors": [3]}, "must be functions, not int"),
        ({"logits_processors": [lambda *_: None]}, r"scores of shape \[1, 94\], not NoneType"),
    ],
)
def test_bad_controls(settings, message, speculator, prompts):
    with pytest.raises(specfx.ArgumentError, match=message):
        speculator.generate(prompts, 3, **settings)


def test_a_stream_gives_the_chunks_of_generate(speculator, prompts):
    chunks, speculator.reuse = [], False
    result = speculator.generate(prompts, [9, 0, 4], logprobs=1, on_chunk=chunks.append)
    stream = speculator.stream(prompts, [9, 0, 4], logprobs=1)
    assert ([*stream], stream.result().texts) == (chunks, result.texts)
    assert sorted(chunk.index for chunk in chunks if chunk.finish_reason) == [0, 1, 2]
    speculator.reuse = True
    with pytest.raises(specfx.ArgumentError, match="temperature"):
        speculator.stream(prompts, temperature=-1)


def assert_one_is_cancelled(speculator, model, prompts, cancels=True):
    expected, last = [plain_decoding(model, prompt, 20) for prompt in prompts], {}
    with speculator.stream([*prompts, prompts[0]], 20) as stream:
        for chunk in stream:
            last[chunk.index] = chunk.finish_reason
            if chunk.index == 1 and cancels:
                stream.cancel(1)
                stream.cancel(3)  # which is still waiting
    result = stream.result()
    assert result.tokens == [expected[0], expected[1][:1], expected[2], []]
    assert result.finish_reasons == [last[at] for at in range(4)] == ["length", "abort"] * 2


def test_one_answer_is_cancelled_and_the_others_finish(model, prompts):
    assert_one_is_cancelled(speculator_of(model, max_batch_size=2), model, prompts)


def test_a_stream_that_is_dropped_lets_go_and_keeps_its_tokens(speculator, prompts):
    speculator.forget()
    for _ in speculator.stream(prompts[1:2], 50):
        with pytest.raises(specfx.SpecfxError, match="close the stream first"):
            speculator.generate(prompts, 1)
        break
    assert speculator.generate(prompts[1:2], 1).stats.num_reused_tokens == 10


def test_other_threads_may_advance_a_stream_or_wait_for_it(speculator, prompts):
    expected, has_begun = speculator.generate(prompts, 8).tokens, threading.Event()
    stream = speculator.stream(prompts, 8)
    with ThreadPoolExecutor(1) as waiting, ThreadPoolExecutor(1) as reading:
        later = waiting.submit(lambda: has_begun.set() or speculator.generate(prompts, 8))
        assert has_begun.wait(60)
        assert (
            reading.submit(stream.result).result(60).tokens == later.result(60).tokens == expected
        )


@on_ranks(2)
def test_all_controls_on_ranks_and_in_stages():
    model, rank = tiny(vocab_size=94), dist.get_rank()
    prompts = [[token % 94 for token in prompt] for prompt in PROMPTS]
    text = speculator_of(model).generate(prompts[:1], 20).texts[0]
    for mesh in (Grid(world()), Grid(pp=world())):
        ours = speculator_of(model, mesh=mesh, max_batch_size=2)
        assert_logprobs_are_the_models(ours, model, prompts)
        assert_processors_are_called_as_by_transformers(ours, model, prompts, rank or not mesh.pp)
        assert_one_is_cancelled(ours, model, prompts, cancels=rank == 1)
        assert ours.generate(prompts[:1], 20, stop=text[9:12]).texts == [text.split(text[9:12])[0]]
        with ours.stream(prompts, 50) as stream:  # one rank's closing ends all answers
            assert next(stream) if rank else [*stream]
        assert stream.result().finish_reasons == ["abort"] * 3
