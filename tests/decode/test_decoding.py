"""Speculation gives exactly the tokens of transformers' own greedy `generate`."""

import copy
import warnings

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import specfx
from specfx.decode.text import TextStream
from tests.support.aten_work import declined_unexpectedly
from tests.support.models import (
    FAMILIES,
    KERNELS,
    VOCAB,
    byte_tokenizer,
    noisy_copy,
    plain_decoding,
    random_prompt,
    sweep_of,
    tiny,
)

PROMPTS = [random_prompt(length) for length in (1, 9, 30)]


def assert_plain(speculator, model, prompts=PROMPTS, count=20, eos=None):
    result = speculator.generate(prompts, count, eos_token_id=eos)
    assert result.tokens == [plain_decoding(model, prompt, count, eos) for prompt in prompts]
    return result


@pytest.fixture(scope="module")
def target():
    return tiny(dtype=torch.float64)


@pytest.mark.parametrize("family", sweep_of(FAMILIES, "llama", "gemma2"))
def test_each_family_as_one_compiled_graph(family, new_reports):
    model = tiny(family)
    speculator = specfx.Speculator(model, noisy_copy(model), 3, draft_eager=True)
    stats = assert_plain(speculator, model).stats
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert_plain(speculator, model, PROMPTS[:1], count=2)
    (report,) = new_reports()
    assert report.kernels == KERNELS[family] | {"cached_attention": 2}
    assert not declined_unexpectedly(report, family)
    assert "copy_" not in report.aten_ops


def test_a_window_that_only_the_mask_knows():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny("qwen2_moe", **sizes, shared_expert_intermediate_size=16, **FAMILIES["qwen2"])
    assert "sliding_attention" in model.config.layer_types
    assert_plain(specfx.Speculator(model, "ngram", 3), model)


def test_one_graph_for_each_model_serves_every_request(new_reports):
    model = tiny(max_position_embeddings=2048, num_hidden_layers=1)
    speculator = specfx.Speculator(model, noisy_copy(model, 0.02), 4)
    accepted = set()

    def note(chunk):
        accepted.add(len(chunk.tokens) - 1)

    for length in range(1, 61, 3):
        prompt = random_prompt(length)
        assert speculator.generate([prompt], 16, on_chunk=note).tokens == [
            plain_decoding(model, prompt, 16)
        ]
    assert accepted == {0, 1, 2, 3, 4}
    assert_plain(speculator, model, [random_prompt(n) for n in (2, 1100, 1, 479, 5)], count=6)
    with torch.inference_mode():
        assert_plain(speculator, model)
    assert [(report.role, report.lowering) for report in new_reports()] == [
        ("target", "cpu"),
        ("draft", "cpu"),
    ]

    with torch.no_grad():
        model.lm_head.weight.neg_()
    assert_plain(speculator, model)


@pytest.mark.slow
def test_bfloat16_tokens_do_not_depend_on_the_drafter_or_the_batch():
    model = tiny(dtype=torch.bfloat16)
    speculator = specfx.Speculator(model, noisy_copy(model), 0, draft_eager=True)
    alone = [speculator.generate([prompt], 60).tokens[0] for prompt in PROMPTS]
    for speculator.num_draft_tokens in (1, 4, 9, "auto"):
        assert speculator.generate(PROMPTS, 60).tokens == alone


DRAFTERS = {
    "none": lambda target: None,
    "ngram": lambda target: "ngram",
    "itself": lambda target: target,
    "noisy": noisy_copy,
    "unrelated": lambda target: tiny("gpt2", seed=5),
}


@pytest.mark.parametrize("length", [1, 5, "auto"])
@pytest.mark.parametrize("name", DRAFTERS)
def test_any_drafter(target, name, length):
    assert_plain(specfx.Speculator(target, DRAFTERS[name](target), length, eager=True), target)


def test_a_copy_is_always_accepted(target):
    speculator = specfx.Speculator(target, copy.deepcopy(target), 3, eager=True)
    stats = assert_plain(speculator, target, count=21).stats
    assert (stats.num_drafts, stats.num_draft_tokens, stats.num_accepted_tokens) == (15, 45, 45)
    assert (stats.mean_acceptance_length, stats.acceptance_by_position) == (4, [1, 1, 1])
    assert (stats.num_new_tokens, stats.num_rounds) == (63, 5)


