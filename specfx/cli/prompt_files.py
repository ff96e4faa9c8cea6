"""Read a file of prompts, as editors and shells save them."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

from specfx.ir.errors import ArgumentError

MAX_BYTES = 64 << 20

_KEYS = ("prompt", "messages", "text")
_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_OPENS_AN_OBJECT = re.compile(r'\s*\{\s*"')


def read_prompts(path: Path) -> list[Any]:
    """One prompt for each line that is not blank: its text, or in JSON Lines its value."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        text = _decode(_read(path))
        prompts = _parse(text, path.suffix.lower())
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    if not prompts:
        raise ArgumentError(f"{name}: there are no prompts in it")
    return prompts


def _read(path: Path) -> bytes:
    try:
        if str(path) == "-":
            content = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(error.strerror or str(error)) from None
    if len(content) > MAX_BYTES:
        raise ArgumentError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    return content


def _decode(content: bytes) -> str:
    encoding = next(
        (name for marks, name in _BYTE_ORDER_MARKS if content.startswith(marks)), "utf-8"
    )
    if encoding == "utf-8" and b"\0" in content:
        # UTF-16 without its mark: spaces and line ends put their zero bytes on one side.
        even, odd = content[0::2].count(0), content[1::2].count(0)
        if len(content) % 2 == 0 and max(even, odd) >= len(content) / 8:
            encoding = "utf-16-be" if even > odd else "utf-16-le"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ArgumentError(
            f"line {line} is not {encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ArgumentError("it holds NUL bytes, so it is not text; save the file as UTF-8")
    return text.removesuffix("\x1a")


def _parse(text: str, suffix: str) -> list[Any]:
    # Not splitlines(), which also cuts at separators that are legal inside a JSON string.
    # Joining saved files leaves a byte order mark at the start of later lines too.
    stripped = (line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", text))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line.strip()]
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (
        lines and _OPENS_AN_OBJECT.match(lines[0][1])
    )
    if not is_json:
        # A space at the end is invisible in an editor, yet changes the tokens.
        return [line.rstrip() for _, line in lines]
    if _is_list_of_prompts(whole := _try_json(text.lstrip("\ufeff"))):
        return [_prompt(entry, f"entry {number}") for number, entry in enumerate(whole, 1)]
    return [_prompt(_json_line(line, number), f"line {number}") for number, line in lines]


def _try_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_list_of_prompts(value: Any) -> bool:
    """A list of ids, or of messages, is one prompt."""
    return isinstance(value, list) and not any(
        isinstance(entry, int) or (isinstance(entry, dict) and "role" in entry)
        for entry in value[:1]
    )


def _json_line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too large or too deeply nested")
        raise ArgumentError(f"line {number} is not one whole JSON value ({cause})") from None


def _prompt(value: Any, place: str) -> Any:
    if isinstance(value, dict):
        key = next((key for key in _KEYS if key in value), None)
        if key is None:
            raise ArgumentError(f'{place} has no "prompt", "messages" or "text"')
        value = value[key]
    if not isinstance(value, str | list):
        raise ArgumentError(f"{place} is not a string, a list of token ids or a list of messages")
    if not (value.strip() if isinstance(value, str) else value):
        raise ArgumentError(f"{place} is an empty prompt")
    return value
