"""Whole answers: specfx against transformers' plain and assisted generation."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from specfx.ir.errors import summarise
from specfx.speculator import Speculator

Decoder = Callable[[list[int], int], list[int]]

_WARM_UP_TOKENS = 8
_ASSISTED = "transformers, assisted"


@dataclass(frozen=True)
class Decoded:
    tokens_per_second: dict[str, float]
    mean_acceptance_length: float
    lossless: bool
    notes: list[str]


def compare(
    speculator: Speculator,
    target: Any,
    draft: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    progress: Callable[[str], object],
) -> Decoded:
    """One prompt at a time, prefill included. The systems take turns, to share the noise."""
    drafts: Counter[str] = Counter()

    def ours(length: Any) -> Decoder:
        def decode(prompt: list[int], count: int) -> list[int]:
            speculator.num_draft_tokens = length
            result = speculator.generate([prompt], count)
            drafts.update(made=result.stats.num_drafts, accepted=result.stats.num_accepted_tokens)
            return result.tokens[0]

        return decode

    decoders = {"transformers, plain": _theirs(target), "specfx, plain": ours(0)}
    notes = []
    if speculator.wiring:
        notes.append(
            f"transformers has no peer for {speculator.wiring.kind} heads in this benchmark"
        )
    elif draft is not None:
        helper = {"prompt_lookup_num_tokens": 5} if draft == "ngram" else {"assistant_model": draft}
        decoders[_ASSISTED] = _theirs(target, **helper)
    if draft is not None:
        decoders["specfx, speculative"] = ours(speculator.num_draft_tokens)

    def attempt(name: str, prompt: list[int], count: int) -> list[int]:
        try:
            return decoders[name](prompt, count)
        except Exception as error:
            if name != _ASSISTED:
                raise
            # It refuses some pairs that specfx takes, such as differently padded vocabularies.
            notes.append(f"{name} did not run ({summarise(error)})")
            del decoders[name]
            return []

    progress("Warming up")
    for name in list(decoders):
        attempt(name, prompts[0], min(_WARM_UP_TOKENS, max_new_tokens))
    drafts.clear()

    answers: dict[str, list[list[int]]] = {name: [] for name in decoders}
    seconds = dict.fromkeys(decoders, 0.0)
    for number, prompt in enumerate(prompts, 1):
        progress(f"Decoding prompt {number} of {len(prompts)}")
        for name in list(decoders):
            started = perf_counter()
            answers[name].append(attempt(name, prompt, max_new_tokens))
            seconds[name] += perf_counter() - started

    plain = answers["specfx, plain"]
    return Decoded(
        {name: sum(map(len, answers[name])) / seconds[name] for name in decoders},
        1 + drafts["accepted"] / max(drafts["made"], 1),
        answers.get("specfx, speculative", plain) == plain,
        notes,
    )


def _theirs(model: Any, **settings: Any) -> Decoder:
    @torch.inference_mode()
    def decode(prompt: list[int], count: int) -> list[int]:
        ids = torch.tensor([prompt], device=model.device)
        out = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            **settings,
        )
        tokens: list[int] = out[0, len(prompt) :].tolist()
        return tokens

    return decode
