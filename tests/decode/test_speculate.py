"""`specfx.speculate`. The oracle is the `generate` that it replaces."""

import copy
import inspect
import pickle
import random
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers

import specfx
from tests.support.cluster import on_ranks
from tests.support.families import model_of
from tests.support.models import byte_tokenizer, noisy_copy, random_prompt, tiny
from tests.support.statistics_of import UNLIKELY, p_value

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length", "ignore:Using the model-agn")
IDS = torch.tensor([random_prompt(7)])


def both(model, **settings):
    """The model as it was, and a copy that speculates."""
    settings = {"num_draft_tokens": 3, "eager": True} | settings
    return model, specfx.speculate(copy.deepcopy(model), noisy_copy(model), **settings)


@pytest.fixture(scope="module")
def pair():
    return both(tiny())


def padded(*lengths):
    rows = [torch.tensor(random_prompt(length)) for length in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, 0, "left")
    mask = torch.arange(ids.shape[1]) >= ids.shape[1] - torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}


class Witness(transformers.LogitsProcessor):
    """Serves as a processor, a criterion or a streamer, and notes what it is given."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        return scores.index_fill(1, torch.tensor([len(self.seen) * 7 % 90]), -torch.inf)

    def stops(self, input_ids, scores, **_):
        self.seen.append(input_ids.tolist())
        return input_ids[:, -1] % 11 == 0

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


SETTINGS = [
    lambda _: {"eos_token_id": [*range(0, 97, 9)]},
    lambda _: {"eos_token_id": [*range(2, 97, 6)], "pad_token_id": 1},
    lambda _: {"repetition_penalty": 1.4},
    lambda _: {"no_repeat_ngram_size": 2},
    lambda _: {"min_new_tokens": 5},
    lambda _: {"bad_words_ids": [[3], [10, 20]], "suppress_tokens": [*range(40, 60)]},
    lambda _: {"prefix_allowed_tokens_fn": lambda row, ids: [*range(row + len(ids), 90, 2)]},
    lambda _: {"return_dict_in_generate": True},
    lambda _: {"return_dict_in_generate": True, "output_scores": True, "output_logits": True},
    lambda _: {"use_cache": False},
    lambda witness: {"logits_processor": [witness]},
    lambda witness: {"stopping_criteria": [witness.stops]},
    lambda witness: {"streamer": witness},
]


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (ours.tolist(), ours.dtype) == (theirs.tolist(), theirs.dtype)
        assert not ours.is_inference()
        return
    assert type(ours) is type(theirs)
    assert_same(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("case", "calls"),
    [("llama", 60), ("gpt2", 10), ("gemma2", 10), ("mixtral", 10), ("qwen3_5_text", 10)],
)
def test_greedy_output_over_a_grid_of_settings(case, calls):
    models = both(model_of(case) if case == "qwen3_5_text" else tiny(case))
    draws, accepted = random.Random(case), 0
    for _ in range(calls):
        inputs = padded(*draws.choice([(6,), (1,), (9, 9), (3, 12, 7)]))
        chosen, count, results = (
            draws.sample(SETTINGS, draws.randint(0, 4)),
            draws.randint(1, 14),
            [],
        )
        for model in models:
            witness = Witness()
            settings = {name: value for each in chosen for name, value in each(witness).items()}
            results.append(
                (model.generate(**inputs, max_new_tokens=count, **settings), witness.seen)
            )
        assert_same(results[1][0], results[0][0])
        assert results[1][1] == results[0][1], settings
        accepted += models[1].generate.stats.num_accepted_tokens
    assert accepted > calls / 2


def test_each_source_of_settings_counts():
    models, config = both(tiny()), transformers.GenerationConfig(max_length=15, min_length=12)
    for model in models:
        model.generation_config.update(repetition_penalty=1.5, eos_token_id=[*range(0, 97, 4)])
    for arguments in [(IDS,), (IDS, config)]:
        assert_same(*(model.generate(*arguments) for model in models[::-1]))
        assert models[1].generate.stats.num_drafts


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8, "top_k": 4},
        {"top_p": 0.6, "min_p": 0.2},
        {"top_k": 9, "typical_p": 0.5},
    ],
    ids=str,
)
def test_sampled_output_has_transformers_distribution(settings, pair):
    """The first token comes from the prompt's step, and the second from a step with drafts."""
    original, ours = pair
    settings = {"do_sample": True, **settings}
    asked = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    texts = torch.cat([IDS[:, :2].expand(97, -1), torch.arange(97)[:, None]], 1)
    first, second = (
        original.generate(ids, attention_mask=torch.ones_like(ids), **settings, **asked)
        .scores[0]
        .softmax(-1)
        for ids in (IDS[:, :2], texts)
    )
    drawn = ours.generate(IDS[:, :2], max_new_tokens=3, num_return_sequences=600, **settings)
    counts = torch.bincount(drawn[:, 2] * 97 + drawn[:, 3], minlength=97 * 97)
    assert p_value(counts, first.T * second) > UNLIKELY
    assert ours.generate.stats.num_accepted_tokens > 100 or "typical_p" in settings  # in step


