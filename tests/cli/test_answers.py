"""What `specfx generate` prints for each row, and what is left when a run is cut short."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import count

import pytest
import transformers

import specfx
from specfx.cli import arguments
from specfx.decode.loop import Loop
from specfx.decode.sequence import SeqState
from tests.support.models import byte_tokenizer, plain_decoding

EAGER = ["--option", "eager=true"]


@pytest.fixture(scope="module")
def oracle(checkpoints):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints / "target")
    tokenizer = byte_tokenizer()
    return lambda text, tokens: plain_decoding(model, tokenizer.encode(text), tokens)


def saved(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def test_a_rows_own_keys_are_applied(run, checkpoints, tmp_path, oracle):
    folder = shutil.copytree(checkpoints / "target", tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text("{{ tools[0].name if tools }}{{ mood }}" + template.read_text())
    rows = [
        {"id": "r0", "prompt": "a", "max_new_tokens": 4},
        {"id": 1, "prompt": "a", "tools": [{"name": "f"}], "chat_template_kwargs": {"mood": "!"}},
        {"custom_id": "r2", "url": "/v1/completions", "body": {"prompt": "a"}},
        {"prompt": "a", "logit_bias": {"9": 1e9}, "temperature": 1, "seed": 5},
    ]
    request = [folder, "--prompts", saved(tmp_path, rows), "--max-new-tokens", 6, *EAGER]
    code, out, _ = run("generate", *request, "--json")
    assert [(o["id"], o["tokens"], o["seed"]) for o in json.loads(out)["outputs"]] == [
        ("r0", oracle("<user>a<assistant>", 4), None),
        (1, oracle("f!<user>a<assistant>", 6), None),
        ("r2", oracle("a", 6), None),
        (None, [9] * 6, 5),
    ]
    assert (code, json.loads(out)["complete"]) == (0, True)
    assert "--- 3 of 4: r2 ---\n" in run("generate", *request)[1]
    with pytest.warns(specfx.SpecfxWarning, match="applies a row's own chat, logit_bias"):
        assert arguments.gather_prompts(None, tmp_path / "rows.jsonl")[1].tools == [{"name": "f"}]


def cut_short(monkeypatch, stop, after_steps):
    """`stop` is called between two steps of the loop."""
    run, steps = Loop.run, count(1)

    def run_until(*arguments):
        for progress in run(*arguments):
            yield progress
            if next(steps) == after_steps:
                stop()

    monkeypatch.setattr(Loop, "run", run_until)


def fail():
    raise specfx.SpecfxError("planted")


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (partial(signal.default_int_handler, signal.SIGINT, None), 130),
        (partial(signal.raise_signal, signal.SIGTERM), 143),
        (fail, 1),
    ],
    ids=["ctrl-c", "sigterm", "error"],
)
def test_finished_answers_outlive_the_run(run, monkeypatch, tmp_path, oracle, stop, status):
    rows = [{"id": n, "prompt": str(n), "max_tokens": 2 if n == 17 else 3} for n in range(24)]
    request = ["generate", "target", "--prompts", saved(tmp_path, rows), "--raw", *EAGER]
    cut_short(monkeypatch, stop, after_steps=5)
    code, out, _ = run(*request, "--json")
    document = json.loads(out)
    assert (code, document["complete"]) == (status, False)
    assert [(o["id"], o["tokens"], o["finish_reason"]) for o in document["outputs"]] == [
        *((n, oracle(str(n), 3), "length") for n in range(16)),
        (16, [], "abort"),
        (17, oracle("17", 2), "length"),
    ]
    cut_short(monkeypatch, stop, after_steps=5)
    code, out, _ = run(*request)
    assert code == status
    assert out.endswith(f"\n--- 18 of 24: 17 ---\n{document['outputs'][17]['text']}\n")


@pytest.fixture
def spoil(monkeypatch):
    """Ends the sequences of the given rows after two new tokens, as the loop does on bad logits."""
    extend = SeqState.extend

    def spoil(*rows):
        def extend_until(sequence, tokens):
            gained = extend(sequence, tokens)
            if sequence.row in rows and len(sequence.tokens) == 3:
                sequence.error = "a NaN"
            return gained

        monkeypatch.setattr(SeqState, "extend", extend_until)

    return spoil


@pytest.mark.filterwarnings("always::specfx.SpecfxWarning")
def test_an_error_ends_one_request_alone(run, spoil, checkpoints, oracle):
    spoil(0)
    prompts = ["--prompt", "a", "--prompt", "b", "--max-new-tokens", 5]
    code, out, err = run("generate", "target", *prompts, "--raw", "--json", *EAGER)
    outputs = [(o["tokens"], o["finish_reason"]) for o in json.loads(out)["outputs"]]
    assert (code, outputs) == (1, [(oracle("a", 2), "error"), (oracle("b", 5), "length")])
    assert "prompt 1 of 2 ended early: a NaN" in err
    spoil(0, 1)
    with pytest.raises(specfx.SpecfxError, match="a NaN"):
        specfx.Speculator(checkpoints / "target", eager=True).generate(["a", "b"])


@pytest.mark.parametrize(
    ("pair", "value"),
    [
        ("moe=None", None),
        ("moe=null", None),
        ("moe=True", True),
        ("replicated=['*Norm*']", ["*Norm*"]),
        ("dump_dir=123", "123"),
    ],
)
def test_an_option_is_spelt_as_in_python_or_json(pair, value):
    assert list(arguments.backend_options([pair]).values()) == [value]


def command(checkpoints, *rest):
    return [sys.executable, "-m", "specfx", "generate", checkpoints / "target", *EAGER, *rest]


@pytest.mark.slow
def test_the_answers_come_when_nobody_reads_the_progress(checkpoints, oracle):
    reading, writing = os.pipe()
    os.close(reading)
    request = command(checkpoints, "--prompt", "a", "--raw", "--max-new-tokens", "4", "--json")
    done = subprocess.run(request, stdout=subprocess.PIPE, stderr=writing, timeout=300)
    os.close(writing)
    assert (done.returncode, json.loads(done.stdout)["outputs"][0]["tokens"]) == (0, oracle("a", 4))


@pytest.mark.slow
def test_finished_answers_outlive_the_ranks(checkpoints, tmp_path, oracle):
    rows = [{"prompt": "a", "max_tokens": 2 if n < 16 else 250} for n in range(2000)]
    request = command(checkpoints, "--prompts", saved(tmp_path, rows), "--raw", "--json", "--tp=2")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(request, stdout=subprocess.PIPE, env=environment) as process:
        deadline = time.monotonic() + 240
        while process.poll() is None and time.monotonic() < deadline:
            if any(path.read_text().count("\n") >= 16 for path in tmp_path.glob("*/answers")):
                break
            time.sleep(0.05)
        process.terminate()
        outputs = json.loads(process.communicate(timeout=60)[0])["outputs"]
    assert (process.returncode, [o["tokens"] for o in outputs[:16]]) == (143, [oracle("a", 2)] * 16)
    assert not list(tmp_path.glob("specfx-*"))


def test_a_long_prompt_is_refused_before_the_weights_load(run, monkeypatch):
    monkeypatch.setattr(
        "specfx.decode.loading.checkpoints.Checkpoint.load", lambda *_: pytest.fail("loaded")
    )
    status, _, messages = run("generate", "target", "--prompt", "a", "--prompt", "a" * 2000)
    assert status == 2
    assert "prompt 2 of 2 has" in messages
