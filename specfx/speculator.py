"""`specfx.Speculator`: load a target and a drafter, and wire them to the loop."""

import inspect
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from specfx.checkpoints import Checkpoint, check_same_tokens, parse_loading
from specfx.decode.draft_length import AutoLength, DraftLength, FixedLength
from specfx.decode.drafter import Drafter
from specfx.decode.loop import Loop
from specfx.decode.results import Chunk, Generation
from specfx.decode.runner import ModelRunner
from specfx.decode.sequence import Sequence
from specfx.decode.text import TextStream
from specfx.drafters import ModelDrafter, NgramDrafter
from specfx.ir.errors import ArgumentError, SpecfxWarning
from specfx.options import Options, parse_options
from specfx.prompts import PromptEncoder

MAX_DRAFT_TOKENS = 64


class Speculator:
    """Greedy decoding of `target`, sped up by `draft`, with exactly plain decoding's output.

    `target` is a transformers model, a folder or a Hub name. `draft` is the same, "ngram" or None.
    `options` go to the backend for both models, and `draft_options` for the drafter alone.
    docs/decoding.md describes each argument.
    """

    def __init__(
        self,
        target: Any,
        draft: Any = None,
        num_draft_tokens: int | Literal["auto"] = "auto",
        *,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        draft_max_len: int | None = None,
        draft_eager: bool = False,
        draft_options: Mapping[str, Any] | None = None,
        max_batch_size: int = 16,
        trust_remote_code: bool = False,
        on_progress: Callable[[str], object] | None = None,
        **options: Any,
    ) -> None:
        target_options, own_options = _split_options(options, draft_options or {}, draft_eager)
        self.num_draft_tokens = num_draft_tokens
        self._max_batch_size = _integer("max_batch_size", max_batch_size, least=1)
        if draft_max_len is not None:
            _integer("draft_max_len", draft_max_len, least=1)
        self._progress = on_progress or (lambda _: None)
        self._lock = threading.RLock()

        # Whatever can be refused from the small files is, before any weights are fetched.
        loading = parse_loading(device, dtype, trust_remote_code)
        checkpoint = Checkpoint(target, "target", loading)
        self.tokenizer = checkpoint.tokenizer() if tokenizer is None else tokenizer
        by_lookup = isinstance(draft, str) and draft == "ngram"
        small = None if draft is None or by_lookup else Checkpoint(draft, "draft", loading)
        if small:
            check_same_tokens(checkpoint, self.tokenizer, small)

        self._progress("Loading the target")
        self._target = ModelRunner(checkpoint.model(), target_options)
        vocabulary = self._target.anatomy.vocabulary
        self._encoder = PromptEncoder(self.tokenizer, vocabulary, *checkpoint.context())
        self._drafter: Drafter | None = NgramDrafter(draft_max_len) if by_lookup else None
        if small:
            self._progress("Loading the drafter")
            self._drafter = self._model_drafter(small, own_options, draft_max_len)
        self._auto = AutoLength(self._drafter.relative_cost if self._drafter else 0.0)

    @property
    def num_draft_tokens(self) -> int | Literal["auto"]:
        """Tokens drafted per round, or "auto". 0 turns speculation off."""
        return self._num_draft_tokens

    @num_draft_tokens.setter
    def num_draft_tokens(self, value: int | Literal["auto"]) -> None:
        if value != "auto":
            _integer('num_draft_tokens, if not "auto",', value, least=0, most=MAX_DRAFT_TOKENS)
        self._num_draft_tokens: int | Literal["auto"] = value

    def warm_up(self) -> None:
        """Compile now. Otherwise the first `generate` does, once it has checked its prompts."""
        with self._lock:
            if not self._target.is_warm:
                self._progress("Compiling the target")
                self._target.warm_up()
            if self._drafter and self.num_draft_tokens and not self._drafter.is_warm:
                self._progress("Compiling the drafter")
                self._drafter.warm_up()

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        *,
        eos_token_id: Any = ...,
        chat: bool | None = False,
        on_chunk: Callable[[Chunk], object] | None = None,
    ) -> Generation:
        """Continue each prompt: a string, a list of token ids or a list of chat messages.

        `eos_token_id` is one id or several; the model's by default, and None for no stop. With
        `chat`, strings are user messages (None: if the target has a chat template). `on_chunk`
        gets new tokens as soon as they are final.
        """
        if temperature != 0:
            raise ArgumentError(f"temperature must be 0, not {temperature!r}: decoding is greedy")
        _integer("max_new_tokens", max_new_tokens, least=0)
        stops = self._stop_tokens(eos_token_id)
        encoded = self._encoder.encode_all(prompts, chat)
        answers = [_Answer(i, p, max_new_tokens, self.tokenizer) for i, p in enumerate(encoded)]

        with self._lock:
            self.warm_up()
            loop = self._new_loop()
            for first in range(0, len(answers), self._max_batch_size):
                batch = answers[first : first + self._max_batch_size]
                sequences = [
                    Sequence(
                        row, list(answer.prompt), min(answer.wanted, self._encoder.context), stops
                    )
                    for row, answer in enumerate(batch)
                ]
                for progress in loop.run(sequences):
                    for sequence, tokens in progress:
                        chunk = batch[sequence.row].add(sequence, tokens)
                        if on_chunk:
                            on_chunk(chunk)
        loop.stats.notes += loop.notes()

        reasons = [answer.finish_reason for answer in answers]
        if "context" in reasons:
            message = f"generation stopped at the target's context of {self._encoder.context_words}"
            warnings.warn(message, SpecfxWarning, stacklevel=2)
        texts = None if self.tokenizer is None else [answer.text for answer in answers]
        return Generation([answer.tokens for answer in answers], texts, reasons, loop.stats)

    def _model_drafter(
        self, checkpoint: Checkpoint, options: Options, max_len: int | None
    ) -> Drafter:
        runner, context = ModelRunner(checkpoint.model(), options), checkpoint.context()[0]
        # A decoding step takes about as long as reading the weights.
        cost = runner.weight_bytes / self._target.weight_bytes
        return ModelDrafter(
            runner, min(context, max_len or context), self._encoder.vocabulary, cost
        )

    def _new_loop(self) -> Loop:
        count = self.num_draft_tokens if self._drafter else 0
        length: DraftLength = self._auto if count == "auto" else FixedLength(count)
        return Loop(self._target, self._drafter if count else None, length)

    def _stop_tokens(self, given: Any) -> frozenset[int]:
        if given is ...:
            model = self._target.model
            given = getattr(getattr(model, "generation_config", model.config), "eos_token_id", None)
            return frozenset(_listed(given))
        last = self._encoder.vocabulary - 1
        return frozenset(_integer("eos_token_id", token, 0, last) for token in _listed(given))


