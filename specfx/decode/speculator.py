"""`specfx.Speculator`: check a request, and run it on a target and its drafter."""

import inspect
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from specfx.backend.compiled import unwrapped
from specfx.decode.acceptance import RULES
from specfx.decode.answer import Answer
from specfx.decode.drafters.binding import Wiring
from specfx.decode.drafters.head_files.checkpoint import HeadCheckpoint
from specfx.decode.drafters.opening import open_drafter
from specfx.decode.job import Job
from specfx.decode.kept import Keeping
from specfx.decode.limits import MAX_DRAFT_TOKENS
from specfx.decode.loading.arguments import parse_loading
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.decode.loading.opening import open_checkpoint
from specfx.decode.loading.vocabularies import check_same_tokens
from specfx.decode.pair import Pair, PairConfig
from specfx.decode.placement import place
from specfx.decode.prompts.requests import by_argument, parse_requests
from specfx.decode.prompts.settings import checked_integer
from specfx.decode.results import Chunk, Generation
from specfx.decode.sequence import Request
from specfx.decode.stream import Stream
from specfx.errors import ArgumentError, SpecfxError, SpecfxWarning, check_choice
from specfx.options import split_options, warn_of_unused_drafter
from specfx.parallel.communicator import communicator_for
from specfx.parallel.meshes import Grid, device_of, grid_of
from specfx.parallel.replication import sharding_group


