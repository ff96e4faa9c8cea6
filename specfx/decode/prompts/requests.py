"""Check the arguments of `Speculator.generate`, and give each prompt its own."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from specfx.decode.guides import Processors
from specfx.decode.limits import MAX_SEQUENCE_TOKENS
from specfx.decode.prompts.chats import Chat, is_message
from specfx.decode.prompts.encoder import PromptEncoder, as_list, listed, naming
from specfx.decode.prompts.settings import (
    checked_integer,
    lists_per_prompt,
    parse_logprobs,
    parse_sampling,
    parse_stop,
    per_prompt,
)
from specfx.decode.sequence import SAMPLING_NAMES, Request
from specfx.errors import ArgumentError


def parse_requests(given: Mapping[str, Any], encoder: PromptEncoder, model: Any) -> list[Request]:
    """`given` has the arguments by name. The prompts come last, as tokenizing takes long."""
    prompts = listed(given["prompts"])
    count = len(prompts)
    lengths = per_prompt("max_new_tokens", given["max_new_tokens"], count)
    lengths = [_new_tokens(length, encoder.context) for length in lengths]
    sampling = parse_sampling(given, count, encoder.vocabulary)
    stops, chat_stops = _stop_tokens(given["eos_token_id"], encoder, model)
    strings, logprobs = parse_stop(given["stop"], count), parse_logprobs(given["logprobs"], count)
    specials = {own: _special_ids(own, encoder.tokenizer) for own in set(strings)}
    guides = _guides(given["logits_processors"], count)
    return [
        Request(
            tokens,
            lengths[at],
            (chat_stops if is_chat else stops) | specials[strings[at]],
            *(sampling[at], strings[at], logprobs[at], guides[at]),
        )
        for at, (tokens, is_chat) in enumerate(_encode(prompts, given, encoder, range(count)))
    ]


def check_longest(prompts: Any, given: Mapping[str, Any], encoder: PromptEncoder) -> None:
    """For a caller that has the prompts before it has loaded the model."""
    prompts = listed(prompts)
    _encode(prompts, given, encoder, [max(range(len(prompts)), key=lambda i: len(str(prompts[i])))])


def _encode(
    prompts: list[Any], given: Mapping[str, Any], encoder: PromptEncoder, indices: Iterable[int]
) -> list[tuple[list[int], bool]]:
    count = len(prompts)
    chat = per_prompt("chat", given["chat"], count)
    tools = lists_per_prompt("tools", given.get("tools"), count)
    kwargs = per_prompt("chat_template_kwargs", given.get("chat_template_kwargs"), count)
    encoded = []
    for index in indices:
        with naming(index, count):
            prompt = _with_template_inputs(prompts[index], chat[index], tools[index], kwargs[index])
            encoded.append(encoder.encode(prompt, chat[index]))
    return encoded


def by_argument(requests: list[Request]) -> dict[str, list[Any]]:
    """What ranks compare, under the names that the user knows."""
    return {
        "prompts": [each.prompt for each in requests],
        "max_new_tokens": [each.max_new_tokens for each in requests],
        "eos_token_id": [each.stop_tokens for each in requests],
        "stop": [each.stop for each in requests],
        "logprobs": [each.logprobs for each in requests],
        "logits_processors": [each.guide is not None for each in requests],
        **{name: [getattr(each.sampling, name) for each in requests] for name in SAMPLING_NAMES},
    }


def _new_tokens(given: Any, context: int) -> int:
    """Any number may stand for "until the context ends", where that is within the limit."""
    count = checked_integer("max_new_tokens", given, least=0)
    if min(count, context) > MAX_SEQUENCE_TOKENS:
        raise ArgumentError(f"max_new_tokens is above the limit of {MAX_SEQUENCE_TOKENS:,}")
    return count


def _guides(given: Any, prompts: int) -> list[Processors | None]:
    lists = lists_per_prompt("logits_processors", given, prompts)
    if wrong := [each for own in lists for each in own or () if not callable(each)]:
        raise ArgumentError(f"logits_processors must be functions, not {type(wrong[0]).__name__}")
    return [Processors(own) if own else None for own in lists]


def _special_ids(strings: tuple[str, ...], tokenizer: Any) -> set[int]:
    """The text leaves special tokens out, so a stop string that is one counts by its id."""
    if strings and tokenizer is None:
        raise ArgumentError("stop needs a tokenizer, and the target has none; pass one")
    added = tokenizer.get_added_vocab() if strings else {}
    return {added[each] for each in strings if each in added}


def _with_template_inputs(prompt: Any, chat: bool | None, tools: Any, kwargs: Any) -> Any:
    """Tools and template arguments would be lost on any prompt but a chat."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise ArgumentError(f"needs a dict as chat_template_kwargs, not {type(kwargs).__name__}")
    if not tools and not kwargs:
        return prompt
    prompt = as_list(prompt)
    has_messages = isinstance(prompt, list) and all(map(is_message, prompt[:1]))
    if not has_messages and (not isinstance(prompt, str) or chat is False):
        name = "tools" if tools else "chat_template_kwargs"
        raise ArgumentError(f"has {name}, so it must be a chat and not raw text or ids")
    return Chat(prompt, tools, kwargs or {})


def _stop_tokens(
    given: Any, encoder: PromptEncoder, model: Any
) -> tuple[frozenset[int], frozenset[int]]:
    """Those of a plain prompt, and those of a chat, whose turns end with the tokenizer's own."""
    if given is not ...:
        stops = _token_ids("eos_token_id", given, encoder.vocabulary - 1)
        return stops, stops
    # A default beyond the vocabulary is never generated, and is not the caller's mistake.
    default = getattr(getattr(model, "generation_config", model.config), "eos_token_id", None)
    stops = _token_ids("the model's eos_token_id", default, sys.maxsize)
    end_of_turn = getattr(encoder.tokenizer, "eos_token_id", None)
    return stops, stops | _token_ids("the tokenizer's eos_token_id", end_of_turn, sys.maxsize)


def _token_ids(name: str, given: Any, last: int) -> frozenset[int]:
    given = [] if given is None else as_list(given)
    tokens = given if isinstance(given, list | set | frozenset) else [given]
    return frozenset(checked_integer(name, token, 0, last) for token in tokens)
