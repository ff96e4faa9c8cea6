"""Render a chat with the target's template.

OpenAI's API and the templates spell the same message in different ways. A template that is given
the wrong spelling seldom fails: it prints a Python repr, or nothing. So the template is first run
on marks, to see which spelling it reads.
"""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any

from specfx.decode.limits import check_nested
from specfx.errors import ArgumentError, summarise

Message = dict[str, Any]

_MARK = "<\x01>"  # a repr and JSON both escape it
_ROLES = ("system", "user", "assistant", "tool")
_RESULT_ROLES = ("tool", "function", "ipython")
_ROLES_TO_TRY = 8  # each costs a run of the template
_NEWER_ROLES = {"developer": "system", "function": "tool"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image", "audio", "video", "file")
_NEW_TURN = "add_generation_prompt"
_TEMPLATE_ARGUMENTS = (_NEW_TURN, "continue_final_message", "documents")


@dataclass(frozen=True)
class Chat:
    """Messages, or a user's one message, with what else the template is to be given."""

    messages: list[Any] | str
    tools: list[Any] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "role")


def template_arguments(chat: Chat, tokenizer: Any) -> dict[str, Any]:
    """What `apply_chat_template` needs, in the spelling that this template reads."""
    given = chat.messages
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    check_nested([given, chat.tools, chat.template_kwargs])
    messages = [_checked(message) for message in given]
    if not any(map(_says_something, messages)):
        raise ArgumentError("is empty")
    if messages[-1]["role"] == "assistant" and not _says_something(messages[-1]):
        del messages[-1]  # an answer that begins with nothing is a new one
    if not getattr(tokenizer, "chat_template", None):
        raise ArgumentError("is a chat, but the target has no chat template")

    _check_parts_are_known(messages, str(tokenizer.chat_template))
    settings = {"tools": chat.tools or None, **_settings(chat, messages[-1], tokenizer)}
    messages = [_with_known_names(each, str(tokenizer.chat_template)) for each in messages]
    probe = _TemplateProbe(tokenizer, {**settings, "continue_final_message": False})
    arguments = {"conversation": probe.respelt(messages), **settings}
    unusual = sorted({each["role"] for each in messages}.difference(_ROLES))
    for role in unusual[:_ROLES_TO_TRY]:
        if probe.drops(role, arguments["conversation"]):
            raise ArgumentError(f"has the role {role!r:.40}, which the chat template leaves out")
    for name in ("tools", "documents"):
        if settings.get(name) and probe.ignores(name, arguments["conversation"]):
            raise ArgumentError(f"has {name}, but the target's chat template takes none")
    return arguments


def render(tokenizer: Any, arguments: Mapping[str, Any]) -> str:
    try:
        text: str = tokenizer.apply_chat_template(**arguments, tokenize=False)
    except Exception as error:  # a template may raise anything
        cause = summarise(error)[:300]
        raise ArgumentError(f"does not fit the chat template ({cause})") from error
    return text


def _settings(chat: Chat, last: Message, tokenizer: Any) -> dict[str, Any]:
    """A last message of the assistant's is the start of the answer, unless it calls a tool."""
    given = dict(chat.template_kwargs)
    reserved = inspect.signature(tokenizer.apply_chat_template).parameters if given else ()
    for name in given:
        if not isinstance(name, str) or (name in reserved and name not in _TEMPLATE_ARGUMENTS):
            raise ArgumentError(f"has {name!r} in chat_template_kwargs, which cannot be set there")
    is_open = last["role"] == "assistant" and last.get("content") and not _calls(last)
    continues = given.get("continue_final_message", is_open and not given.get(_NEW_TURN))
    return {_NEW_TURN: not continues, **given, "continue_final_message": continues or False}


def _checked(given: Any) -> Message:
    if hasattr(given, "model_dump"):  # as OpenAI's client returns them
        given = given.model_dump()
    elif is_dataclass(given) and not isinstance(given, type):
        given = asdict(given)
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ArgumentError('has a message without a "role"')
    message = {key: value for key, value in given.items() if value is not None and value != []}
    if (role := message["role"].strip().lower()) in _ROLES:
        message["role"] = role
    has_tools = any("tool" in str(key) for key in message)
    if "content" not in given and message["role"] != "assistant" and not has_tools:
        raise ArgumentError('has a message without a "content"')
    if isinstance(message.get("refusal"), str):
        message.setdefault("content", message["refusal"])
    if _has_data(given):
        message["content"] = given["content"]
    elif isinstance(message.get("content"), list | tuple):
        message["content"] = [_checked_part(part) for part in message["content"]]
    if not isinstance(message.get("tool_calls", []), list | tuple):
        raise ArgumentError('has "tool_calls" that are not a list')
    return message


def _has_data(message: Mapping[str, Any]) -> bool:
    """A list that a tool returned is the template's to print, unless it is plainly text."""
    role, content = message["role"].strip().lower(), message.get("content")
    if role not in _RESULT_ROLES or not isinstance(content, list | tuple):
        return False
    return not content or not all(map(_is_only_text, content))


