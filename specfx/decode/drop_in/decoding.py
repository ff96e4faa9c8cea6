"""Take the place of transformers' loop, once it has prepared a call.

Where specfx's own sampler does all that the logits processors would, each row runs ahead at its own
pace, and the transcript follows. Any other processor sees all rows of one position at once, so
then the rows advance in step.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from specfx.decode.choices import Slot, Stream, draw
from specfx.decode.drop_in.obstacles import Obstacle, check_length, check_mode, unpadded
from specfx.decode.drop_in.transcript import Transcript
from specfx.decode.guides import Pick
from specfx.decode.job import Job
from specfx.decode.loop import BadLogits
from specfx.decode.pair import Pair
from specfx.decode.results import Stats
from specfx.decode.sequence import Request, Sampling, SeqState
from specfx.decode.speculator import Speculator, open_job
from specfx.errors import ArgumentError
from specfx.ir.sampling import BAD_ROW

# The processors that transformers makes of these settings, in the order of specfx's own.
_NATIVE = {
    transformers.RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty"),
    transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
    transformers.TopKLogitsWarper: ("top_k", "top_k"),
    transformers.TopPLogitsWarper: ("top_p", "top_p"),
    transformers.MinPLogitsWarper: ("min_p", "min_p"),
}


@dataclass(frozen=True)
class _TransformersSampling(Sampling):
    keeps_ties: ClassVar[bool] = True


def decode(
    speculator: Speculator,
    streamer: Any,
    stop_strings: Sequence[Any],
    has_own_processors: bool,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> tuple[Any, Stats]:
    config, criteria = (
        generation_config,
        type(stopping_criteria)([*stopping_criteria, *stop_strings]),
    )
    check_mode(config)
    prompts = unpadded(input_ids, attention_mask)
    is_padded = any(len(prompt) < input_ids.shape[1] for prompt in prompts)
    transcript = Transcript(input_ids, config, criteria, streamer)
    is_native = all(_is_native(each, is_padded) for each in logits_processor)
    guide = None
    if has_own_processors or transcript.records_scores or not is_native:
        guide = _InStep(transcript, logits_processor, bool(config.do_sample))
    # A guide's drafter takes these too, and so proposes much what the guide will choose.
    sampling = _sampling(logits_processor, bool(config.do_sample))
    count = (criteria.max_length or config.max_length) - input_ids.shape[1]

    def requests(pair: Pair) -> list[Request]:
        check_length(prompts, count, pair.target.spec.context)
        try:
            checked = pair.encoder.encode_all(prompts, chat=False)
        except ArgumentError as error:
            raise Obstacle(str(error)) from error
        stops = frozenset[int]() if guide else transcript.stop_tokens
        return [Request(prompt, count, stops, sampling, guide=guide) for prompt in checked]

    with open_job(speculator, requests, is_watched=True, as_one_batch=True) as job:
        if guide:
            guide.rows = {answer.sequence: answer.index for answer in job.answers}
        with job.pair.users_code():
            transcript.begin()
        _run(job, transcript, is_guided=guide is not None)
    return transcript.end(), job.result().stats


def _is_native(processor: Any, is_padded: bool) -> bool:
    is_a_penalty = type(processor) is transformers.RepetitionPenaltyLogitsProcessor
    penalises_padding = is_a_penalty and is_padded and processor.prompt_ignore_length is None
    return type(processor) in _NATIVE and not penalises_padding


def _sampling(processors: Sequence[Any], samples: bool) -> Sampling:
    known = [(each, *_NATIVE[type(each)]) for each in processors if type(each) in _NATIVE]
    settings = {ours: getattr(each, theirs) for each, ours, theirs in known}
    if not samples:
        return Sampling(repetition_penalty=settings.get("repetition_penalty", 1.0))
    return _TransformersSampling(**{"temperature": 1.0, **settings})


def _run(job: Job, transcript: Transcript, is_guided: bool) -> None:
    """A guide writes the transcript itself."""
    queues = [deque[int]() for _ in job.answers]
    for chunks in job.rounds():
        for chunk in chunks:
            if error := job.answers[chunk.index].sequence.error:
                raise BadLogits(error)
            queues[chunk.index] += () if is_guided else chunk.tokens
        if not is_guided:
            with job.pair.users_code():
                _write_whole_columns(transcript, queues)
        for row, answer in enumerate(job.answers):
            if answer.sequence.room and not transcript.needs(row):
                job.cancel(row)


def _write_whole_columns(transcript: Transcript, queues: list[deque[int]]) -> None:
    while needed := [row for row in range(len(queues)) if transcript.needs(row)]:
        if not all(queues[row] for row in needed):
            return
        transcript.append([queue.popleft() if queue else 0 for queue in queues])


class _InStep:
    """The guide of all rows. Each pick is one turn of transformers' loop."""

    def __init__(self, transcript: Transcript, processors: Any, samples: bool) -> None:
        self._transcript, self._processors, self._samples = transcript, processors, samples
        self.rows: dict[SeqState, int] = {}

    @torch.inference_mode(False)  # as in transformers, where a processor may take gradients
    @torch.no_grad()
    def pick(self, slots: list[Slot], logits: Tensor) -> list[Pick]:
        transcript, rows = self._transcript, [self.rows[slot.sequence] for slot in slots]
        ids = transcript.ids
        # A row that has ended has no logits, and whatever is chosen for it becomes padding.
        whole = ids.new_zeros((len(ids), logits.shape[1]), dtype=torch.float32)
        whole[rows] = logits.to(whole)
        scores = self._processors(ids, whole)
        transcript.record(whole, scores)
        own = scores[rows].to(logits.device)
        chosen = draw(own, slots, Stream.SHARED) if self._samples else own.argmax(-1)
        by_row = dict(zip(rows, chosen.tolist(), strict=True))
        if BAD_ROW in by_row.values():
            raise BadLogits("the scores have a NaN or no finite value, so no token can be drawn")
        column = transcript.append([by_row.get(row, 0) for row in range(len(ids))])
        return [Pick(column[row], not transcript.needs(row)) for row in rows]
