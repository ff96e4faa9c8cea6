"""What one entry of a prompt file asks, in the layouts of prompt sets and batch jobs.

A key is the prompt, an id, a setting, or a setting that specfx lacks, which is refused. Any other
is a note such as a category or a reference answer. Inside a request's body there are no notes.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from string import ascii_uppercase
from typing import Any

from specfx.decode import limits
from specfx.ir.errors import ArgumentError

Fields = dict[str, Any]

# Of several, the first counts: a set that has a "prompt" beside a "question" has formatted it.
_PROMPTS = (
    *("prompt", "messages", "turns", "conversations", "conversation", "contents"),
    *("instruction", "text", "question", "problem", "query", "goal", "input", "inputs"),
    *("prompt_token_ids", "input_ids"),
)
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
_LENGTHS = ("max_new_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "logit_bias", "seed")
_FOR_THE_TEMPLATE = (
    *("add_generation_prompt", "continue_final_message", "documents"),
    *("enable_thinking", "reasoning_effort"),
)
_SETTINGS = (*_LENGTHS, *_SAMPLING, *_FOR_THE_TEMPLATE, "chat_template_kwargs", "do_sample")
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
        ),
        ([], ""),
    ),
}
_KNOWN = (
    *(*_PROMPTS, *_SYSTEM, *_IDS, *_BODIES, *_SETTINGS, *_WITHOUT_EFFECT, *_LACKING),
    *("tools", "functions", "context", "choices", "url"),
)
_BY_LETTERS = {name.replace("_", ""): name for name in _KNOWN}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_MOST_KEYS = 1024


@dataclass(frozen=True)
class Row:
    """`settings` are arguments of `Speculator.generate`."""

    prompt: Any
    id: str | int | None = None
    settings: Fields = field(default_factory=dict)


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
    # What stands beside the list holds for all its entries.
    shared = {k: v for k, v in _fields(document).items() if k not in _IDS}
    limits.check_count(len(document[key]))
    return [shared | (e if isinstance(e, dict) else {"prompt": e}) for e in document[key]]


def parse_row(value: Any, place: str) -> Row:
    try:
        if not isinstance(value, dict):
            return Row(_checked(value))
        fields = _fields(value)
        return Row(_checked(_prompt(fields)), _id(fields), _settings(fields))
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
        elif name in _LACKING:
            if _decoded(value) not in _LACKING[name]:
                raise ArgumentError(f'has "{key}", which specfx cannot apply')
        elif name in _BODIES and isinstance(value, dict):
            _merge(fields, _fields(value, is_body or name != "row"))
        elif name not in _WITHOUT_EFFECT:
            _merge(fields, {name: value})
    return fields


def _merge(fields: Fields, more: Fields) -> None:
    for name, value in more.items():
        if name in fields and fields[name] != value and name not in _IDS:
            raise ArgumentError(f'has two values for "{name}"')
        fields.setdefault(name, value)


def _decoded(value: Any) -> Any:
    """A table has only strings, and some sets keep their tools as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _id(fields: Fields) -> str | int | None:
    given = next((fields[name] for name in _IDS if name in fields), None)
    return given if given is None or isinstance(given, str | int) else json.dumps(given)


def _prompt(fields: Fields) -> Any:
    key = next((name for name in _PROMPTS if name in fields), None)
    if key is None:
        raise ArgumentError('has no "prompt", "messages" or "text", or another key for a prompt')
    prompt = fields[key]
    if key in ("messages", *_TRANSCRIPTS) and isinstance(_decoded(prompt), list):
        prompt = _decoded(prompt)
    if key == "prompt" and isinstance(prompt, str) and isinstance(fields.get("messages"), list):
        prompt = _with_history(prompt, fields["messages"])
    elif isinstance(prompt, list) and (key in _TRANSCRIPTS or any(map(_is_message, prompt[:1]))):
        limits.check_nested(prompt)
        prompt = [_message(turn) for turn in prompt]
        prompt = _first_turn(prompt) if key in _TRANSCRIPTS else prompt
    if isinstance(task := prompt, str):
        prompt = task if key in ("prompt", "text") else _with_material(task, key, fields)
        _check_nothing_is_left_out(task, prompt, key, fields)
    systems = [fields[name] for name in _SYSTEM if fields.get(name)]
    if not systems or not _checked(prompt):
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    opening = [{"role": "system", "content": _content(each)} for each in systems]
    return messages if messages[: len(opening)] == opening else opening + messages


