import json
import subprocess
import sys

import pytest
import transformers

from specfx.cli import terminal
from tests.support.heads import Eagle3
from tests.support.models import byte_tokenizer, plain_decoding, tiny

EAGER = ["--option", "eager=true"]


def expected_answers(checkpoints, texts, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints / "target")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints / "target")
    tokens = [plain_decoding(model, tokenizer.encode(text), count) for text in texts]
    return tokens, [tokenizer.decode(each) for each in tokens]


def test_generate_compiles_both_models_and_prints_only_json(checkpoints):
    command = [sys.executable, "-m", "specfx", "generate", "target", "--draft", "draft", "--json"]
    command += ["--prompts", "-", "--max-new-tokens", "12", "--num-draft-tokens", "3", "--report"]
    done = subprocess.run(
        command,
        input="one\r\n\r\ntwo\r\n".encode("utf-16"),
        cwd=checkpoints,
        capture_output=True,
        timeout=300,
    )
    progress, document = done.stderr.decode(), json.loads(done.stdout)
    tokens, texts = expected_answers(
        checkpoints, ["<user>one<assistant>", "<user>two<assistant>"], 12
    )
    assert (document["format"], document["format_version"]) == ("specfx.generate", 1)
    assert [(out["tokens"], out["text"]) for out in document["outputs"]] == list(
        zip(tokens, texts, strict=True)
    )
    assert document["stats"]["mean_acceptance_length"] > 1
    assert [(r["role"], r["lowering"]) for r in document["reports"]] == [
        ("target", "cpu"),
        ("draft", "cpu"),
    ]
    for words in ("Compiling the drafter", "draft graph, lowering cpu", "tokens/s", "acceptance"):
        assert words in progress


def test_a_head_is_told_from_its_checkpoint_and_its_wiring_is_reported(run, checkpoints, tmp_path):
    head = Eagle3(taps=(0, 1))
    head.config["transformer_layer_config"]["vocab_size"] = 256
    arguments = ["target", "--draft", head.save(tmp_path), "--prompt", "one", "--raw", *EAGER]
    arguments += ["--max-new-tokens", 5, "--draft-flag", "norm_output=true", "--json"]
    code, out, err = run("generate", *arguments, "--draft-taps", "1, final", "--report")
    document = json.loads(out)
    assert [document["outputs"][0]["tokens"]] == expected_answers(checkpoints, ["one"], 5)[0]
    assert (code, document["wiring"]["taps"]) == (0, [1, "final"])
    assert document["wiring"]["flags"]["norm_output"]
    assert "lm_head: borrowed, since the drafter has none of its own" in err
    code, out, _ = run("bench", *arguments, "--no-inductor")
    assert (code, json.loads(out)["lossless"]) == (0, True)


def test_answers_stream_in_order(run, checkpoints):
    prompts = ["--prompt", "[bold]one", "--prompt", "two"]
    code, out, _ = run(
        "generate",
        "target",
        "--draft",
        "draft",
        *prompts,
        "--raw",
        "--max-new-tokens",
        20,
        "--num-draft-tokens",
        3,
        *EAGER,
    )
    _, texts = expected_answers(checkpoints, ["[bold]one", "two"], 20)
    assert (code, out) == (0, f"--- 1 of 2 ---\n{texts[0]}\n--- 2 of 2 ---\n{texts[1]}\n")


def test_text_cannot_steer_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.write("a\x1b[2J\tb\r\n")
    assert capsys.readouterr().out == "a\\x1b[2J\tb\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["target", "--prompt", "a", "--option", "lowring=cpu"], "did you mean 'lowering'"),
        (["target", "--prompt", "a", "--option", "eager"], "KEY=VALUE"),
        (["target", "--prompt", "a", "--option", "role=draft"], "role itself"),
        (["target", "--prompt", "a", "--drafts", "ngram"], "--draft"),
        (["target", "--prompt", "a", "--num-draft-tokens", "lots"], "not 'lots'"),
        (["target", "--prompt", "a", "--dtype", "int8"], "dtype cannot be 'int8'"),
        (["./missing", "--prompt", "a"], "there is no such folder"),
        ([".", "--prompt", "a"], "has no config.json"),
        (["target"], "give --prompt TEXT or --prompts FILE"),
        (["target", "--prompt", " "], "the prompt is empty"),
        (["target", "--prompt", "x" * 300], "context of 256 tokens"),
        (["target", "--prompts", "missing.txt"], "missing.txt: No such file"),
        (["target", "--prompts", "target"], "target: Is a directory"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_one_message(run, arguments, message):
    code, out, errors = run("generate", *arguments)
    assert (code, out) == (2, "")
    assert message in errors
    assert errors.lower().count("error") == 1


def test_bench(run):
    arguments = [
        "bench",
        "target",
        "--prompt",
        "hello",
        "--max-new-tokens",
        8,
        "--no-inductor",
        *EAGER,
    ]
    code, out, _ = run(*arguments, "--draft", "draft", "--num-draft-tokens", 2, "--json")
    results = json.loads(out)
    assert (code, results["format_version"], results["lossless"]) == (0, 1, True)
    assert len(results["tokens_per_second"]) == 4
    assert list(results["reading_ms"]) == ["1", "5"]
    assert {name: list(ms) for name, ms in results["step_ms"].items()} == {
        "specfx": ["1", "5"],
        "eager": ["1", "5"],
    }
    assert results["memory"]["cache"] == (len("<user>hello<assistant>") + 8) * 2 * (2 * 2 * 12 * 4)

    code, out, _ = run(*arguments, "--draft", "ngram")
    assert code == 0
    assert "transformers, assisted" in out


def test_bench_goes_on_without_a_peer_that_refuses_the_pair(run, tmp_path):
    tiny(vocab_size=300).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    arguments = ["--prompt", "hello", "--max-new-tokens", 4, "--no-inductor", "--json", *EAGER]
    code, out, _ = run("bench", "target", "--draft", tmp_path, *arguments)
    assert code == 0
    assert json.loads(out)["notes"][0].startswith("transformers, assisted did not run")


def test_a_seed_gives_the_same_text_with_and_without_a_drafter(run):
    request = ["generate", "target", "--prompt", "one", "--prompt", "two", "--json", *EAGER]
    request += ["--max-new-tokens", 12, "--temperature", 0.9, "--top-k", 50, "--top-p", 0.95]
    request += ["--min-p", 0.01, "--repetition-penalty", 1.2, "--logit-bias", "7=-inf"]
    code, out, err = run(*request)
    outputs = json.loads(out)["outputs"]
    seeds = [word for output in outputs for word in ("--seed", str(output["seed"]))]
    assert (code, " ".join(seeds) in err) == (0, True)
    _, out, _ = run(*request, *seeds, "--draft", "draft", "--num-draft-tokens", 3)
    assert json.loads(out)["outputs"] == outputs
    _, out, _ = run(*request, "--logit-bias", "9=1e9", "--draft", "draft", "--acceptance", "block")
    assert json.loads(out)["outputs"][0]["tokens"] == [9] * 12


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-p", 2], "top_p must be from 0 to 1"),
        (["--logit-bias", "the=1"], "takes ID=BIAS"),
        (["--seed", 1, "--seed", 2], "one for each of the 1 prompts"),
        (["--acceptance", "blok"], "did you mean 'block'"),
    ],
)
def test_bad_sampling_is_refused_before_a_model_is_looked_for(run, flags, message):
    code, _, err = run("generate", "./absent", "--prompt", "one", *flags)
    assert (code, message in err) == (2, True)
