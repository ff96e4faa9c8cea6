"""GGUF files give the model that they hold, or an error that names the cause."""

import json
import struct

import gguf
import pytest
import torch
import transformers

import specfx
from specfx.decode.loading.arguments import Loading
from specfx.decode.loading.opening import open_checkpoint
from tests.support import STORED
from tests.support.gguf_files import model_for, write_gguf
from tests.support.models import byte_tokenizer, random_prompt

IDS = torch.tensor([random_prompt(12)])
pytestmark = pytest.mark.usefixtures("no_grad")


def opened(path):
    return open_checkpoint(path, "target", Loading(dtype=torch.float32))


def assert_holds(path, model):
    torch.testing.assert_close(
        opened(path).load()(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0
    )


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf"
    return write_gguf(path, model := model_for()), model


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "granite",
        "granitemoe",
        "mixtral",
        "gemma2",
        "gemma3_text",
    ],
)
def test_each_architecture_gives_the_model_that_was_written(family, tmp_path):
    factors = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
    overrides = factors | {"residual_multiplier": 0.5} if "granite" in family else {}
    overrides |= (
        {"query_pre_attn_scalar": 16, "head_dim": 16, "sliding_window": 4}
        if "gemma" in family
        else {}
    )
    model = model_for(family, tie_word_embeddings=family in ("qwen3", "gemma2"), **overrides)
    assert_holds(write_gguf(tmp_path / "m.gguf", model, "q5_1", {"token_embd": "q6_k"}), model)


def test_transformers_own_reader_finds_the_same_model(file):
    path, _ = file
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    assert_holds(path, theirs)


def test_scalings_of_rope_are_applied(tmp_path):
    original = {"original_max_position_embeddings": 16, "rope_theta": 500.0, "factor": 8.0}
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = model_for(rope_parameters={"rope_type": "llama3", **original, **bands})
    divisors = 500 ** -(torch.arange(0, 64, 2) / 64) / model.model.rotary_emb.inv_freq
    assert_holds(
        write_gguf(tmp_path / "a.gguf", model, tensors={"rope_freqs.weight": divisors}), model
    )

    model = model_for(rope_parameters={"rope_type": "yarn", **original})
    stated = {"type": "yarn", "factor": 8.0, "original_context_length": 16}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in stated.items()}
    assert_holds(write_gguf(tmp_path / "b.gguf", model, metadata=metadata), model)


def test_a_split_file_opens_by_any_part_and_needs_them_all(tmp_path):
    write_gguf(tmp_path / "m.gguf", model := model_for(), split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    assert_holds(first, model)
    assert_holds(third, model)
    second.unlink()
    with pytest.raises(specfx.ArgumentError, match=f"there is no file .*{second.name}"):
        opened(first)


def test_a_hub_name_picks_the_file_of_its_type(file, tmp_path, monkeypatch):
    path, model = file
    for name in ("tiny-q8_0.gguf", "mmproj-Q8_0.gguf", "tiny-Q8_0_L.gguf", "tiny-IQ8_0.gguf"):
        (tmp_path / name).write_bytes(path.read_bytes() if name == "tiny-q8_0.gguf" else b"")
    monkeypatch.setattr(
        "specfx.decode.loading.gguf.files.snapshot_download", lambda *_, **__: tmp_path
    )
    assert_holds("owner/repo:Q8_0", model)
    with pytest.raises(specfx.ArgumentError, match="one GGUF file of Q4_K_M, and has none"):
        opened("owner/repo:Q4_K_M")


def test_a_file_of_llama_cpps_quantiser_gives_what_transformers_reads_in_it():
    """Some of its weights are too narrow for the K types, so the quantiser fell back on others."""
    path = STORED / "quantised" / "tiny-Q4_K_M.gguf"
    kinds = {each.tensor_type.name for each in gguf.GGUFReader(path).tensors}
    assert kinds == {"F32", "Q4_K", "Q6_K", "Q5_0", "Q8_0"}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32, head_dim=16
    )
    assert_holds(path, theirs)


def test_a_rarer_type_is_widened_and_the_report_says_so(tmp_path, new_reports):
    path = write_gguf(tmp_path / "m.gguf", model := model_for(), formats={"ffn_up": "q3_k"})
    with pytest.warns(specfx.SpecfxWarning, match="which is (Q3_K|paired .*), so it is widened"):
        assert_holds(path, model)
    with pytest.warns(specfx.SpecfxWarning, match="Q3_K|paired"):
        specfx.Speculator(path).warm_up()
    rare, partner = (each.reason for each in new_reports()[0].declined)
    assert ("which is Q3_K" in rare, "gate_proj.weight, which is paired" in partner) == (True, True)


