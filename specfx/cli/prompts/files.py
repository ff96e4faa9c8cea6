"""Read a file of prompts: plain lines, JSON or a table, compressed or not."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import dropwhile, islice, product
from pathlib import Path
from typing import Any

from specfx.cli.prompts.rows import Row, entries_of, names_a_prompt, parse_row
from specfx.decode import limits
from specfx.errors import ArgumentError, SpecfxWarning, summarise

MAX_BYTES = 64 << 20
MAX_BRACKETS, MAX_COMMAS = 1 << 21, 1 << 24  # each costs many times its byte once it is parsed

Entries = Iterator[tuple[str, Any]]  # where each is in the file, and its value

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DELIMITERS = ",;\t"
_LINES_TO_A_HEADER = 10
_UNREADABLE = (".parquet", ".arrow", ".xlsx", ".zip", ".zst", ".tar")
# Joining saved files leaves a byte order mark at the start of later lines too.
_INK = re.compile(r"[^\s\ufeff]")
_OPENS_AN_OBJECT = re.compile(r'\{\s*"')
_OPENS_A_LIST = re.compile(r'\[[\[\s]*(\{\s*"|"|\d[\d,\s\[\]]*\] *(\n|$))')


def read_rows(path: Path) -> list[Row]:
    name = "standard input" if str(path) == "-" else str(path)
    try:
        entries = list(islice(_entries(path), limits.MAX_PROMPTS + 1))
        limits.check_count(len(entries))
        if not entries:
            raise ArgumentError("there are no prompts in it")
        rows = [parse_row(value, place) for place, value in entries]
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    if note := next((row.note for row in rows if row.note), None):
        warnings.warn(f"{name}: {note}", SpecfxWarning, stacklevel=2)
    return rows


def _entries(path: Path) -> Entries:
    opener = _OPENERS.get(path.suffix.lower())
    suffix = (Path(path.stem) if opener else path).suffix.lower()
    if suffix in _UNREADABLE:
        raise ArgumentError(f"specfx cannot read {suffix} files; save the prompts as JSON Lines")
    text = _decode(_read(path, opener or open))
    # Not splitlines(), which also cuts at separators that are legal inside a JSON string.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if not (first := _INK.search(text)):
        return iter(())
    if suffix in (".csv", ".tsv"):
        return _table_entries(text)
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _is_json(text, first.start(), suffix)
    return _json_entries(text) if is_json else _lines(text)


def _read(path: Path, opener: Callable[..., Any]) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else opener(path, "rb") as file:
            content: bytes = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it cannot be unpacked ({summarise(error)})"
        raise ArgumentError(cause) from None
    if len(content) > MAX_BYTES:
        raise ArgumentError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    return content


def _decode(content: bytes) -> str:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ArgumentError(
            f"line {line} is not {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ArgumentError("it holds NUL bytes, so it is not text; save the file as UTF-8")
    return text.removesuffix("\x1a")  # Ctrl-Z, with which Windows' copy ends a joined file


def _is_json(text: str, start: int, suffix: str) -> bool:
    """A prompt may well begin with a bracket or a quote, as "[INST]" does."""
    if _OPENS_AN_OBJECT.match(text, start):
        return True
    if suffix == ".txt":
        return False
    lines = (line for _, line in islice(_lines(text), limits.MAX_PROMPTS))
    if _OPENS_A_LIST.match(text, start):
        return _is_only_json(next(lines))
    return all(line[0] == '"' == line[-1] and _is_only_json(line) for line in lines)


def _is_only_json(line: str) -> bool:
    """One value, or the start of one that goes on below."""
    _check_size(line)
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return error.pos == len(line)
    except (ValueError, RecursionError):
        pass  # refused when it is read
    return True


def _lines(text: str) -> Entries:
    number, end = 1, 0
    while found := _INK.search(text, end):
        number += text.count("\n", end, found.start())
        start, end = text.rfind("\n", 0, found.start()) + 1, text.find("\n", found.start())
        end = len(text) if end < 0 else end
        # A space at the end is invisible in an editor, yet changes the tokens.
        yield f"line {number}", text[start:end].lstrip("\ufeff").rstrip()


def _check_size(text: str) -> None:
    if text.count("[") + text.count("{") > MAX_BRACKETS:
        raise ArgumentError(f"it opens more brackets than the limit of {MAX_BRACKETS:,}")
    if text.count(",") > MAX_COMMAS:
        raise ArgumentError(f"it has more commas than the limit of {MAX_COMMAS:,}")


def _json_entries(text: str) -> Entries:
    _check_size(text)
    values = _json_values(text)
    first = list(islice(values, 2))
    if len(first) == 1 and (entries := entries_of(first[0][1])) is not None:
        yield from ((f"entry {number}", entry) for number, entry in enumerate(entries, 1))
    else:
        yield from first
        yield from values


def _json_values(text: str) -> Entries:
    """One on each line, or each indented over many."""
    decoder, number, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _INK.search(text, end):
        number, start = number + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg}: line {error.lineno}, column {error.colno}"
            raise ArgumentError(f"line {number} is not one whole JSON value ({cause})") from None
        except (ValueError, RecursionError):
            raise ArgumentError(
                f"line {number} is too deeply nested, or too long a number"
            ) from None
        yield f"line {number}", value


def _table_entries(text: str) -> Entries:
    """A header names the columns, as keys do in JSON. Without one, it must be a single column."""
    if text.count("\n") > MAX_BRACKETS or sum(map(text.count, _DELIMITERS)) > MAX_COMMAS:
        raise ArgumentError(f"it has over {MAX_BRACKETS:,} lines or {MAX_COMMAS:,} cells")
    top = [line[: csv.field_size_limit()] for _, line in islice(_lines(text), _LINES_TO_A_HEADER)]
    try:
        for (above, line), delimiter in product(enumerate(top), _DELIMITERS):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if names_a_prompt(names) and (len(names) > 1 or not above):  # a title may come first
                yield from _records(text, delimiter)
                return
    except csv.Error as error:
        raise ArgumentError(f"it cannot be read as a table ({error})") from None
    if any(delimiter in line for line in top for delimiter in _DELIMITERS):
        raise ArgumentError(
            'its header names no column such as "prompt"; if each line is a prompt, name the '
            "file .txt"
        )
    yield from _lines(text)


def _records(text: str, delimiter: str) -> Entries:
    # Tab-separated files seldom escape their quotes, and strict reading shows that they did not.
    try:
        rows = _cells(text, delimiter=delimiter, strict=True)
    except csv.Error:
        if delimiter != "\t":
            raise
        rows = _cells(text, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    records = dropwhile(lambda row: not names_a_prompt(row[1]), rows)
    _, header = next(records, (0, []))
    names = [name.strip() for name in header]  # once, so that all rows share them
    for number, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ArgumentError(f"line {number} has more cells than the header; quote its prompt")
        named = zip(names, cells, strict=False)
        yield f"line {number}", {name: cell for name, cell in named if cell.strip()}


def _cells(text: str, **dialect: Any) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), skipinitialspace=True, **dialect)
    rows = ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    return list(islice(rows, limits.MAX_PROMPTS + _LINES_TO_A_HEADER + 1))
