"""What one entry of a prompt file asks, in the layouts of prompt sets and batch jobs.

A key is the prompt, an id, a setting, or a setting that specfx lacks, which is refused. Any other
is a note such as a category or a reference answer. Inside a request's body there are no notes.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from string import ascii_uppercase
from typing import Any

from specfx.decode import limits
from specfx.errors import ArgumentError

Fields = dict[str, Any]

# Of several, the first counts: a set that has a "prompt" beside a "question" has formatted it.
_WHOLE_PROMPTS = ("prompt", "messages", "text")
_PROMPTS = (
    *(*_WHOLE_PROMPTS, "turns", "conversations", "conversation", "contents"),
    *("instruction", "question", "problem", "query", "goal", "input", "inputs"),
    *("prompt_token_ids", "input_ids"),
)
_PASSAGES = ("context", "passage")
_CHOICES = ("choices", "options")
_TRANSCRIPTS = ("turns", "conversations", "conversation")  # with the answers that were given
_SYSTEM = ("system", "system_prompt", "system_instruction", "instructions")
_IDS = (
    *("custom_id", "id", "question_id", "task_id", "prompt_id", "request_id", "record_id"),
    *("conversation_id", "unique_id", "uid", "key", "idx"),
)
_LISTS = ("prompts", "requests", "data", "examples", "instances", "questions", "rows")
_BODIES = (
    *("body", "params", "request", "model_input", "extra_body", "row"),
    *("parameters", "sampling_params", "generation_config", "generation_kwargs", "options"),
)
_LENGTHS = (
    *("max_new_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("n_predict", "num_predict"),
)
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "logit_bias", "seed")
_FOR_THE_TEMPLATE = (
    *("add_generation_prompt", "continue_final_message", "documents"),
    *("enable_thinking", "reasoning_effort"),
)
_SWITCHES = ("do_sample", "raw", "chat")
_BOOLEANS = (*_SWITCHES, "add_generation_prompt", "continue_final_message", "enable_thinking")
_SETTINGS = (*_LENGTHS, *_SAMPLING, *_FOR_THE_TEMPLATE, *_SWITCHES, "chat_template_kwargs")
_TOOLS = ("tools", "functions")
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
    **dict.fromkeys(("min_tokens", "min_new_tokens", "logprobs", "top_logprobs"), (0,)),
    **dict.fromkeys(("echo", "ignore_eos", "use_beam_search", "return_full_text"), (False,)),
    **dict.fromkeys(("parallel_tool_calls", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("auto",)),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(
        (
            *("stop", "stop_sequences", "stop_strings", "stop_token_ids", "eos_token_id"),
            *("max_length", "truncate_prompt_tokens", "add_special_tokens", "prompt_logprobs"),
            *("bad_words", "bad_words_ids", "allowed_token_ids", "grammar", "json_schema"),
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "suffix"),
            *("structured_outputs", "chat_template", "image", "images", "audio", "video"),
            *("think", "thinking"),
        ),
        ([], ""),
    ),
}
_KNOWN = (
    *(*_PROMPTS, *_SYSTEM, *_IDS, *_BODIES, *_SETTINGS, *_WITHOUT_EFFECT, *_LACKING),
    *(*_TOOLS, *_PASSAGES, *_CHOICES, "url"),
)
_BY_LETTERS = {name.replace("_", ""): name for name in _KNOWN}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_MOST_KEYS = 1024
_MOST_SHARED_CHARACTERS = 1 << 26  # as many as a file could hold that wrote them into each row


@dataclass(frozen=True)
class Row:
    """`settings` are arguments of `Speculator.generate`. `note` is for the user to read."""

    prompt: Any
    id: str | int | None = None
    settings: Fields = field(default_factory=dict)
    note: str | None = None


def names_a_prompt(keys: Iterable[str]) -> bool:
    return any(_name(key) in _PROMPTS for key in islice(keys, _MOST_KEYS))


def entries_of(document: Any) -> list[Any] | None:
    """The entries of a file's only value, or None if that is itself one entry."""
    if isinstance(document, list):
        is_one = any(isinstance(each, int) or _is_message(each) for each in document[:1])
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
        shared = {k: v for k, v in _fields(document).items() if k not in _IDS}
        size = len(json.dumps(shared, ensure_ascii=False))
    except RecursionError:
        raise ArgumentError("it is too deeply nested") from None
    if size * rows > _MOST_SHARED_CHARACTERS:
        raise ArgumentError(
            f"its {rows:,} rows share {size:,} characters, which in all is more than the limit of "
            f"{_MOST_SHARED_CHARACTERS:,}; split the file"
        )
    return {k: _decoded(v) if k in (*_SETTINGS, *_TOOLS) else v for k, v in shared.items()}


