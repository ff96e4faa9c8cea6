"""`specfx generate --jsonl` and `--resume`."""

import json

import pytest

ROWS = [
    {"id": "long", "prompt": "One", "max_tokens": 9},
    {"id": "short", "prompt": "Two", "max_tokens": 2, "logprobs": True, "top_logprobs": 3},
    {"prompt": "Three", "stop": ["7"], "logit_bias": {"22": 99}},
]


@pytest.fixture
def generate(run, tmp_path):
    (prompts := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return lambda *flags: run(
        "generate", "target", "--prompts", prompts, "--option", "eager=true", *flags
    )


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_answer_is_written_when_it_is_finished(generate):
    status, out, messages = generate("--jsonl")
    lines = parsed(out)
    assert [(each["index"], each["id"], each["cut"]) for each in lines] == [
        (2, None, False),
        (1, "short", True),
        (0, "long", True),
    ]
    assert [len(each) for each in lines[1]["logprobs"]] == [3, 3]
    outputs = json.loads(generate("--json")[1])["outputs"]
    assert all(outputs[line["index"]].items() <= line.items() for line in lines)
    assert (status, "3/3" in messages, "2 of 3 answers were cut" in messages) == (0, True, True)


SAVED = {
    "carriage returns": lambda lines: lines[0].replace("\n", "\r\r") + lines[1][:50],
    "torn": lambda lines: lines[0] + lines[1][:50],
    "torn at its start": lambda lines: lines[0] + lines[1][:3],
    "without a last line ending": lambda lines: lines[0].rstrip(),
    "by an editor on Windows": lambda lines: "\ufeff" + lines[0].replace("\n", "\r\n\r\n"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_run_is_resumed(how, generate, tmp_path):
    whole, file = generate("--jsonl")[1], tmp_path / "answers.jsonl"
    file.write_bytes(SAVED[how](whole.splitlines(keepends=True)).encode())
    status, out, messages = generate("--resume", file, "--draft", "ngram")
    assert (status, out, "11 tokens at" in messages) == (0, "", True)
    lines = [json.loads(line) for line in file.read_text("utf-8-sig").splitlines() if line]
    assert [(each["index"], each["tokens"]) for each in lines] == [
        (each["index"], each["tokens"]) for each in parsed(whole)
    ]
    assert "has all 3 answers" in generate("--resume", file)[2]


def test_a_file_of_anything_else_is_refused_and_left_as_it_is(generate, tmp_path):
    file = tmp_path / "answers.jsonl"
    assert generate("--resume", file)[0] == 0
    answers = file.read_bytes()
    for content, flags, message in [
        (answers + b'{"format": "spec', ["--temperature", 1], "another prompt, target or setting"),
        (answers.decode().encode("utf-16"), [], "line 1 of"),
        (answers.replace(b"\n", b""), [], "line 1 of"),
        (answers + b"my notes", [], "line 4 of"),
        (answers.replace(b'version": 1', b'version": 2'), [], "version"),
    ]:
        file.write_bytes(content)
        status, _, messages = generate("--resume", file, *flags)
        assert (status, message in messages, file.read_bytes()) == (2, True, content)
    assert "cannot resume" in generate("--resume", tmp_path)[2]


@pytest.mark.slow
def test_the_first_rank_writes_the_lines(generate, tmp_path):
    assert generate("--resume", tmp_path / "answers", "--tp", 2)[0] == 0
    ours, alone = parsed((tmp_path / "answers").read_text()), parsed(generate("--jsonl")[1])
    assert [each["tokens"] for each in ours] == [each["tokens"] for each in alone]
