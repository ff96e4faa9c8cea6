import bz2
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import pytest

import specfx
from specfx.cli.prompts.files import MAX_BYTES, read_rows
from specfx.cli.prompts.rows import Row

PROMPTS = ["Grüße aus Köln", "  indented, with\u2028a separator", '"quoted" 😀']
FORMS = {
    "prompts.txt": PROMPTS,
    "prompts.jsonl": [json.dumps(prompt, ensure_ascii=False) for prompt in PROMPTS],
    "objects.txt": [json.dumps({"id": 1, "prompt": prompt}) for prompt in PROMPTS],
}


def read_prompts(path):
    return [row.prompt for row in read_rows(path)]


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
        ("a.jsonl", b'{"title": "a"}', 'line 1 has no "prompt"'),
        ("a.jsonl", b'{"prompt": 5}', "line 1 is not a string"),
        ("a.jsonl", b'{"prompt": " "}', "line 1 is an empty prompt"),
        ("a.jsonl", b"[" * 100_000, "too deeply nested"),
        ("a.json", b'[\n"a",\n"b"\n"c"]', "line 4, column 1"),
        ("a.jsonl", b'{"prompt": "a", "best_of": 2}', 'has "best_of", which specfx cannot apply'),
        ("a.jsonl", b'{"prompt": "a", "n": 2}', 'has "n", which'),
        ("a.jsonl", b'{"body": {"prompt": "a", "mirostat": 1}}', 'has "mirostat", which'),
        ("a.jsonl", b'{"prompt": "a", "temprature": 1}', 'did you mean "temperature"'),
        ("a.jsonl", b'{"prompt": "a", "max_tokens": 0}', "integer of at least 1"),
        ("a.jsonl", b'{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "two values"),
        ("a.jsonl", b'{"prompt": "Translate:", "input": "Hund"}', 'both "prompt" and "input"'),
        ("a.jsonl", b'{"url": "/v1/embeddings", "body": {"input": "a"}}', "not generate text"),
        ("a.csv", b"title,year\na,1", 'names no column such as "prompt"'),
        ("a.csv", b"id,prompt\n1,Well, then", "line 2 has more cells"),
        ("a.csv", b'id,prompt\n1,"a\n2,b', "cannot be read as a table"),
        ("a.parquet", b"PAR1", "cannot read .parquet files"),
        ("a.txt.gz", b"plain", "cannot be unpacked"),
        ("a.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-6], "cannot be unpacked"),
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


PAST_A_LIMIT = {
    "larger than the limit of 64 MiB": ("a.gz", lambda: gzip.compress(b"a" * 2**20) * 10_000),
    "more prompts than the limit of 262,144": ("a.txt", lambda: b"a\n" * 2**22),
    "line 2 has 8388609 characters": ("a.txt", lambda: b"a\n" + b"b" * (2**23 + 1)),
    "more brackets than the limit": ("a.json", lambda: b"[" + b"[]," * 2**21 + b"[]]"),
    "more commas than the limit": ("a.json", lambda: b"[" + b"1," * (2**24 + 1) + b"1]"),
    "limit of 64 levels": ("a.json", lambda: b'{"prompt": ' + b"[" * 70 + b"]" * 70 + b"}"),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_limit_is_named(tmp_path, message):
    name, make = PAST_A_LIMIT[message]
    (tmp_path / name).write_bytes(make())
    with pytest.raises(specfx.ArgumentError, match=message):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize("filler", ["\r", "\n", " \n", "\ufeff"])
def test_a_long_run_of_blanks_is_skipped(tmp_path, filler):
    (tmp_path / "a").write_text(f"{filler * 2**20}a\n{filler * 2**20}b")
    assert read_prompts(tmp_path / "a") == ["a", "b"]


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_read_by_its_suffixes(tmp_path, suffix, library):
    (path := tmp_path / f"tasks.jsonl.{suffix}").write_bytes(library.compress(b'"a"\n[1, 2]'))
    assert read_prompts(path) == ["a", [1, 2]]


def user(text):
    return {"role": "user", "content": text}


BIRD, BRIEF = user("Name a bird."), {"role": "system", "content": "Be brief."}
TOOL = {"type": "function", "function": {"name": "look"}}


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        (json.dumps([BIRD]), [[BIRD]]),
        (json.dumps([BIRD], indent=2), [[BIRD]]),
        (json.dumps({"messages": [BIRD]}, indent=2) * 2, [[BIRD], [BIRD]]),
        (json.dumps([[BIRD], [BRIEF, BIRD]], indent=2), [[BIRD], [BRIEF, BIRD]]),
        (json.dumps({"prompts": ["a", "b"]}), ["a", "b"]),
        ('["a", "b"]', ["a", "b"]),
        ('"a\\nb"\n"c"\n', ["a\nb", "c"]),
        ("[1, 2]\n[3]", [[1, 2], [3]]),
        ("[INST] Hi [/INST]", ["[INST] Hi [/INST]"]),
        ("[1] is a citation", ["[1] is a citation"]),
        ('"To be" or "not"', ['"To be" or "not"']),
        ('"To be"\nor not', ['"To be"', "or not"]),
    ],
)
def test_standard_input_is_told_by_its_content(monkeypatch, text, prompts):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert read_prompts(Path("-")) == prompts


LAYOUTS = {
    "MT-Bench": ({"question_id": 81, "category": "x", "turns": ["a", "b"]}, Row("a", 81)),
    "Arena-Hard": ({"question_id": "f", "turns": [{"content": "a"}]}, Row("a", "f")),
    "HumanEval": ({"task_id": "H/0", "prompt": "def f(", "test": "x"}, Row("def f(", "H/0")),
    "GSM8K": ({"question": "a", "answer": "b"}, Row("a")),
    "MATH": ({"problem": "a", "solution": "b", "unique_id": "u"}, Row("a", "u")),
    "MMLU": ({"question": "a", "choices": ["x", "y"], "answer": 1}, Row("a\n\nA. x\nB. y")),
    "Alpaca": ({"instruction": "Add.", "input": "1 2", "output": "3"}, Row("Add.\n\n1 2")),
    "Alpaca, formatted": ({"instruction": "Add.", "text": "## Add. ##"}, Row("## Add. ##")),
    "BoolQ": ({"question": "Why?", "passage": "So.", "answer": True}, Row("So.\n\nWhy?")),
    "choices": ({"prompt": "Any bat?", "choices": ["a", "b"]}, Row("Any bat?\n\nA. a\nB. b")),
    "lettered": ({"prompt": "Q?", "options": {"A": "x", "B": 2}}, Row("Q?\n\nA. x\nB. 2")),
    "formatted choices": ({"prompt": "x or y?", "options": {"A": "x", "B": "y"}}, Row("x or y?")),
    "templated": ({"prompt": "<u>a<a>", "messages": [user("a")]}, Row("<u>a<a>")),
    "formatted context": ({"messages": [BIRD], "context": "a bird"}, Row([BIRD])),
    "notes": ({"prompt": "a", "url": "/wiki/Bird", "raw": "<p>", "thinking": "Hm."}, Row("a")),
    "llama.cpp": ({"prompt": "a", "n_predict": 4}, Row("a", None, {"max_new_tokens": 4})),
    "Ollama": (
        {"prompt": "a", "raw": True, "options": {"num_predict": 4}},
        Row("a", None, {"chat": False, "max_new_tokens": 4}),
    ),
    "not raw": ({"prompt": "a", "raw": False}, Row("a", None, {"chat": None})),
    "chat": ({"prompt": "a", "chat": True}, Row("a", None, {"chat": True})),
    "SQuAD": ({"context": "Passage.", "question": "Why?"}, Row("Passage.\n\nWhy?")),
    "OpenOrca": ({"system_prompt": "Be brief.", "question": "Name a bird."}, Row([BRIEF, BIRD])),
    "UltraChat": ({"prompt": "a", "messages": [user("a"), {"role": "assistant"}]}, Row("a")),
    "ShareGPT": (
        {
            "conversations": [
                {"from": "system", "value": "Be brief."},
                {"from": "human", "value": "Name a bird."},
                {"from": "gpt", "value": "Wren."},
            ]
        },
        Row([BRIEF, BIRD]),
    ),
    "OpenAI's chats": (
        {
            "custom_id": "r",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"model": "m", "messages": [BIRD], "tools": [TOOL], "n": 1, "stop": None},
        },
        Row([BIRD], "r", {"chat": True, "tools": [TOOL]}),
    ),
    "OpenAI's completions": (
        {"url": "/v1/completions", "body": {"prompt": "a", "logit_bias": {"7": -100}}},
        Row("a", None, {"chat": False, "logit_bias": {7: -100}}),
    ),
    "Anthropic": (
        {"custom_id": "r", "params": {"system": "Be brief.", "messages": [BIRD], "max_tokens": 4}},
        Row([BRIEF, BIRD], "r", {"max_new_tokens": 4}),
    ),
    "Gemini": (
        {
            "key": "r",
            "request": {
                "contents": [{"parts": [{"text": "Name a bird."}]}],
                "systemInstruction": {"parts": [{"text": "Be brief."}]},
                "generationConfig": {"maxOutputTokens": 4, "topP": 0.5},
            },
        },
        Row([BRIEF, BIRD], "r", {"max_new_tokens": 4, "top_p": 0.5}),
    ),
    "TGI": (
        {"inputs": "a", "parameters": {"do_sample": False, "temperature": 0.7}},
        Row("a", None, {"temperature": 0.0}),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layouts_of_prompt_sets_and_batch_jobs(tmp_path, layout):
    entry, row = LAYOUTS[layout]
    (tmp_path / "lines.jsonl").write_text(f"{json.dumps(entry)}\n" * 2)
    (tmp_path / "array.json").write_text(json.dumps([entry], indent=2))
    (tmp_path / "one.json").write_text(json.dumps(entry, indent=2))
    assert read_rows(tmp_path / "lines.jsonl") == [row, row]
    assert read_rows(tmp_path / "array.json") == read_rows(tmp_path / "one.json") == [row]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("title", [[], ["My prompts"]])
def test_a_table(tmp_path, delimiter, title):
    lines = [title, ["id", "Question", "max_tokens"], ["a", '"x, ""y""\nz"', "4.0"], ["b", " w"]]
    (tmp_path / "a.csv").write_text("\r\n".join(map(delimiter.join, lines)))
    expected = [Row('x, "y"\nz', "a", {"max_new_tokens": 4}), Row("w", "b")]
    assert read_rows(tmp_path / "a.csv") == expected


def written(folder, name, content):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / name


@pytest.mark.parametrize("spelling", [str, json.dumps, lambda value: str(value).upper()])
@pytest.mark.parametrize("value", [False, True])
def test_booleans_in_a_table(tmp_path, spelling, value):
    cells = ",".join(map(spelling, (value, value, False)))
    (row,) = read_rows(
        written(tmp_path, "a.csv", f"prompt,do_sample,enable_thinking,echo\na,{cells}")
    )
    kwargs = {"enable_thinking": value}
    assert row.settings == {"temperature": float(value), "chat_template_kwargs": kwargs}


CALL = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "do_sample": "no"}, '"do_sample" that is neither true nor false'),
        ({"prompt": "a", "enable_thinking": "off"}, '"enable_thinking" that is neither'),
        ({"body": {"input": [BIRD, CALL]}}, "type 'function_call' without a"),
        ({"body": {"input": [CALL, BIRD]}}, "type 'function_call' without a"),
        ({"turns": [{"human": "a"}]}, 'a turn without a "role"'),
        ({"conversations": [{"from": "human", "text": "a"}]}, 'no "value"'),
        ({"messages": [BIRD], "context": "doc"}, 'both "messages" and "context"'),
        ({"messages": [BIRD], "choices": ["x", "y"]}, 'both "messages" and "choices"'),
        ({"prompt": "a", "passage": "doc"}, 'both "prompt" and "passage"'),
        ({"prompt": "a", "context": [1, 2]}, 'both "prompt" and "context"'),
        ({"prompt": "a", "thinking": {"type": "enabled"}}, '"thinking", which specfx cannot'),
        ({"prompt": "a", "think": False}, '"think", which specfx cannot'),
        ({"messages": [BIRD], "raw": True}, "asks for raw text"),
        ({"prompt": "a", "raw": True, "chat": True}, 'two values for "chat"'),
    ],
)
def test_what_would_change_the_answer_is_not_dropped(tmp_path, row, message):
    with pytest.raises(specfx.ArgumentError, match=message):
        read_rows(written(tmp_path, "a.jsonl", row))