class _Answer:
    """Collects one prompt's tokens and text."""

    def __init__(self, index: int, prompt: list[int], max_new_tokens: int, tokenizer: Any) -> None:
        self.index, self.prompt, self.wanted = index, prompt, len(prompt) + max_new_tokens
        self.tokens: list[int] = []
        self.text, self.finish_reason = "", "length"
        self._stream = None if tokenizer is None else TextStream(tokenizer, prompt)

    def add(self, sequence: Sequence, tokens: list[int]) -> Chunk:
        last = not sequence.room
        if sequence.stopped:
            self.finish_reason = "stop"
        elif last and sequence.max_length < self.wanted:
            self.finish_reason = "context"
        text = self._stream.push(tokens, last) if self._stream else None
        self.tokens += tokens
        self.text += text or ""
        return Chunk(self.index, tokens, text, self.finish_reason if last else None)


def _split_options(
    shared: Mapping[str, Any], draft_only: Mapping[str, Any], draft_eager: bool
) -> tuple[Options, Options]:
    if "role" in shared or "role" in draft_only:
        raise ArgumentError("a Speculator sets each model's role itself")
    target = parse_options(shared, tuple(inspect.signature(Speculator).parameters))
    eager = {} if draft_eager is False else {"eager": draft_eager}
    return target, parse_options({**shared, **draft_only, **eager, "role": "draft"})


def _integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
