"""What a call of transformers' `generate` may ask that specfx cannot do, each with its reason."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StopStringCriteria
from transformers.generation.configuration_utils import GenerationMode

from specfx.decode.loading.adapters import check_adapter, without_peft_wrapper
from specfx.errors import ArgumentError

# In their order, which a wrapper such as PEFT's hides.
_, *ARGUMENTS, _ = inspect.signature(GenerationMixin.generate).parameters

_TAKEN = (
    *("inputs", "input_ids", "attention_mask", "generation_config", "tokenizer", "streamer"),
    *("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria", "assistant_model"),
    *("negative_prompt_ids", "negative_prompt_attention_mask", "trust_remote_code"),
)
# transformers' loop calls these, and specfx's does not.
_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")
_MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION
_EXACT_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked")

# Each of these settings is an obstacle if its value passes the test.
_SETTINGS: Mapping[str, Callable[[Any], bool]] = {
    "num_beams": lambda beams: (beams or 1) > 1,
    "cache_implementation": lambda kind: kind not in _EXACT_CACHES,
    **dict.fromkeys(("output_attentions", "output_hidden_states", "token_healing"), bool),
    **dict.fromkeys(("is_assistant", "assistant_ensemble_weight"), bool),
}


class Obstacle(Exception):
    """Its message completes "generate() runs without speculation when ...". Nothing has run yet."""


def check_model(model: Any) -> None:
    for config in getattr(model, "peft_config", {}).values():
        try:
            check_adapter(config)
        except ArgumentError as error:
            raise Obstacle(f"it has an adapter that needs PEFT's own code ({error})") from error
    own = without_peft_wrapper(model)
    for name in _STEPS:
        # transformers_modules has the code that comes with a checkpoint.
        if not str(getattr(getattr(own, name), "__module__", "")).startswith("transformers"):
            raise Obstacle(f"its {name} has been replaced")


def check_arguments(model: Any, given: Mapping[str, Any]) -> None:
    """Before transformers prepares the call, which may run an encoder."""
    for name, value in given.items():
        is_unset = value is None or (value is False and name == "synced_gpus")
        if not (is_unset or name in _TAKEN or hasattr(model.generation_config, name)):
            raise Obstacle(f"it is given {name}")
    for name, is_an_obstacle in _SETTINGS.items():
        if is_an_obstacle(value := _setting(model, given, name)):
            raise Obstacle(f"{name} is {value!r}")


def stop_strings_of(model: Any, given: dict[str, Any]) -> list[StopStringCriteria]:
    """Take them out of the arguments."""
    strings, tokenizer = _setting(model, given, "stop_strings"), given.pop("tokenizer", None)
    if strings is None or tokenizer is None:  # without one, transformers raises its own error
        return []
    given["stop_strings"] = None
    return [StopStringCriteria(tokenizer, strings)]


def _setting(model: Any, given: Mapping[str, Any], name: str) -> Any:
    configs = given.get("generation_config"), model.generation_config
    values = (getattr(config, name, None) for config in configs)
    return given.get(name, next((value for value in values if value is not None), None))


def check_mode(config: Any) -> None:
    if (mode := config.get_generation_mode()) not in _MODES:
        raise Obstacle(f"its mode is {mode.value}")


def unpadded(input_ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    """Each row's own tokens. Only padding on the left changes nothing but the positions."""
    mask = torch.ones_like(input_ids) if mask is None else mask
    if mask.shape != input_ids.shape or not mask[:, -1:].all() or (mask.long().diff() < 0).any():
        raise Obstacle("its attention mask hides more than padding on the left")
    return [row[own.to(row.device) != 0].tolist() for row, own in zip(input_ids, mask, strict=True)]


def check_length(prompts: list[list[int]], new_tokens: int, context: tuple[int, str]) -> None:
    if max(map(len, prompts)) + new_tokens > context[0]:
        raise Obstacle(f"a prompt and max_new_tokens exceed the context of {context[1]}")