@pytest.mark.parametrize(
    ("key", "rival"), [("text", {"question": "Why?"}), ("prompt", {"messages": [BRIEF, BIRD]})]
)
def test_a_whole_prompt_goes_first_and_says_what_it_displaced(tmp_path, key, rival):
    path = written(tmp_path, "a.json", [rival | {key: "Name a bird."}] * 2)
    with pytest.warns(specfx.SpecfxWarning, match=f'entry 1 .* only "{key}" is the prompt') as seen:
        assert read_prompts(path) == ["Name a bird."] * 2
    assert len(seen) == 1


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a"])
@pytest.mark.parametrize("line", ['[{"a": 1}] is what?', '["a","b"] sort this', '["a" is cut'])
def test_a_prompt_may_begin_with_a_list(tmp_path, name, line):
    assert read_prompts(written(tmp_path, name, f"{line}\nHi")) == [line, "Hi"]


@pytest.mark.parametrize(("name", "line"), [("a.txt", "Hi"), ("a.jsonl", '{"prompt": "Hi"}')])
def test_a_closing_ctrl_z_is_no_prompt(tmp_path, name, line):
    assert read_prompts(written(tmp_path, name, f"{line}\r\n\x1a")) == ["Hi"]


@pytest.mark.parametrize("key", ["context", "system", "tools"])
def test_shared_keys_count_once_for_each_row(tmp_path, key):
    text = "word " * 40_000
    shared = {key: [{"description": text}] if key == "tools" else text}
    few, many = (shared | {"questions": [{"question": "Why?"}] * count} for count in (3, 3000))
    assert [text in str(row) for row in read_rows(written(tmp_path, "a.json", few))] == [True] * 3
    with pytest.raises(specfx.ArgumentError, match=r"3,000 rows share .* limit of 67,108,864"):
        read_rows(written(tmp_path, "a.json", many))
