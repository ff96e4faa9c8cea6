"""A tokenizer from a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping as conversion

from specfx.errors import ArgumentError

# The ways to split text, beside those that transformers has a pattern for.
_AS_GPT2 = ("default", "gpt-2", "olmo", "mpt")
_DIGITS_APART = ("smollm", "starcoder", "refact", "command-r")
# These take a word that is in the vocabulary as it is, and begin a text with a token.
_AS_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def tokenizer_of(metadata: Mapping[str, Any]) -> Any:
    """None if the file has no vocabulary."""
    stated = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if not (tokens := stated.get("tokens")):
        return None
    is_bytes = stated.get("model") == "gpt2"
    core = _of_bytes(stated) if is_bytes else _of_pieces(stated)
    ids = {name: stated.get(f"{kind}_token_id") for name, kind in _SPECIAL.items()}
    adds_bos = stated.get("add_bos_token", not is_bytes or stated.get("pre") in _AS_LLAMA3)
    if adds_bos and (bos := ids["bos_token"]) is not None:
        first = {"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}
        core.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[first])
    special = {name: tokens[index] for name, index in ids.items() if index is not None}
    template = metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def _of_bytes(stated: Mapping[str, Any]) -> Any:
    """transformers' conversion loses special tokens that are not ASCII, such as DeepSeek's."""
    tokens, split = stated["tokens"], stated.get("pre", "default")
    if pattern := conversion.GGUF_PRE_TOKENIZER_SPLITS.get(split):
        first: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated")]
    elif split in (*_AS_GPT2, *_DIGITS_APART):
        first = [pre_tokenizers.Digits(individual_digits=True)] * (split in _DIGITS_APART)
    else:
        raise ArgumentError(f"it splits text as {split!r}, which specfx cannot; pass `tokenizer=`")
    merges = [tuple(merge.split(" ")) for merge in stated.get("merges", ())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split in _AS_LLAMA3))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.Sequence([*first, as_bytes]),
        decoders.ByteLevel(),
    )
    core.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind == TokenType.CONTROL)
            for token, kind in zip(tokens, stated.get("token_type", ()), strict=False)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return core


def _of_pieces(stated: Mapping[str, Any]) -> Any:
    """SentencePiece's vocabulary has scores, from which transformers works out the merges."""
    given = {
        key: stated[key] for key in ("tokens", "token_type", "scores", "merges") if key in stated
    }
    architecture, kind = stated["general.architecture"], {"tokenizer_type": stated.get("model")}
    core, _ = conversion.convert_gguf_tokenizer(architecture, given | kind)
    if not stated.get("add_space_prefix", True) and "gemma" not in architecture:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence(steps)
    return core