def parse_row(value: Any, place: str) -> Row:
    try:
        if not isinstance(value, dict):
            return Row(_checked(value))
        fields = _fields(value)
        key = _prompt_key(fields)
        prompt, settings = _checked(_prompt(key, fields)), _settings(fields)
        if settings.get("chat") is False and _is_message(prompt[0]):
            raise ArgumentError('has messages, but its "raw", "chat" or "url" asks for raw text')
        rival = _rival(key, fields)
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
    return get_close_matches(key[:64].lower(), (*_LENGTHS, *_SAMPLING), n=1, cutoff=0.92)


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
        elif name in _ALSO_NOTES and not (
            is_body or isinstance(_decoded(value), _ALSO_NOTES[name])
        ):
            continue
        elif name in _LACKING:
            if _decoded(value) not in _LACKING[name]:
                raise ArgumentError(f'has "{key}", which specfx cannot apply')
        elif name in _BODIES and isinstance(value, dict) and not _are_choices(name, value):
            _merge(fields, _fields(value, is_body or name != "row"))
        elif name not in _WITHOUT_EFFECT:
            _merge(fields, {name: value})
    return fields


def _are_choices(name: str, value: Fields) -> bool:
    """Ollama's "options" are settings, and an exam's are under letters."""
    return name in _CHOICES and all(len(key) == 1 for key in value)


def _merge(fields: Fields, more: Fields) -> None:
    for name, value in more.items():
        if name in fields and fields[name] != value and name not in _IDS:
            raise ArgumentError(f'has two values for "{name}"')
        fields.setdefault(name, value)


def _decoded(value: Any) -> Any:
    """A table has only strings, and some sets keep their tools as JSON in a string."""
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        value = value.lower()  # pandas writes False, and spreadsheets FALSE
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _id(fields: Fields) -> str | int | None:
    given = next((fields[name] for name in _IDS if name in fields), None)
    return given if given is None or isinstance(given, str | int) else json.dumps(given)


def _prompt_key(fields: Fields) -> str:
    key = next((name for name in _PROMPTS if name in fields), None)
    if key is None:
        raise ArgumentError('has no "prompt", "messages" or "text", or another key for a prompt')
    return key


def _prompt(key: str, fields: Fields) -> Any:
    prompt = fields[key]
    if key in ("messages", *_TRANSCRIPTS) and isinstance(_decoded(prompt), list):
        prompt = _decoded(prompt)
    if isinstance(prompt, list) and (key in _TRANSCRIPTS or any(map(_is_message, prompt[:1]))):
        limits.check_nested(prompt)
        prompt = [_message(_spoken(turn) if key in _TRANSCRIPTS else turn) for turn in prompt]
        prompt = _first_turn(prompt) if key in _TRANSCRIPTS else prompt
    if isinstance(task := prompt, str):
        prompt = task if key in _WHOLE_PROMPTS else _with_material(task, key, fields)
        prompt = _with_choices(prompt, key, fields)
        _check_nothing_is_left_out(task, prompt, key, fields)
    elif isinstance(prompt, list):
        _check_chat_has_its_material(prompt, key, fields)
    systems = [fields[name] for name in _SYSTEM if fields.get(name)]
    if not systems or not _checked(prompt):
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    opening = [{"role": "system", "content": _content(each)} for each in systems]
    return messages if messages[: len(opening)] == opening else opening + messages


def _with_material(task: str, key: str, fields: Fields) -> str:
    """A passage before a question, or the input after an instruction."""
    names = ("input", *_PASSAGES) if key == "instruction" else _PASSAGES
    material = [_text(fields[name], name) for name in names if fields.get(name)]
    return "\n\n".join([task, *material] if key == "instruction" else [*material, task])


