"""What one entry of a prompt file asks, in the formats of prompt sets and batch jobs.

A key is the prompt, an id, a setting, or a setting that specfx lacks, which is refused. Any other
is a note such as a category or a reference answer. Inside a request's body there are no notes.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from typing import Any

from specfx.cli.prompts import texts
from specfx.cli.prompts.fields import IDS, Fields, decoded, merge
from specfx.cli.prompts.settings import LENGTHS, SETTINGS, TOOLS, settings_of
from specfx.decode import limits
from specfx.decode.sequence import SAMPLING_NAMES
from specfx.errors import ArgumentError

_LISTS = ("prompts", "requests", "data", "examples", "instances", "questions", "rows")
_BODIES = (
    *("body", "params", "request", "model_input", "extra_body", "row"),
    *("parameters", "sampling_params", "generation_config", "generation_kwargs", "options"),
)
# Settings if they have these types. A set may keep a source or a reference answer under them.
_ALSO_NOTES = {"raw": (bool,), "chat": (bool,), "think": (bool,), "thinking": (bool, dict)}
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "stream", "stream_options", "service_tier"),
    *("anthropic_version", "prompt_cache_key", "safety_identifier", "priority"),
)
# What specfx lacks, and the values with which each asks for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences", "candidate_count"), (1,)),
    **dict.fromkeys(("typical_p", "length_penalty", "repeat_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("min_tokens", "min_new_tokens"), (0,)),
    **dict.fromkeys(("echo", "ignore_eos", "use_beam_search", "return_full_text"), (False,)),
    **dict.fromkeys(("parallel_tool_calls", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("auto",)),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(
        (
            *("stop_token_ids", "eos_token_id"),
            *("max_length", "truncate_prompt_tokens", "add_special_tokens", "prompt_logprobs"),
            *("bad_words", "bad_words_ids", "allowed_token_ids", "grammar", "json_schema"),
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "suffix"),
            *("structured_outputs", "chat_template", "image", "images", "audio", "video"),
            *("think", "thinking"),
        ),
        ([], ""),
    ),
}
_KNOWN = (*texts.KEYS, *IDS, *_BODIES, *SETTINGS, *TOOLS, *_WITHOUT_EFFECT, *_LACKING, "url")
_BY_LETTERS = {name.replace("_", ""): name for name in _KNOWN}
_MOST_KEYS = 1024
_MOST_SHARED_CHARACTERS = 1 << 26  # as many as a file could hold that wrote them into each row


@dataclass(frozen=True)
class Row:
    """A prompt, with its own arguments of `Speculator.generate` and a `note` for the user."""

    prompt: Any
    id: str | int | None = None
    settings: Fields = field(default_factory=dict)
    note: str | None = None


def names_a_prompt(keys: Iterable[str]) -> bool:
    return any(_name(key) in texts.PROMPTS for key in islice(keys, _MOST_KEYS))


def entries_of(document: Any) -> list[Any] | None:
    """The entries of a file's only value, or None if that is itself one entry."""
    if isinstance(document, list):
        is_one = any(isinstance(each, int) or texts.is_message(each) for each in document[:1])
        return None if is_one else document
    if not isinstance(document, dict) or names_a_prompt(document):
        return None
    key = next((key for key in _LISTS if isinstance(document.get(key), list)), None)
    if key is None:
        return None
    limits.check_count(len(document[key]))
    shared = _shared(document, len(document[key]))
    return [shared | (e if isinstance(e, dict) else {"prompt": e}) for e in document[key]]


def _shared(document: Fields, rows: int) -> Fields:
    """What stands beside the list holds for all its entries, and so costs once for each."""
    try:
        shared = {k: v for k, v in _fields(document).items() if k not in IDS}
        size = len(json.dumps(shared, ensure_ascii=False))
    except RecursionError:
        raise ArgumentError("it is too deeply nested") from None
    if size * rows > _MOST_SHARED_CHARACTERS:
        raise ArgumentError(
            f"its {rows:,} rows share {size:,} characters, which in all is more than the limit of "
            f"{_MOST_SHARED_CHARACTERS:,}; split the file"
        )
    return {k: decoded(v) if k in (*SETTINGS, *TOOLS) else v for k, v in shared.items()}


def parse_row(value: Any, place: str) -> Row:
    try:
        if not isinstance(value, dict):
            return Row(texts.checked(value))
        fields = _fields(value)
        key = texts.prompt_key(fields)
        prompt, settings = texts.checked(texts.prompt_of(key, fields)), settings_of(fields)
        if settings.get("chat") is False and texts.is_message(prompt[0]):
            raise ArgumentError('has messages, but its "raw", "chat" or "url" asks for raw text')
        rival = texts.rival_of(key, fields)
        note = rival and f'{place} has both "{key}" and "{rival}"; only "{key}" is the prompt'
        return Row(prompt, _id(fields), settings, note)
    except ArgumentError as error:
        raise ArgumentError(f"{place} {error}") from None
    except RecursionError:
        raise ArgumentError(f"{place} is too deeply nested") from None


@lru_cache(4 * _MOST_KEYS)
def _name(key: str) -> str | None:
    """Our spelling of a key, which may be "Question" or "topP"."""
    return _BY_LETTERS.get(key.lower().replace("_", "").replace("-", "").replace(" ", ""))


@lru_cache(4 * _MOST_KEYS)
def _misspelt(key: str) -> list[str]:
    return get_close_matches(key[:64].lower(), (*LENGTHS, *SAMPLING_NAMES), n=1, cutoff=0.92)


def _fields(given: Fields, is_body: bool = False) -> Fields:
    """The keys that matter, with those of a request's body among them."""
    if len(given) > _MOST_KEYS:
        raise ArgumentError(f"has more keys than the limit of {_MOST_KEYS}")
    fields: Fields = {}
    for key, value in given.items():
        if value is None:
            continue
        if (name := _name(key)) is None:
            if meant := _misspelt(key):
                raise ArgumentError(f'has "{key}"; did you mean "{meant[0]}"?')
            if is_body:
                raise ArgumentError(f'has "{key:.60}", which specfx cannot apply')
        elif name in _ALSO_NOTES and not (is_body or isinstance(decoded(value), _ALSO_NOTES[name])):
            continue
        elif name in _LACKING:
            if decoded(value) not in _LACKING[name]:
                raise ArgumentError(f'has "{key}", which specfx cannot apply')
        elif name in _BODIES and isinstance(value, dict) and not _are_choices(name, value):
            merge(fields, _fields(value, is_body or name != "row"))
        elif name not in _WITHOUT_EFFECT:
            merge(fields, {name: value})
    return fields


def _are_choices(name: str, value: Fields) -> bool:
    """Ollama's "options" are settings, and an exam's are under letters."""
    return name in texts.CHOICES and all(len(key) == 1 for key in value)


def _id(fields: Fields) -> str | int | None:
    given = next((fields[name] for name in IDS if name in fields), None)
    return given if given is None or isinstance(given, str | int) else json.dumps(given)