class Speculator:
    """Decoding of `target`, sped up by `draft`, which leaves the output as it would be without.

    `target` is a transformers model, a folder, a GGUF file or a Hub name. `draft` is the same,
    the checkpoint of an EAGLE, EAGLE-3, MTP or DFlash head, "mtp" for the target's own, "ngram" or
    None. `options` go to the backend for both models, and `draft_options` for the drafter alone.
    With a `mesh`, every rank makes one and calls it alike. docs/decoding.md describes
    each argument.
    """

    def __init__(
        self,
        target: Any,
        draft: Any = None,
        num_draft_tokens: int | Literal["auto"] = "auto",
        *,
        acceptance: str = "match",
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        weights: str = "stored",
        mesh: Any = None,
        draft_tp: int | None = None,
        draft_max_len: int | None = None,
        draft_taps: list[int | str] | None = None,
        draft_flags: Mapping[str, bool] | None = None,
        draft_eager: bool = False,
        draft_options: Mapping[str, Any] | None = None,
        max_batch_size: int = 16,
        reuse: bool = True,
        max_kept_bytes: int = 2 << 30,
        trust_remote_code: bool = False,
        on_progress: Callable[[str], object] | None = None,
        **options: Any,
    ) -> None:
        grid = Grid(sharding_group(unwrapped(target))) if mesh is None else grid_of(mesh)
        ranks = communicator_for(*grid)
        self._ranks = ranks
        with ranks.call():
            own_names = tuple(inspect.signature(Speculator).parameters)
            target_options, own_options = split_options(
                options, draft_options or {}, draft_eager, own_names
            )
            self.num_draft_tokens = num_draft_tokens
            check_choice("acceptance", acceptance, RULES)
            self._max_batch_size = checked_integer("max_batch_size", max_batch_size, least=1)
            self.reuse = reuse
            self._max_kept_bytes = checked_integer("max_kept_bytes", max_kept_bytes, least=0)
            if draft_max_len is not None:
                checked_integer("draft_max_len", draft_max_len, least=1)

            # Whatever can be refused from the small files is, before any weights are fetched.
            loading = parse_loading(device or device_of(mesh), dtype, trust_remote_code, weights)
            checkpoint = open_checkpoint(target, "target", loading)
            tokenizer = checkpoint.tokenizer() if tokenizer is None else tokenizer
            open_model = partial(open_checkpoint, role="draft", loading=loading)
            draft = open_drafter(draft, checkpoint, draft_taps, draft_flags, open_model)
            head = draft.spec if isinstance(draft, HeadCheckpoint) else None
            if head:
                _announce_guesses(draft)
            elif isinstance(draft, Checkpoint):
                check_same_tokens(checkpoint, tokenizer, draft)
            ranks.barrier()  # after which the ranks know whether they share memory
            is_on_cpu = loading.device in (None, torch.device("cpu"))
            placement = place(checkpoint, draft, grid, draft_tp, is_on_cpu)
            if draft is None or draft == "ngram":
                warn_of_unused_drafter(own_options, draft_options, draft_tp)
            ranks.require_equal(
                {
                    "kind of drafter": type(draft).__name__,
                    "taps and flags": head and (head.family.name, head.taps, head.flags),
                    "draft_tp": draft_tp == 1 if grid.pp else placement.draft is None,
                    "max_batch_size": self._max_batch_size,
                    "acceptance": acceptance,
                    "dtype": str(loading.dtype),
                    "weights": weights,
                },
            )

            def progress(message: str) -> None:
                if on_progress:
                    with ranks.callback():
                        on_progress(message)

            config = PairConfig(
                checkpoint,
                target_options,
                draft,
                own_options,
                draft_max_len,
                tokenizer,
                progress,
                placement,
                ranks,
                RULES[acceptance],
            )
            self._pair = Pair(config)
            self._identity = ranks.all_gather_object(uuid.uuid4())[0]
        self._lock = threading.Lock()
        self._holder: int | None = None  # the thread whose call, or whose stream, is under way

    @property
    def tokenizer(self) -> Any:
        return self._pair.config.tokenizer

    @property
    def draft_model(self) -> torch.nn.Module | None:
        """The drafter's module as it runs: sharded, and with the weights that it borrowed.

        Of several pipeline stages, only the last has one.
        """
        return self._pair.draft_model

    @property
    def wiring(self) -> Wiring | None:
        """The taps, flags and borrowed weights of a drafter that is a head."""
        return self._pair.wiring

    @property
    def num_draft_tokens(self) -> int | Literal["auto"]:
        """Tokens drafted per round, or "auto". 0 turns speculation off."""
        return self._num_draft_tokens

    @num_draft_tokens.setter
    def num_draft_tokens(self, value: int | Literal["auto"]) -> None:
        if value != "auto":
            checked_integer(
                'num_draft_tokens, if not "auto",', value, least=0, most=MAX_DRAFT_TOKENS
            )
        self._num_draft_tokens: int | Literal["auto"] = value

    @property
    def reuse(self) -> bool:
        """Whether a prompt that begins as an earlier text did skips the tokens that they share."""
        return self._reuse

    @reuse.setter
    def reuse(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise ArgumentError(f"reuse must be True or False, not {value!r}")
        self._reuse = value

    @property
    def kept_bytes(self) -> int:
        """The memory of the caches on this rank. Between calls it is at most `max_kept_bytes`."""
        return self._pair.kept.nbytes

    def forget(self) -> None:
        """Drop all that is kept of earlier prompts and answers, and free its memory."""
        with self._exclusive("forget") as pair:
            pair.kept.forget()

    def warm_up(self) -> None:
        """Compile now. Otherwise the first `generate` does, once it has checked its prompts."""
        with self._exclusive("warm_up") as pair:
            pair.warm_up(self.num_draft_tokens)

    def generate(
        self,
        prompts: Any,
        max_new_tokens: Any = 64,
        temperature: Any = 0.0,
        top_k: Any = 0,
        top_p: Any = 1.0,
        seed: Any = None,
        *,
        min_p: Any = 0.0,
        repetition_penalty: Any = 1.0,
        logit_bias: Any = None,
        logits_processors: Any = None,
        eos_token_id: Any = ...,
        stop: Any = None,
        logprobs: Any = None,
        chat: Any = False,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        on_chunk: Callable[[Chunk], object] | None = None,
    ) -> Generation:
        """Continue each prompt: a string, a list of token ids or a list of chat messages.

        `eos_token_id` is one id or several; the model's by default, and None for no stop. `stop`
        has strings that end the text, and `logprobs` is how many of the best tokens to report. With
        `chat`, strings are user messages (None: if the target has a chat template). `tools` and
        `chat_template_kwargs` go to that template. All settings but `eos_token_id` are one value,
        or a list with one for each prompt. `on_chunk` gets new tokens as soon as they are final.
        """
        given = dict(locals())  # the arguments, by name
        with open_job(self, partial(_requests, given), on_chunk is not None) as job:
            for chunks in job.rounds():
                if on_chunk is not None:
                    with job.pair.users_code():
                        for chunk in chunks:
                            on_chunk(chunk)
        return job.result()

    def stream(self, prompts: Any, *args: Any, **settings: Any) -> Stream:
        """As `generate`, but an iterator gives the chunks, and can cancel an answer."""
        given = inspect.signature(self.generate).bind(prompts, *args, **settings)
        given.apply_defaults()
        if given.arguments["on_chunk"]:
            raise ArgumentError("stream takes no on_chunk, since it gives the chunks itself")
        job = open_job(self, partial(_requests, given.arguments), is_watched=True)
        return Stream(job, self._note_holder)

    def draft_logits(self, prompt: Any, steps: int = 3) -> torch.Tensor:
        """The drafter's logits for `steps` greedy drafts after a prompt: [steps, vocabulary].

        The text cannot show a miswired drafter, since the target corrects it. These can.
        """
        with self._exclusive("draft_logits") as pair:
            with self._ranks.together():
                if pair.drafter is None or not pair.has_draft_network:
                    raise ArgumentError("only a drafter that is a model or a head has logits")
                checked_integer(
                    "steps", steps, least=1, most=pair.drafter.block or MAX_DRAFT_TOKENS
                )
                (tokens,) = pair.encoder.encode_all([prompt], False)
                longest = (pair.drafter.max_length or sys.maxsize) - steps
                if not 2 <= len(tokens) <= longest:
                    raise ArgumentError(
                        f"the prompt must have 2 to {longest} tokens, not {len(tokens)}"
                    )
            self._ranks.require_equal({"prompt": tokens, "steps": steps})
            pair.warm_up(steps)
            return pair.draft_logits(pair.drafter, tokens, steps)

    @contextmanager
    def _exclusive(self, method: str) -> Iterator[Pair]:
        """The pair, up to date. Other threads wait, since a drafter holds one batch's state."""
        with self._ranks.call():
            if is_busy(self):
                raise SpecfxError(
                    "a Speculator cannot be called from its own callbacks, or while its stream is "
                    "open in this thread; close the stream first"
                )
            with self._lock:
                try:
                    self._note_holder()
                    self._ranks.require_equal({"Speculator": self._identity, "method": method})
                    if self._pair.is_stale(method == "draft_logits" or self.num_draft_tokens != 0):
                        self._pair.kept.forget()
                        self._pair = Pair(self._pair.config)
                    self._ranks.stage.require_equal(self._pair.weights_in_common())
                    yield self._pair
                finally:
                    self._holder = None

    def _note_holder(self) -> None:
        self._holder = threading.get_ident()


@contextmanager
def open_job(
    speculator: Speculator,
    parse: Callable[[Pair], list[Request]],
    is_watched: bool,
    as_one_batch: bool = False,
) -> Iterator[Job]:
    """`as_one_batch` is for transformers' loop, which wants all rows at once, and no text."""
    ranks, drafts = speculator._ranks, speculator.num_draft_tokens
    with speculator._exclusive("generate") as pair:
        with ranks.together():
            requests = parse(pair)
        keeping = Keeping(speculator.reuse, speculator._max_batch_size, speculator._max_kept_bytes)
        ranks.require_equal(by_argument(requests) | {"reuse": keeping.reuses})
        seeded = ranks.all_gather_object([each.sampling.seeded() for each in requests])[0]
        tokenizer = None if as_one_batch else speculator.tokenizer
        answers = [
            Answer(index, replace(request, sampling=seeded[index]), pair.encoder.context, tokenizer)
            for index, request in enumerate(requests)
        ]
        pair.warm_up(drafts)
        rows = max(keeping.most_rows, len(requests) if as_one_batch else 0)
        loop = pair.loop_for_a_call(drafts, rows)
        loop.in_step = as_one_batch and requests[0].guide is not None
        with pair.kept.lent_to(loop, keeping) as kept:
            yield (job := Job(pair, loop, kept, answers, ranks.any(is_watched)))
            job.rows = None


def is_busy(speculator: Speculator) -> bool:
    """Whether this thread is within one of its calls."""
    return speculator._holder == threading.get_ident()


def current_pair(speculator: Speculator) -> Pair:
    """For specfx's own tools, which look inside. It is no part of the public interface."""
    return speculator._pair


def _requests(given: Mapping[str, Any], pair: Pair) -> list[Request]:
    return parse_requests(given, pair.encoder, pair.target.model)


def _announce_guesses(head: HeadCheckpoint) -> None:
    for subject, guess in head.spec.guesses.items():
        argument = (
            "draft_taps (--draft-taps)" if subject == "taps" else "draft_flags (--draft-flag)"
        )
        message = f"the drafter {head.name!r}: {guess}. To settle it, pass {argument}"
        warnings.warn(message, SpecfxWarning, stacklevel=3)