def test_a_stop_anywhere_in_a_round(target):
    speculator = specfx.Speculator(target, target, 4, eager=True)
    tokens = plain_decoding(target, PROMPTS[1], 12)
    for count, token in enumerate(tokens, 1):
        assert assert_plain(speculator, target, count=count).finish_reasons == ["length"] * 3
        assert assert_plain(speculator, target, eos=token).finish_reasons[1] == "stop"
    assert speculator.generate(PROMPTS, 0).tokens == [[], [], []]


def test_the_models_stop_tokens_are_the_default():
    model = tiny()
    tokens = plain_decoding(model, PROMPTS[1], 12)
    model.generation_config.eos_token_id = [tokens[6], tokens[3]]
    speculator = specfx.Speculator(model, eager=True)
    assert speculator.generate([PROMPTS[1]], 12).tokens == [tokens[:4]]
    assert speculator.generate([PROMPTS[1]], 12, eos_token_id=torch.tensor(tokens[1:3])).tokens == [
        tokens[:2]
    ]
    assert speculator.generate([PROMPTS[1]], 12, eos_token_id=None).tokens == [tokens]


def test_more_prompts_than_one_batch_holds(target):
    speculator = specfx.Speculator(target, noisy_copy(target), 3, max_batch_size=2, eager=True)
    assert_plain(speculator, target, [random_prompt(n) for n in (4, 1, 17, 2, 8)], count=9)


def test_generation_ends_at_the_context_with_a_warning():
    model = tiny("gpt2", max_position_embeddings=16)
    speculator = specfx.Speculator(model, model, 5, eager=True)
    with pytest.warns(specfx.SpecfxWarning, match="context of 16 tokens"):
        result = speculator.generate([PROMPTS[1]], 10**12)
    assert (result.tokens, result.finish_reasons) == (
        [plain_decoding(model, PROMPTS[1], 7)],
        ["context"],
    )


@pytest.mark.parametrize("settings", [{"draft_max_len": 16}, {}])
def test_sequences_outgrow_the_drafter(target, settings):
    drafter = noisy_copy(target) if settings else tiny("gpt2", max_position_embeddings=16)
    result = assert_plain(specfx.Speculator(target, drafter, 4, eager=True, **settings), target)
    assert result.stats.notes == ["no drafts beyond the drafter's limit of 16 tokens"]


def test_the_users_model_is_as_it_was():
    model, ids = tiny("gpt2").train(), torch.tensor([PROMPTS[2]])
    expected, config = (
        plain_decoding(copy.deepcopy(model).eval(), PROMPTS[2], 8),
        model.config.to_dict(),
    )
    speculator = specfx.Speculator(model, model, 2, eager=True)
    result = speculator.generate(ids, 8, on_chunk=lambda _: model(ids))
    assert result.tokens == [expected]
    assert all(module.training for module in model.modules())
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, "sdpa")


def test_an_interrupted_call_leaves_nothing_behind(target):
    def interrupt(chunk):
        if len(chunk.tokens) > 1:
            raise KeyboardInterrupt

    speculator = specfx.Speculator(target, target, 3, eager=True)
    with pytest.raises(KeyboardInterrupt):
        speculator.generate(PROMPTS[::-1], on_chunk=interrupt)
    assert assert_plain(speculator, target).stats.acceptance_by_position[0] == 1


def data_dependent(module, inputs, output):
    return output if output.sum().item() > 0 else output + 0


@pytest.fixture
def untraceable_pair():
    model = tiny(num_hidden_layers=1)
    drafter = noisy_copy(model)
    drafter.model.embed_tokens = model.model.embed_tokens
    drafter.model.norm.register_forward_hook(data_dependent)
    return model, drafter


def test_an_eager_drafter_that_shares_the_targets_embedding(untraceable_pair, new_reports):
    frames = counters["frames"]["total"]
    speculator = specfx.Speculator(*untraceable_pair, 3, draft_eager=True)
    assert assert_plain(speculator, untraceable_pair[0]).stats.num_accepted_tokens
    assert [(report.role, report.lowering) for report in new_reports()] == [("target", "cpu")]
    assert counters["frames"]["total"] <= frames + 1


