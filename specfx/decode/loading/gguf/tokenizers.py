"""A tokenizer from a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

from tokenizers import pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping as conversion

from specfx.errors import ArgumentError

# The ways to split text that transformers has no rule for, and would take for GPT-2's.
_AS_GPT2 = ("default", "gpt-2", "olmo", "mpt")
_DIGITS_APART = ("smollm", "starcoder", "refact", "command-r")
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def tokenizer_of(metadata: Mapping[str, Any]) -> Any:
    """None if the file has no vocabulary."""
    stated = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if not (tokens := stated.get("tokens")):
        return None
    split, is_bytes = stated.get("pre", "default"), stated.get("model") == "gpt2"
    if is_bytes and split not in (*_AS_GPT2, *_DIGITS_APART, *conversion.GGUF_PRE_TOKENIZER_SPLITS):
        raise ArgumentError(f"it splits text as {split!r}, which specfx cannot; pass `tokenizer=`")
    given = {"tokenizer_type": stated.get("model"), "pre_tokenizer_type": split}
    given |= {
        key: stated[key] for key in ("tokens", "token_type", "scores", "merges") if key in stated
    }
    architecture = metadata["general.architecture"]
    core, _ = conversion.convert_gguf_tokenizer(architecture, given)
    if is_bytes and split in _DIGITS_APART:
        digits = pre_tokenizers.Digits(individual_digits=True)
        core.pre_tokenizer = pre_tokenizers.Sequence([digits, core.pre_tokenizer])

    ids = {name: stated.get(f"{kind}_token_id") for name, kind in _SPECIAL.items()}
    # The defaults are llama.cpp's.
    adds_bos = stated.get(
        "add_bos_token", not is_bytes or split in ("llama3", "llama-bpe", "tekken")
    )
    if adds_bos and (bos := ids["bos_token"]) is not None:
        first = {"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}
        core.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[first])
    special = {name: tokens[index] for name, index in ids.items() if index is not None}
    template = metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)