def _with_history(prompt: str, messages: list[Any]) -> Any:
    """Sets such as UltraChat repeat a turn of a whole chat as its prompt."""
    for index, message in enumerate(messages):
        if isinstance(message, dict) and str(message.get("content")).strip() == prompt.strip():
            return messages[: index + 1] if index else prompt
    raise ArgumentError('has a "prompt" that is none of its "messages"; keep one of the two')


def _with_material(task: str, key: str, fields: Fields) -> str:
    """A passage before a question, or the input after an instruction, and choices last."""
    names = ("input", "context") if key == "instruction" else ("context",)
    material = [_text(fields[name], name) for name in names if fields.get(name)]
    parts = [task, *material] if key == "instruction" else [*material, task]
    for name in ("choices", "options"):
        if choices := fields.get(name):
            if not isinstance(choices, list) or len(choices) > len(ascii_uppercase):
                raise ArgumentError(f'has "{name}" that are not a short list of strings')
            lettered = zip(ascii_uppercase, choices, strict=False)
            parts.append("\n".join(f"{letter}. {_text(each, name)}" for letter, each in lettered))
    return "\n\n".join(parts)


def _check_nothing_is_left_out(task: str, prompt: str, key: str, fields: Fields) -> None:
    """Another text of the row may be a piece of the prompt, or the task with its answer."""
    for name in ("input", "context") if key == "prompt" else (*_PROMPTS, "context"):
        if name == key or not isinstance(other := fields.get(name), str):
            continue
        if other.strip() not in prompt and task.strip() not in other:
            raise ArgumentError(f'has both "{key}" and "{name}"; join them into one "prompt"')


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f'has something else than text in "{name}"')
    return value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        "role" in value or "parts" in value or {"from", "value"} <= value.keys()
    )


def _message(turn: Any) -> Any:
    """A bare turn is the user's. ShareGPT and Gemini have their own words for a message."""
    if not isinstance(turn, dict):
        return {"role": "user", "content": turn}
    if "role" in turn and "parts" not in turn:
        return turn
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
        prompt = [_message(each) for each in prompt] if _is_message(prompt[0]) else prompt
    return prompt


def _settings(fields: Fields) -> Fields:
    given = {name: _decoded(fields[name]) for name in _SETTINGS if name in fields}
    for name in given.keys() & {*_LENGTHS, "top_k", "seed"}:
        # pandas writes a column of integers as floats if it has a gap.
        if isinstance(number := given[name], float) and number.is_integer() and number < 2**53:
            given[name] = int(number)
    settings = {name: given[name] for name in _SAMPLING if name in given}
    for name in given.keys() & _LENGTHS:
        if type(given[name]) is not int or given[name] < 1:
            raise ArgumentError(f'has a "{name}" that is not an integer of at least 1')
        _merge(settings, {"max_new_tokens": given[name]})
    if "do_sample" in given:
        settings["temperature"] = given.get("temperature", 1.0) if given["do_sample"] else 0.0
    if isinstance(biases := settings.get("logit_bias"), dict):  # JSON's keys are strings
        settings["logit_bias"] = {_token_id(token): bias for token, bias in biases.items()}
    if str(fields.get("url")).startswith("/"):
        settings |= _endpoint(fields["url"])
    return settings | _for_the_template(fields, given)


def _token_id(token: str) -> int | str:
    return int(token) if token.isdecimal() and len(token) < 20 else token


def _endpoint(url: str) -> Fields:
    if url.endswith(("/chat/completions", "/responses")):
        return {"chat": True}
    if url.endswith("/completions"):
        return {"chat": False}
    raise ArgumentError(f'has the "url" {url:.60}, which does not generate text')


def _for_the_template(fields: Fields, given: Fields) -> Fields:
    tools, functions = (_decoded(fields.get(name) or []) for name in ("tools", "functions"))
    kwargs = given.get("chat_template_kwargs", {})
    if not (isinstance(tools, list) and isinstance(functions, list) and isinstance(kwargs, dict)):
        raise ArgumentError('needs a list as "tools", and an object as "chat_template_kwargs"')
    tools = [*tools, *({"type": "function", "function": each} for each in functions)]
    kwargs = kwargs | {name: given[name] for name in _FOR_THE_TEMPLATE if name in given}
    inputs = {"tools": tools, "chat_template_kwargs": kwargs}
    if tools or kwargs:
        limits.check_nested(inputs)
    return {name: value for name, value in inputs.items() if value}