def _with_choices(prompt: str, key: str, fields: Fields) -> str:
    for name in _CHOICES:
        choices = _choices(name, fields)
        if choices and not (key in _WHOLE_PROMPTS and _mentions(_checked(prompt), choices)):
            prompt += "\n\n" + "\n".join(f"{label}. {text}" for label, text in choices.items())
    return prompt


def _choices(name: str, fields: Fields) -> dict[str, str]:
    """By their labels, which are letters for a list."""
    given = _decoded(fields.get(name) or [])
    if isinstance(given, list) and len(given) <= len(ascii_uppercase):
        given = dict(zip(ascii_uppercase, given, strict=False))
    is_short = isinstance(given, dict) and len(given) <= len(ascii_uppercase)
    if not is_short or not all(isinstance(each, str | int | float) for each in given.values()):
        raise ArgumentError(f'has "{name}" that are not a short list of strings')
    return {label: str(each) for label, each in given.items()}


def _mentions(prompt: str, choices: dict[str, str]) -> bool:
    """As whole words, since a choice may be one letter."""
    words, *wanted = (re.sub(r"\W+", " ", f" {each} ") for each in (prompt, *choices.values()))
    return all(each in prompt for each in choices.values()) and all(w in words for w in wanted)


def _holds(prompt: str, material: Any) -> bool:
    pieces = material if isinstance(material, list) else [material]
    is_short = len(pieces) <= len(ascii_uppercase)  # each is a search of the whole prompt
    return is_short and all(isinstance(each, str) and each.strip() in prompt for each in pieces)


def _check_nothing_is_left_out(task: str, prompt: str, key: str, fields: Fields) -> None:
    """Another text of the row may be a piece of the prompt, or the task with its answer."""
    for name in ("input", *_PASSAGES) if key in _WHOLE_PROMPTS else (*_PROMPTS, *_PASSAGES):
        if name == key or not (other := fields.get(name)) or _holds(prompt, other):
            continue
        if task.strip() not in other if isinstance(other, str) else name in _PASSAGES:
            raise ArgumentError(f'has both "{key}" and "{name}"; join them into one "prompt"')


def _check_chat_has_its_material(prompt: list[Any], key: str, fields: Fields) -> None:
    """No place in a chat, or among token ids, is plainly the one for a passage or for choices."""
    for name in filter(fields.get, (*_PASSAGES, *_CHOICES)):
        said = "\n".join(map(_said, _checked(prompt)))
        choices = _choices(name, fields) if name in _CHOICES else None
        if not (_holds(said, fields[name]) if choices is None else _mentions(said, choices)):
            raise ArgumentError(f'has both "{key}" and "{name}"; put the second into the first')


def _said(message: Any) -> str:
    content = message.get("content") if isinstance(message, dict) else None
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


def _rival(key: str, fields: Fields) -> str | None:
    """A key that gives way to a whole prompt, though that was not made from it."""
    if key not in _WHOLE_PROMPTS or not isinstance(prompt := fields[key], str):
        return None
    for name in ("messages",) if key == "prompt" else _PROMPTS:
        other = fields.get(name)
        opening = _said(other[0]) if other and isinstance(other, list) else other
        if isinstance(opening, str) and not _holds(prompt, opening):
            return name
    return None


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f'has something else than text in "{name}"')
    return value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        "role" in value or "parts" in value or {"from", "value"} <= value.keys()
    )


def _spoken(turn: Any) -> Any:
    """In a transcript, a turn with nothing but its content is the user's."""
    is_bare = isinstance(turn, dict) and "content" in turn and not turn.keys() & {"from", "type"}
    return {"role": "user"} | turn if is_bare else turn


def _message(turn: Any) -> Any:
    """A bare turn is the user's. ShareGPT and Gemini have their own words for a message."""
    if not isinstance(turn, dict):
        return {"role": "user", "content": turn}
    if "role" in turn and "parts" not in turn:
        return turn
    if not turn.keys() & {"from", "parts"}:
        kind = f" of type {turn['type']!r:.40}" if "type" in turn else ""
        raise ArgumentError(f'has a turn{kind} without a "role"; write it as a chat message')
    if not turn.keys() & {"parts", "content", "value"}:
        raise ArgumentError('has a turn with a "from", but no "value"')
    role = turn.get("role", turn.get("from", "user"))
    content = _content(turn) if "parts" in turn else turn.get("content", turn.get("value"))
    return {"role": _ROLES.get(str(role), role), "content": content}