def test_the_tokenizer_and_the_template_are_the_files(file, tmp_path):
    tokenizer = opened(file[0]).tokenizer()
    assert tokenizer.tokenize("ab12<end>") == ["ab", "1", "2", "<end>"]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "é"}])["input_ids"]
    assert tokenizer.decode(chat) == "<user>é<assistant>"

    stated = {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.eot_token_id": 5}
    other = opened(write_gguf(tmp_path / "m.gguf", model_for(), metadata=stated))
    assert other.tokenizer()("ab12")["input_ids"] == [258, 256, 257]
    assert other.load().generation_config.eos_token_id == [5, 258]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture is 'mamba'"),
        (
            {"metadata": {"llama.attention.sliding_window": 4}},
            "cannot apply its llama.attention.sli",
        ),
        ({"metadata": {"llama.expert_count": 8}}, "has no llama.expert_used_count"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "RoPE, which is 'longrope'"),
        ({"metadata": {"llama.block_count": None}}, "has no llama.block_count"),
        ({"metadata": {"llama.block_count": 2}}, "has no tensor blk.1."),
        ({"metadata": {"llama.block_count": 1 << 30}}, "the limit is 1024"),
        ({"metadata": {"llama.feed_forward_length": 1 << 20}}, r"ffn_gate.weight is \[512, 256\]"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "splits text as 'new'"),
        (
            {"tensors": {"blk.0.attn_sinks.weight": [1.0]}},
            "no place for its tensor blk.0.attn_sinks",
        ),
    ],
)
def test_what_specfx_cannot_apply_is_refused_by_name(written, cause, tmp_path):
    with pytest.raises(specfx.ArgumentError, match=cause):
        specfx.Speculator(write_gguf(tmp_path / "m.gguf", model_for(), **written))


def with_unknown_type(content):
    at = content.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    assert struct.unpack_from("<I", content, at) == (gguf.GGMLQuantizationType.Q8_0,)
    return content[:at] + struct.pack("<I", 999) + content[at + 4 :]


def with_endless_vocabulary(content):
    at = content.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8
    return content[:at] + struct.pack("<Q", 1 << 60) + content[at + 8 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-100], "truncated: it ends before the tensor output.weight does"),
        (lambda content: content[:900], "header of m.gguf is truncated or damaged"),
        (lambda content: content[:6], "header of m.gguf is truncated or damaged"),
        (with_endless_vocabulary, "header of m.gguf is truncated or damaged"),
        (with_unknown_type, "token_embd.weight has the unknown type 999"),
        (lambda _: b"", "not a GGUF file"),
        (lambda _: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(damage, cause, file, tmp_path):
    (tmp_path / "m.gguf").write_bytes(damage(file[0].read_bytes()))
    with pytest.raises(specfx.ArgumentError, match=cause):
        specfx.Speculator(tmp_path / "m.gguf")


def test_the_command_takes_a_file(file, run):
    asked = "--prompt", "ab", "--max-new-tokens", 3
    status, out, _ = run("generate", file[0], *asked, "--json", "--option", "eager=true")
    assert (status, len(json.loads(out)["outputs"][0]["tokens"])) == (0, 3)


def test_a_missing_compiler_is_named(file, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(
        specfx.ArgumentError, match="'no-such-compiler', named by CXX, was not found"
    ):
        specfx.Speculator(file[0])


def test_a_transformers_that_cannot_read_the_tokenizer_is_named(file, monkeypatch):
    monkeypatch.setattr(transformers, "__version__", "5.17.0")
    with pytest.raises(specfx.ArgumentError, match=r"needs transformers 5\.18 or later"):
        specfx.Speculator(file[0])


def test_special_tokens_keep_their_ids_whatever_their_letters(tmp_path):
    tokens = [
        *sorted(vocabulary := byte_tokenizer().get_vocab(), key=vocabulary.get),
        "ab",
        "<\uff5cUser\uff5c>",
        "<|endoftext|>",
    ]
    stated = {
        "tokens": tokens,
        "token_type": [1] * 257 + [3, 3],
        "merges": ["a b"],
        "eos_token_id": 257,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
    checkpoint = opened(write_gguf(tmp_path / "m.gguf", model_for(), metadata=metadata))
    tokenizer, text = checkpoint.tokenizer(), "".join(tokens[-3:])
    assert (tokenizer(text)["input_ids"], len(tokenizer)) == ([256, 257, 258], 259)
    assert tokenizer.decode([256, 257, 258]) == text
    assert checkpoint.load().generation_config.eos_token_id == [257, 258]


@pytest.mark.parametrize(("adds_space", "ids"), [(True, [1, 6]), (False, [1, 4])])
def test_a_sentencepiece_vocabulary(adds_space, ids):
    tokens = ["<unk>", "<s>", "</s>", "\u2581", "a", "b", "\u2581a"]
    stated = {"model": "llama", "tokens": tokens, "scores": [0.0] * 7, "bos_token_id": 1}
    stated |= {"add_space_prefix": adds_space, "token_type": [2, 3, 3, 1, 1, 1, 1]}
    from specfx.decode.loading.gguf.tokenizers import tokenizer_of  # needs transformers 5.18

    tokenizer = tokenizer_of(stated | {"general.architecture": "llama"})
    assert (tokenizer("a")["input_ids"], tokenizer.decode(ids[1:])) == (ids, "a")
