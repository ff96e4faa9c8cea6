"""Put a row's prompt together from its question, passage, choices, turns and system message."""

import re
from string import ascii_uppercase
from typing import Any

from specfx.cli.prompts.fields import Fields, decoded
from specfx.decode import limits
from specfx.errors import ArgumentError

# Of several, the first counts: a set that has a "prompt" beside a "question" has formatted it.
_WHOLE_PROMPTS = ("prompt", "messages", "text")
PROMPTS = (
    *(*_WHOLE_PROMPTS, "turns", "conversations", "conversation", "contents"),
    *("instruction", "question", "problem", "query", "goal", "input", "inputs"),
    *("prompt_token_ids", "input_ids"),
)
_PASSAGES = ("context", "passage")
CHOICES = ("choices", "options")
_TRANSCRIPTS = ("turns", "conversations", "conversation")  # with the answers that were given
_SYSTEM = ("system", "system_prompt", "system_instruction", "instructions")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
KEYS = (*PROMPTS, *_SYSTEM, *_PASSAGES, *CHOICES)


def prompt_key(fields: Fields) -> str:
    key = next((name for name in PROMPTS if name in fields), None)
    if key is None:
        raise ArgumentError('has no "prompt", "messages" or "text", or another key for a prompt')
    return key


def prompt_of(key: str, fields: Fields) -> Any:
    prompt = fields[key]
    if key in ("messages", *_TRANSCRIPTS) and isinstance(decoded(prompt), list):
        prompt = decoded(prompt)
    if isinstance(prompt, list) and (key in _TRANSCRIPTS or any(map(is_message, prompt[:1]))):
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
    if not systems or not checked(prompt):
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
    for name in CHOICES:
        choices = _choices(name, fields)
        if choices and not (key in _WHOLE_PROMPTS and _mentions(checked(prompt), choices)):
            prompt += "\n\n" + "\n".join(f"{label}. {text}" for label, text in choices.items())
    return prompt


def _choices(name: str, fields: Fields) -> dict[str, str]:
    """By their labels, which are letters for a list."""
    given = decoded(fields.get(name) or [])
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
    for name in ("input", *_PASSAGES) if key in _WHOLE_PROMPTS else (*PROMPTS, *_PASSAGES):
        if name == key or not (other := fields.get(name)) or _holds(prompt, other):
            continue
        if task.strip() not in other if isinstance(other, str) else name in _PASSAGES:
            raise ArgumentError(f'has both "{key}" and "{name}"; join them into one "prompt"')


def _check_chat_has_its_material(prompt: list[Any], key: str, fields: Fields) -> None:
    """No place in a chat, or among token ids, is plainly the one for a passage or for choices."""
    for name in filter(fields.get, (*_PASSAGES, *CHOICES)):
        said = "\n".join(map(_said, checked(prompt)))
        choices = _choices(name, fields) if name in CHOICES else None
        if not (_holds(said, fields[name]) if choices is None else _mentions(said, choices)):
            raise ArgumentError(f'has both "{key}" and "{name}"; put the second into the first')


def _said(message: Any) -> str:
    content = message.get("content") if isinstance(message, dict) else None
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


def rival_of(key: str, fields: Fields) -> str | None:
    """A key that gives way to a whole prompt, though that was not made from it."""
    if key not in _WHOLE_PROMPTS or not isinstance(prompt := fields[key], str):
        return None
    for name in ("messages",) if key == "prompt" else PROMPTS:
        other = fields.get(name)
        opening = _said(other[0]) if other and isinstance(other, list) else other
        if isinstance(opening, str) and not _holds(prompt, opening):
            return name
    return None


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f'has something else than text in "{name}"')
    return value


def is_message(value: Any) -> bool:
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


def checked(prompt: Any) -> Any:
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