def _content(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    parts = given.get("parts")
    texts = parts if isinstance(parts, list) else [parts]
    return "".join(_text(t.get("text") if isinstance(t, dict) else t, "parts") for t in texts)


def _first_turn(messages: list[Any]) -> Any:
    """Later turns follow an answer that the target has not given."""
    first = next((index for index, each in enumerate(messages) if each["role"] == "user"), None)
    if first is None:
        raise ArgumentError("has no turn of the user's")
    is_plain = first == 0 and not isinstance(messages[0].get("content"), list)
    return messages[0].get("content") if is_plain else messages[: first + 1]


def _checked(prompt: Any) -> Any:
    if not isinstance(prompt, str | list):
        raise ArgumentError("is not a string, a list of token ids or a list of messages")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise ArgumentError("is an empty prompt")
    if isinstance(prompt, str):
        limits.check_characters(len(prompt))
    elif isinstance(prompt[0], int):
        limits.check_tokens(len(prompt))
    else:
        limits.check_nested(prompt)
        prompt = [_message(each) for each in prompt] if isinstance(prompt[0], dict) else prompt
    return prompt


def _settings(fields: Fields) -> Fields:
    given = {name: _decoded(fields[name]) for name in _SETTINGS if name in fields}
    for name in given.keys() & {*_LENGTHS, "top_k", "seed"}:
        # pandas writes a column of integers as floats if it has a gap.
        if isinstance(number := given[name], float) and number.is_integer() and number < 2**53:
            given[name] = int(number)
    for name in _BOOLEANS:
        if not isinstance(given.get(name, False), bool):
            raise ArgumentError(f'has a value for "{name}" that is neither true nor false')
    settings = {name: given[name] for name in _SAMPLING if name in given}
    for name in given.keys() & _LENGTHS:
        if type(given[name]) is not int or given[name] < 1:
            raise ArgumentError(f'has a "{name}" that is not an integer of at least 1')
        _merge(settings, {"max_new_tokens": given[name]})
    if "do_sample" in given:
        settings["temperature"] = given.get("temperature", 1.0) if given["do_sample"] else 0.0
    if isinstance(biases := settings.get("logit_bias"), dict):  # JSON's keys are strings
        settings["logit_bias"] = {_token_id(token): bias for token, bias in biases.items()}
    _merge(settings, _endpoint(str(fields.get("url"))))
    if "chat" in given:
        _merge(settings, {"chat": given["chat"]})
    if given.get("raw"):
        _merge(settings, {"chat": False})
    elif "raw" in given:
        settings.setdefault("chat", None)  # the template, if there is one
    return settings | _for_the_template(fields, given)


def _token_id(token: str) -> int | str:
    return int(token) if token.isdecimal() and len(token) < 20 else token


def _endpoint(url: str) -> Fields:
    """A url that is no path of an API says where the prompt came from."""
    if not url.startswith("/"):
        return {}
    if url.endswith(("/chat/completions", "/responses")):
        return {"chat": True}
    if url.endswith("/completions"):
        return {"chat": False}
    if url.startswith("/v1/") or url.endswith("/embeddings"):
        raise ArgumentError(f'has the "url" {url:.60}, which does not generate text')
    return {}


def _for_the_template(fields: Fields, given: Fields) -> Fields:
    tools, functions = (_decoded(fields.get(name) or []) for name in _TOOLS)
    kwargs = given.get("chat_template_kwargs", {})
    if not (isinstance(tools, list) and isinstance(functions, list) and isinstance(kwargs, dict)):
        raise ArgumentError('needs a list as "tools", and an object as "chat_template_kwargs"')
    tools = [*tools, *({"type": "function", "function": each} for each in functions)]
    kwargs = kwargs | {name: given[name] for name in _FOR_THE_TEMPLATE if name in given}
    inputs = {"tools": tools, "chat_template_kwargs": kwargs}
    if tools or kwargs:
        limits.check_nested(inputs)
    return {name: value for name, value in inputs.items() if value}