def test_drafts_change_no_draw_where_transformers_processors_run(pair):
    def drawn(**settings):
        torch.manual_seed(3)
        return pair[1].generate(IDS, max_new_tokens=30, do_sample=True, top_k=9, **settings)

    assert drawn().tolist() == drawn(logits_processor=[lambda _, scores: scores]).tolist()
    assert pair[1].generate.stats.num_accepted_tokens > 9


def test_top_k_keeps_ties_as_transformers_does():
    model = tiny()
    model.lm_head.weight.data[:] = model.lm_head.weight.data[0].clone()
    specfx.speculate(model, None, eager=True)
    drawn = model.generate(IDS, max_new_tokens=30, do_sample=True, top_k=2)
    assert len(set(drawn[0, 7:].tolist())) > 10


def test_sampling_follows_torchs_seed(pair):
    def drawn(seed):
        torch.manual_seed(seed)
        return pair[1].generate(**padded(4, 4), max_new_tokens=9, do_sample=True).tolist()

    assert drawn(1) == drawn(1) != drawn(2)
    assert drawn(1)[0] != drawn(1)[1]


def test_pipelines_streamers_and_stop_strings():
    tokenizer, models = byte_tokenizer(), both(tiny(vocab_size=256))
    tokenizer.pad_token_id, settings = 0, {"max_new_tokens": 12, "do_sample": False}
    pipes = [transformers.pipeline("text-generation", m, tokenizer=tokenizer) for m in models]
    for inputs in (["Once", "upon a time"], [{"role": "user", "content": "Hello"}]):
        assert pipes[0](inputs, batch_size=2, **settings) == pipes[1](
            inputs, batch_size=2, **settings
        )
        assert models[1].generate.stats.num_drafts

    settings |= {"suppress_tokens": [*range(94, 256)]}
    text = tokenizer.decode(models[0].generate(IDS, **settings)[0, 7:])
    settings |= {"stop_strings": [text[4:6]], "tokenizer": tokenizer}
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    settings_there = settings | {"streamer": streamer}
    (
        thread := threading.Thread(target=models[1].generate, args=[IDS], kwargs=settings_there)
    ).start()
    assert "".join(streamer) == tokenizer.decode(models[0].generate(IDS, **settings)[0, 7:]) != text
    thread.join()
    assert models[1].generate.stats.num_drafts


def test_an_assistant_model_drafts(pair):
    original, ours = pair
    twin = copy.deepcopy(original)
    for inputs in (padded(5), padded(3, 6)):
        output = ours.generate(**inputs, max_new_tokens=9, assistant_model=twin)
        assert_same(output, original.generate(**inputs, max_new_tokens=9))
        assert ours.generate.stats.num_accepted_tokens == ours.generate.stats.num_draft_tokens > 0


def test_a_later_turn_reads_only_its_new_tokens(pair):
    original, ours = pair
    ids = torch.cat([ours.generate(IDS, max_new_tokens=5), IDS], 1)
    assert_same(ours.generate(ids, max_new_tokens=5), original.generate(ids, max_new_tokens=5))
    assert ours.generate.stats.num_reused_tokens == 11


