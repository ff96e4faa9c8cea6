"""Turn the settings in a row into arguments of `Speculator.generate`."""

from typing import Any

from specfx.cli.prompts.fields import Fields, decoded, merge
from specfx.decode import limits
from specfx.decode.sequence import SAMPLING_NAMES
from specfx.errors import ArgumentError

LENGTHS = (
    *("max_new_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("n_predict", "num_predict"),
)
_FOR_THE_TEMPLATE = (
    *("add_generation_prompt", "continue_final_message", "documents"),
    *("enable_thinking", "reasoning_effort"),
)
_SWITCHES = ("do_sample", "raw", "chat")
_BOOLEANS = (*_SWITCHES, "add_generation_prompt", "continue_final_message", "enable_thinking")
_STOPS = ("stop", "stop_sequences", "stop_strings")
SETTINGS = (
    *(*LENGTHS, *SAMPLING_NAMES, *_STOPS, *_FOR_THE_TEMPLATE, *_SWITCHES),
    *("logprobs", "top_logprobs", "chat_template_kwargs"),
)
TOOLS = ("tools", "functions")


def settings_of(fields: Fields) -> Fields:
    given = {name: decoded(fields[name]) for name in SETTINGS if name in fields}
    for name in given.keys() & {*LENGTHS, "top_k", "seed", "logprobs", "top_logprobs"}:
        # pandas writes a column of integers as floats if it has a gap.
        if isinstance(number := given[name], float) and number.is_integer() and number < 2**53:
            given[name] = int(number)
    for name in _BOOLEANS:
        if not isinstance(given.get(name, False), bool):
            raise ArgumentError(f'has a value for "{name}" that is neither true nor false')
    settings = {name: given[name] for name in SAMPLING_NAMES if name in given}
    for name in given.keys() & LENGTHS:
        if type(given[name]) is not int or given[name] < 1:
            raise ArgumentError(f'has a "{name}" that is not an integer of at least 1')
        merge(settings, {"max_new_tokens": given[name]})
    if "do_sample" in given:
        settings["temperature"] = given.get("temperature", 1.0) if given["do_sample"] else 0.0
    if isinstance(biases := settings.get("logit_bias"), dict):  # JSON's keys are strings
        settings["logit_bias"] = {_token_id(token): bias for token, bias in biases.items()}
    for name in given.keys() & _STOPS:
        # A string that happens to be JSON, such as a number, is still a string.
        strings = given[name] if isinstance(given[name], list) else [fields[name]]
        merge(settings, {"stop": strings} if strings not in ([], [""]) else {})
    settings |= _logprobs(given.get("logprobs"), given.get("top_logprobs"))
    merge(settings, _endpoint(str(fields.get("url"))))
    if "chat" in given:
        merge(settings, {"chat": given["chat"]})
    if given.get("raw"):
        merge(settings, {"chat": False})
    elif "raw" in given:
        settings.setdefault("chat", None)  # the template, if there is one
    return settings | _for_the_template(fields, given)


def _logprobs(asked: Any, top: Any) -> Fields:
    """A count, as in a completion. Or true, as in a chat, with the count beside it."""
    count = top or (0 if asked is True else asked or None)
    return {} if count is None else {"logprobs": count}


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
    tools, functions = (decoded(fields.get(name) or []) for name in TOOLS)
    kwargs = given.get("chat_template_kwargs", {})
    if not (isinstance(tools, list) and isinstance(functions, list) and isinstance(kwargs, dict)):
        raise ArgumentError('needs a list as "tools", and an object as "chat_template_kwargs"')
    tools = [*tools, *({"type": "function", "function": each} for each in functions)]
    kwargs = kwargs | {name: given[name] for name in _FOR_THE_TEMPLATE if name in given}
    inputs = {"tools": tools, "chat_template_kwargs": kwargs}
    if tools or kwargs:
        limits.check_nested(inputs)
    return {name: value for name, value in inputs.items() if value}