def _is_only_text(part: Any) -> bool:
    key = _TEXT_PARTS.get(str(part.get("type"))) if isinstance(part, Mapping) else None
    if key is None or not isinstance(part.get(key), str):
        return False
    return all(name in ("type", key, "cache_control") or part[name] in (None, []) for name in part)


def _checked_part(part: Any) -> Any:
    kind = str(part.get("type", "text")) if isinstance(part, Mapping) else ""
    if any(medium in kind for medium in _MEDIA):
        raise ArgumentError(f"has a message with a part of type {kind!r}; specfx reads only text")
    if kind in _TEXT_PARTS and isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        return {"type": "text", "text": text}
    return part


def _check_parts_are_known(messages: list[Message], template: str) -> None:
    """A tool's result may have any form, but another part needs a template that names its type."""
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) and not _has_data(message) else ():
            kind = str(part.get("type", "text")) if isinstance(part, Mapping) else "text"
            if kind != "text" and kind not in template:
                raise ArgumentError(f"has a part of type {kind!r:.40}, which the template lacks")


def _with_known_names(message: Message, template: str) -> Message:
    """OpenAI has renamed two roles and its calls. Most templates know one name for each."""

    def knows(name: str) -> bool:
        return any(f"== {quote}{name}{quote}" in template for quote in "'\"")

    message, role = dict(message), message["role"]
    if (role == "developer" and role not in template) or (role == "function" and not knows(role)):
        message["role"] = _NEWER_ROLES[role]
    if "function_call" in message and ".function_call" not in template and not knows("function"):
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    return message


def _says_something(message: Message) -> bool:
    return any(value for key, value in message.items() if key not in ("role", "name"))


def _calls(message: Message) -> bool:
    return "tool_calls" in message or "function_call" in message


def _texts(message: Message) -> list[str] | None:
    """None for content that is more than text, such as a tool's structured result."""
    if _has_data(message):
        return None
    content = message.get("content", [])
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [
        part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part
        for part in parts
    ]
    return texts if all(isinstance(text, str) for text in texts) else None


def _as_given(message: Message) -> Message:
    return message


def _as_string(message: Message) -> Message:
    texts = _texts(message)
    return message if texts is None else {**message, "content": "\n".join(texts)}


def _as_parts(message: Message) -> Message:
    if (texts := _texts(message)) is None:
        return message
    return {**message, "content": [{"type": "text", "text": text} for text in texts]}


def _with_marked_text(message: Message) -> Message:
    if not _texts(message):
        return message
    is_string = isinstance(message["content"], str)
    return {**message, "content": _MARK if is_string else [{"type": "text", "text": _MARK}]}


def _with_arguments(message: Message, change: Callable[[str], Any]) -> Message:
    """OpenAI gives a call's arguments as JSON in a string. Most templates want the object."""

    def changed(call: Any) -> Any:
        if isinstance(call, Mapping) and isinstance(call.get("arguments"), str):
            return {**call, "arguments": change(call["arguments"])}
        if isinstance(call, Mapping) and "function" in call:
            return {**call, "function": changed(call["function"])}
        return call

    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": [changed(call) for call in message["tool_calls"]]}


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):  # a model wrote them, and the template gets them as is
        return arguments


@dataclass
class _TemplateProbe:
    tokenizer: Any
    settings: Mapping[str, Any]

    def respelt(self, messages: list[Message]) -> list[Message]:
        parsed = [_with_arguments(each, _parsed) for each in messages]
        if parsed != messages:
            marked = [_with_arguments(each, lambda _: _MARK) for each in messages]
            prints_strings = self._marks_shown(self._with_readable_content(marked)) > 0
            messages = messages if prints_strings else parsed
        return self._with_readable_content(messages)

    def ignores(self, name: str, messages: list[Message]) -> bool:
        text = self._rendered(messages)
        return text is not None and text == self._rendered(messages, **{name: None})

    def drops(self, role: str, messages: list[Message]) -> bool:
        marked = [_with_marked_text(each) if each["role"] == role else each for each in messages]
        text = self._rendered(messages)
        return marked != messages and text is not None and text == self._rendered(marked)

    def _with_readable_content(self, messages: list[Message]) -> list[Message]:
        marked = [_with_marked_text(each) for each in messages]
        shown = {_as_given: self._marks_shown(marked)}
        if shown[_as_given] == sum(bool(_texts(each)) for each in messages):
            return messages
        shown |= {each: self._marks_shown([*map(each, marked)]) for each in (_as_string, _as_parts)}
        return [*map(max((_as_string, _as_given, _as_parts), key=shown.__getitem__), messages)]

    def _marks_shown(self, messages: list[Message]) -> int:
        text = self._rendered(messages)
        return -1 if text is None else text.count(_MARK)

    def _rendered(self, messages: list[Message], **changes: Any) -> str | None:
        try:
            return render(self.tokenizer, {"conversation": messages, **self.settings, **changes})
        except ArgumentError:
            return None
