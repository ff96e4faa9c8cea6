"""Whole answers: specfx against transformers' plain and assisted generation."""

from collections import Counter
from collections.abc import Callable
from math import ceil
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from specfx.cli.bench.results import BenchResults
from specfx.cli.estimates import Estimate
from specfx.decode.speculator import Speculator
from specfx.errors import summarise

_WARM_UP_TOKENS = 8
_FEWEST_ANSWERS = 3  # fewer prompts are repeated, or there would be no spread
_READING_STEPS = 2  # the target reads the prompt in the first, and a drafter in the second
_ASSISTED = "transformers, assisted"


class _Answer:
    """Notes when its tokens arrive. It is a streamer, to transformers."""

    def __init__(self, prompt: list[int]) -> None:
        self.prompt, self.tokens = prompt, list[int]()
        self._marks = [(0, perf_counter())]
        self._is_echoed = False

    def add(self, tokens: list[int]) -> None:
        if tokens:
            self.tokens += tokens
            self._marks.append((len(self.tokens), perf_counter()))

    def put(self, tokens: Tensor) -> None:
        if self._is_echoed:
            self.add(tokens.flatten().tolist())
        self._is_echoed = True  # the prompt comes first

    def end(self) -> None:
        pass

    def after(self, steps: int) -> tuple[int, float]:
        """The tokens and the seconds of all but its first steps."""
        (begun, started), (count, ended) = self._marks[: steps + 1][-1], self._marks[-1]
        return count - begun, ended - started


Decoder = Callable[[_Answer, int], object]


def compare(
    results: BenchResults,
    speculator: Speculator,
    target: Any,
    draft: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    progress: Callable[[str], object],
) -> None:
    """transformers gets `target` and `draft`. The systems take turns, to share the noise."""
    notes = results.notes
    drafts: Counter[str] = Counter()

    def ours(length: Any) -> Decoder:
        def decode(answer: _Answer, count: int) -> None:
            speculator.num_draft_tokens = length
            stats = speculator.generate(
                [answer.prompt], count, on_chunk=lambda chunk: answer.add(chunk.tokens)
            ).stats
            drafts.update(made=stats.num_drafts, accepted=stats.num_accepted_tokens)

        return decode

    decoders = {"transformers, plain": _theirs(target), "specfx, plain": ours(0)}
    if speculator.wiring:
        notes.append(
            f"transformers has no peer for {speculator.wiring.kind} heads in this benchmark"
        )
    elif draft is not None:
        helper = {"prompt_lookup_num_tokens": 5} if draft == "ngram" else {"assistant_model": draft}
        decoders[_ASSISTED] = _theirs(target, **helper)
    if draft is not None:
        decoders["specfx, speculative"] = ours(speculator.num_draft_tokens)

    def attempt(name: str, prompt: list[int], count: int) -> _Answer:
        answer = _Answer(prompt)
        try:
            decoders[name](answer, count)
        except Exception as error:
            if name != _ASSISTED:
                raise
            # It refuses some pairs that specfx takes, such as differently padded vocabularies.
            notes.append(f"{name} did not run ({summarise(error)})")
            del decoders[name]
        return answer

    progress("Warming up")
    for name in list(decoders):
        attempt(name, prompts[0], min(_WARM_UP_TOKENS, max_new_tokens))
    drafts.clear()

    answers: dict[str, list[_Answer]] = {name: [] for name in decoders}
    prompts = prompts * ceil(_FEWEST_ANSWERS / len(prompts))
    for number, prompt in enumerate(prompts, 1):
        progress(f"Decoding answer {number} of {len(prompts)}")
        for name in list(decoders):
            answers[name].append(attempt(name, prompt, max_new_tokens))

    def rates(steps: int) -> dict[str, Estimate]:
        runs = {name: [each.after(steps) for each in answers[name]] for name in decoders}
        runs = {name: [run for run in own if run[0]] for name, own in runs.items()}
        return {name: Estimate.rate_of(own) for name, own in runs.items() if own}

    texts = {name: [each.tokens for each in own] for name, own in answers.items()}
    plain = texts["specfx, plain"]
    results.lossless = texts.get("specfx, speculative", plain) == plain
    results.mean_acceptance_length = 1 + drafts["accepted"] / max(drafts["made"], 1)
    results.tokens_per_second = rates(0)
    results.tokens_per_second_after_prompt = rates(_READING_STEPS)


def _theirs(model: Any, **settings: Any) -> Decoder:
    @torch.inference_mode()
    def decode(answer: _Answer, count: int) -> None:
        ids = torch.tensor([answer.prompt], device=model.device)
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
            streamer=answer,
            **settings,
        )

    return decode
