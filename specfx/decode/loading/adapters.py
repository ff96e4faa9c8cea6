"""PEFT's adapters. They stay layers of their own, since to merge them would round the weights."""

import sys
from typing import Any

from specfx.errors import ArgumentError

# Each of these lives in the layers of the model. Others need code in PEFT's wrapper to run.
_IN_LAYERS = ("LORA", "IA3", "LOHA", "LOKR")


def without_peft_wrapper(model: Any) -> Any:
    """The transformers model in a `PeftModel`, with its adapters. Anything else stays as it is."""
    peft = sys.modules.get("peft")
    if not (peft and isinstance(model, peft.PeftModel)):
        return model
    for config in model.peft_config.values():
        check_adapter(config)
    return model.get_base_model()


def check_adapter(config: Any) -> None:
    kind = (
        "activated LoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type
    )
    if kind not in _IN_LAYERS:
        name = getattr(kind, "value", kind)
        raise ArgumentError(
            f"specfx runs adapters of the types {', '.join(_IN_LAYERS)}, not {name}"
        )