def test_a_drafter_that_does_not_compile_runs_eagerly(untraceable_pair, new_reports):
    speculator = specfx.Speculator(*untraceable_pair, 3, eager=True, draft_options={"eager": False})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert assert_plain(speculator, untraceable_pair[0]).stats.num_accepted_tokens
    (warning,) = (w for w in caught if w.category is specfx.SpecfxWarning)
    assert "data-dependent" in str(warning.message).lower()
    assert [(report.role, report.lowering) for report in new_reports()] == [("draft", "eager")]


def test_a_target_that_does_not_compile_raises(untraceable_pair):
    with pytest.raises(specfx.CompileError, match="the target model failed to compile"):
        specfx.Speculator(untraceable_pair[1]).generate(PROMPTS)


def test_chunks_add_up_to_the_result(checkpoints):
    speculator = specfx.Speculator(checkpoints / "target", checkpoints / "draft", 3, eager=True)
    chunks = []
    result = speculator.generate(["Grüße", "a longer prompt"], 40, on_chunk=chunks.append)
    for index, (tokens, text) in enumerate(zip(result.tokens, result.texts, strict=True)):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert [token for chunk in own for token in chunk.tokens] == tokens
        assert "".join(chunk.text for chunk in own) == text == speculator.tokenizer.decode(tokens)
        assert [chunk.finish_reason for chunk in own] == [None] * (len(own) - 1) + ["length"]


def test_a_character_is_held_back_until_it_is_whole():
    tokenizer = byte_tokenizer()
    stream = TextStream(tokenizer, tokenizer.encode("日本"))
    pieces = [stream.push([token], last=False) for token in tokenizer.encode("é 😀!")]
    assert pieces == ["", "é", " ", "", "", "", "😀", "!"]


@pytest.mark.parametrize("prompt", ["a😀你好", "你好é", "a"])
def test_an_answer_in_bytes_after_a_prompt_in_bytes(prompt):
    vocab = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 259, "a": 260}
    vocab |= {f"<0x{byte:02X}>": byte + 3 for byte in range(256)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=[])
    stream = TextStream(tokenizer, tokenizer.encode(prompt))
    tokens = [*(byte + 3 for byte in "世界".encode()), 259, 260]
    assert "".join(stream.push([token], last=False) for token in tokens) == "世界 a"


@pytest.mark.slow
def test_a_model_that_changes_is_compiled_again(new_reports):
    model = tiny(dtype=torch.bfloat16, num_hidden_layers=1)
    speculator = specfx.Speculator(model, "ngram", 3)
    model.float().resize_token_embeddings(VOCAB + 20, mean_resizing=False)
    assert_plain(speculator, model, [[VOCAB + 10, 3]], count=40)
    model.model.norm.register_forward_hook(lambda _, __, out: -out)
    assert_plain(speculator, model)
    assert [report.kernels["cached_attention"] for report in new_reports()] == [1, 1]


def test_a_callback_cannot_start_another_generation(target):
    speculator = specfx.Speculator(target, target, 3, eager=True)
    with pytest.raises(specfx.SpecfxError, match="own callbacks"):
        speculator.generate(PROMPTS, on_chunk=lambda _: speculator.generate(PROMPTS[:1]))
    assert_plain(speculator, target)


def test_with_dynamo_switched_off(target):
    with (
        torch._dynamo.config.patch(disable=True),
        pytest.warns(specfx.SpecfxWarning, match="no graph"),
    ):
        assert_plain(specfx.Speculator(target), target)


def test_chat_templates(checkpoints):
    speculator = specfx.Speculator(checkpoints / "target", eager=True)
    expected = speculator.generate(["<user>hi<assistant>"], 8).tokens
    assert speculator.generate("hi", 8, chat=True).tokens == expected
    assert speculator.generate([[{"role": "user", "content": "hi"}]], 8).tokens == expected
    assert speculator.generate(["hi"], 8).tokens != expected


@pytest.mark.parametrize("sizes", [(256, 300), (300, 256)])
def test_one_tokenizer_with_differently_padded_vocabularies(sizes, tmp_path):
    models = [tiny(vocab_size=size, seed=size) for size in sizes]
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(tmp_path / name)
        byte_tokenizer().save_pretrained(tmp_path / name)
    speculator = specfx.Speculator(tmp_path / "a", tmp_path / "b", 4, eager=True)
    assert_plain(speculator, models[0], [[sizes[0] - 1, VOCAB]], count=40)
