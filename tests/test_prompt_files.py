import json

import pytest

import specfx
from specfx.cli.prompt_files import MAX_BYTES, read_prompts

PROMPTS = ["Grüße aus Köln", "  indented, with\u2028a separator", '"quoted" 😀']
FORMS = {
    "prompts.txt": PROMPTS,
    "prompts.jsonl": [json.dumps(prompt, ensure_ascii=False) for prompt in PROMPTS],
    "objects.txt": [json.dumps({"id": 1, "prompt": prompt}) for prompt in PROMPTS],
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n \t\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_files_as_people_save_them(tmp_path, name, newline, encoding):
    (tmp_path / name).write_bytes((newline + newline.join(FORMS[name])).encode(encoding))
    assert read_prompts(tmp_path / name) == PROMPTS


def test_every_kind_of_entry(tmp_path):
    chat = [{"role": "user", "content": "two\nlines"}]
    entries = ["a", {"text": "b"}, [1, 2], {"messages": chat}]
    (tmp_path / "lines.jsonl").write_text("\n".join(map(json.dumps, entries)))
    (tmp_path / "array.json").write_text(json.dumps(entries, indent=2))
    assert read_prompts(tmp_path / "lines.jsonl") == ["a", "b", [1, 2], chat]
    assert read_prompts(tmp_path / "array.json") == ["a", "b", [1, 2], chat]
    for only in ([1, 2], chat):
        (tmp_path / "one.jsonl").write_text(json.dumps(only))
        assert read_prompts(tmp_path / "one.jsonl") == [only]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\r\n", "no prompts"),
        ("a.txt", b"fine\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.txt", b"some text and one \0 byte", "NUL"),
        ("a.jsonl", b'"a"\n\n{"prompt": "b",}', "line 3 is not one whole JSON value"),
        ("a.jsonl", b'{"question": "a"}', 'line 1 has no "prompt"'),
        ("a.jsonl", b'{"prompt": 5}', "line 1 is not a string"),
        ("a.jsonl", b'{"prompt": " "}', "line 1 is an empty prompt"),
        ("a.jsonl", b"[" * 100_000, "too deeply nested"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(specfx.ArgumentError, match=f"{name}: .*{message}"):
        read_prompts(tmp_path / name)


def test_a_huge_file_is_refused(tmp_path):
    with open(tmp_path / "huge.txt", "wb") as file:
        file.truncate(10 * MAX_BYTES)
    with pytest.raises(specfx.ArgumentError, match="limit of 64 MiB"):
        read_prompts(tmp_path / "huge.txt")
