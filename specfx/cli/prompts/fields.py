"""A row's values, under specfx's names for its keys: how they are decoded and combined."""

import json
from typing import Any

from specfx.errors import ArgumentError

Fields = dict[str, Any]

IDS = (
    *("custom_id", "id", "question_id", "task_id", "prompt_id", "request_id", "record_id"),
    *("conversation_id", "unique_id", "uid", "key", "idx"),
)


def merge(fields: Fields, more: Fields) -> None:
    for name, value in more.items():
        if name in fields and fields[name] != value and name not in IDS:
            raise ArgumentError(f'has two values for "{name}"')
        fields.setdefault(name, value)


def decoded(value: Any) -> Any:
    """A table has only strings, and some sets keep their tools as JSON in a string."""
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        value = value.lower()  # pandas writes False, and spreadsheets FALSE
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