OBSTACLES = {
    "num_beams is 2": lambda _: {"inputs": IDS, "num_beams": 2},
    "it is given inputs_embeds": lambda m: {"inputs_embeds": m.model.embed_tokens(IDS)},
    "it is given past_key_values": lambda _: {
        "inputs": IDS,
        "past_key_values": transformers.DynamicCache(),
    },
    "output_hidden_states is True": lambda _: {"inputs": IDS, "output_hidden_states": True},
    "hides more than padding": lambda _: {
        "inputs": IDS,
        "attention_mask": torch.arange(7)[None] < 5,
    },
    "exceed the context of 256": lambda _: {"inputs": IDS.repeat(1, 36)},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_it_cannot_do_runs_the_original_and_is_said_once(reason, pair):
    witnesses = [None if "beams" in reason else Witness() for _ in range(3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        theirs, *ours = (
            model.generate(**OBSTACLES[reason](model), max_new_tokens=6, streamer=witness)
            for model, witness in zip((*pair, pair[1]), witnesses, strict=True)
        )
    said = [str(each.message) for each in caught if each.category is specfx.SpecfxWarning]
    assert [reason in message for message in said] == [True]
    assert (pair[1].generate.stats, [o.tolist() for o in ours]) == (None, [theirs.tolist()] * 2)
    assert witnesses[0] is None or witnesses[0].seen == witnesses[1].seen


def test_restore_copies_and_other_instances():
    model, other = tiny(), tiny()
    expected, attributes = model.generate(IDS, max_new_tokens=6), set(vars(model))
    assert specfx.speculate(specfx.speculate(model, eager=True), None, eager=True) is model
    assert "generate" not in vars(other)
    assert inspect.signature(model.generate) == inspect.signature(other.generate)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.lm_head.weight.data.neg_()
        assert twin.generate(IDS, max_new_tokens=6).tolist() != expected.tolist()
        assert twin.generate.stats.num_new_tokens == 6
    assert_same(model.generate(IDS, max_new_tokens=6), expected)
    assert set(vars(specfx.restore(specfx.restore(model)))) == attributes


def test_a_refusal_leaves_the_model_as_it_was(pair):
    before = pair[1].generate
    with pytest.raises(specfx.ArgumentError, match="did you mean"):
        specfx.speculate(pair[1], eagre=True)
    with pytest.raises(specfx.ArgumentError, match="a loaded model that has generate"):
        specfx.speculate("some/name")
    assert pair[1].generate is before


def test_a_peft_model():
    import peft

    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=["k_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(tiny(), settings).eval()
    expected = model.generate(IDS, max_new_tokens=8)
    assert_same(specfx.speculate(model, eager=True).generate(IDS, max_new_tokens=8), expected)
    assert model.generate.stats.num_new_tokens == 8


def test_an_adapter_or_a_method_that_is_added_later_runs_the_original():
    import peft

    model = specfx.speculate(tiny(), eager=True)
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=9)
    tuned = peft.get_peft_model(model, settings).eval()
    with pytest.warns(specfx.SpecfxWarning, match="prepare_inputs_for_generation has been"):
        ours = tuned.generate(input_ids=IDS, max_new_tokens=8)
    specfx.restore(model)
    assert_same(ours, tuned.generate(input_ids=IDS, max_new_tokens=8))
    assert ours.tolist() != model.generate(IDS, max_new_tokens=8).tolist()


def test_a_criterion_that_names_an_end_token_decides_for_itself(pair):
    class AtTheFifth(transformers.StoppingCriteria):
        eos_token_id = pair[0].generate(IDS, max_new_tokens=2)[0, -1:]

        def __call__(self, input_ids, scores, **_):
            return torch.tensor([input_ids.shape[1] == 12])

    settings = {"max_new_tokens": 8, "stopping_criteria": [AtTheFifth()], "pad_token_id": 0}
    assert_same(*(model.generate(IDS, **settings) for model in pair[::-1]))


def test_a_processor_may_take_gradients(pair):
    @torch.enable_grad()
    def descend(_, scores):
        own = scores.clone().requires_grad_()
        return scores - torch.autograd.grad(own.pow(3).sum(), own)[0]

    settings = {"max_new_tokens": 6, "logits_processor": [descend]}
    assert_same(*(model.generate(IDS, **settings) for model in pair[::-1]))


def test_a_large_batch_keeps_no_more_texts_than_any_other_call():
    model = specfx.speculate(tiny(), None, eager=True, max_batch_size=2)
    ids = torch.arange(5)[:, None].expand(5, 4) + 3
    for reused in (0, 6):
        model.generate(ids.flip(0) if reused else ids, max_new_tokens=1)
        assert model.generate.stats.num_reused_tokens == reused


def test_compiled(new_reports):
    original, ours = both(tiny(num_hidden_layers=1), eager=False)
    for inputs in (padded(5), padded(3, 6)):
        assert_same(*(model.generate(**inputs, max_new_tokens=9) for model in (ours, original)))
    assert [(each.role, each.lowering) for each in new_reports()] == [
        ("target", "cpu"),
        ("draft", "cpu"),
    ]


@on_ranks(2)
def test_on_ranks():
    original, ours = both(tiny(), mesh=dist.group.WORLD)
    for settings in ({}, {"no_repeat_ngram_size": 2, "eos_token_id": [*range(0, 97, 9)]}):
        outputs = (
            m.generate(**padded(3, 8), max_new_tokens=9, **settings) for m in (ours, original)
        )
        assert_same(*outputs)
        assert ours.generate.stats.num_drafts
