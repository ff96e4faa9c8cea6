"""`specfx generate`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from typer import Option

import specfx
from specfx.cli import arguments, terminal
from specfx.cli.tensor_parallel import run_on_ranks
from specfx.decode.results import Chunk, Generation, Stats
from specfx.ir.errors import ArgumentError

FORMAT_VERSION = 1
EXAMPLES = """
specfx generate HuggingFaceTB/SmolLM2-135M-Instruct --draft ngram --prompt "Why is the sky blue?"
specfx generate TARGET --draft DRAFTER --prompts mine.jsonl --tp 2 --json
"""


def generate(
    target: arguments.Target,
    draft: arguments.Draft = None,
    prompt: arguments.Prompt = None,
    prompts: arguments.PromptFile = None,
    chat: arguments.Chat = None,
    max_new_tokens: arguments.MaxNewTokens = 256,
    temperature: arguments.Temperature = 0.0,
    top_k: arguments.TopK = 0,
    top_p: arguments.TopP = 1.0,
    min_p: arguments.MinP = 0.0,
    repetition_penalty: arguments.RepetitionPenalty = 1.0,
    logit_bias: arguments.LogitBias = None,
    seed: arguments.Seed = None,
    acceptance: arguments.Acceptance = "match",
    num_draft_tokens: arguments.NumDraftTokens = "auto",
    draft_taps: arguments.DraftTaps = None,
    draft_flag: arguments.DraftFlags = None,
    draft_max_len: arguments.DraftMaxLen = None,
    draft_eager: arguments.DraftEager = False,
    device: arguments.Device = None,
    dtype: arguments.Dtype = None,
    option: arguments.Options = None,
    trust_remote_code: arguments.TrustRemoteCode = False,
    report: Annotated[bool, Option("--report", help="Show what the compiler did.")] = False,
    as_json: arguments.Json = False,
    tp: arguments.Tp = 1,
    draft_tp: arguments.DraftTp = None,
    timeout: arguments.Timeout = 120,
) -> None:
    """Stream the target's answer to each prompt."""
    given, options = arguments.gather_prompts(prompt, prompts), arguments.backend_options(option)
    if not given:
        raise ArgumentError("give --prompt TEXT or --prompts FILE")
    sampling = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "logit_bias": arguments.logit_biases(logit_bias),
        "seed": seed[0] if seed and len(seed) == 1 else seed or None,
    }
    from specfx.decode.settings import parse_sampling

    parse_sampling(sampling, len(given), vocabulary=None)  # before any model is loaded
    settings = {
        "acceptance": acceptance,
        "target": target,
        "draft": draft,
        "num_draft_tokens": arguments.literal(num_draft_tokens),
        "dtype": dtype,
        "draft_tp": draft_tp,
        "draft_max_len": draft_max_len,
        "draft_eager": draft_eager,
        "trust_remote_code": trust_remote_code,
        **arguments.head_settings(draft_taps, draft_flag),
    }
    request = {"prompts": given, "max_new_tokens": max_new_tokens, "chat": chat, **sampling}
    job = partial(_answer, settings | options, request, report, as_json)
    run_on_ranks(job, tp, device, timeout)


def _answer(
    settings: dict[str, Any],
    request: dict[str, Any],
    report: bool,
    as_json: bool,
    is_leader: bool = True,
    **placement: Any,
) -> None:
    if not is_leader:
        specfx.Speculator(**settings, **placement).generate(**request)
        return
    printer = _InOrder(len(request["prompts"]))
    with closing(terminal.Activity()) as activity, closing(printer):
        speculator = specfx.Speculator(**settings, **placement, on_progress=activity)

        def show(chunk: Chunk) -> None:
            activity.close()
            if not as_json:
                printer.add(chunk)

        result = speculator.generate(**request, on_chunk=show)

    if as_json:
        print(json.dumps(_document(result, speculator.wiring)))
    reports = filter(None, [speculator.wiring, *specfx.reports()] if report else [])
    for line in [*map(str, reports), *_summary(result.stats)]:
        terminal.say(line)
    if request["seed"] is None and request["temperature"]:
        terminal.say("drawn with " + " ".join(f"--seed {seed}" for seed in result.seeds))


class _InOrder:
    """Streams the first unfinished answer, and holds the later ones back until it ends."""

    def __init__(self, count: int) -> None:
        self._count, self._current, self._begun = count, 0, False
        self._waiting: defaultdict[int, list[Chunk]] = defaultdict(list)

    def add(self, chunk: Chunk) -> None:
        self._waiting[chunk.index].append(chunk)
        while self._current in self._waiting:
            for ready in self._waiting.pop(self._current):
                self._print(ready)

    def close(self) -> None:
        if self._begun:  # cut short, and the error needs a line of its own
            terminal.write("\n")

    def _print(self, chunk: Chunk) -> None:
        if self._count > 1 and not self._begun:
            terminal.write(f"--- {chunk.index + 1} of {self._count} ---\n")
        self._begun = chunk.finish_reason is None
        terminal.write("".join(f"{t} " for t in chunk.tokens) if chunk.text is None else chunk.text)
        if chunk.finish_reason:
            terminal.write("\n")
            self._current += 1


def _summary(stats: Stats) -> list[str]:
    lines = [
        f"{stats.num_new_tokens} tokens at {stats.tokens_per_second:.1f} tokens/s "
        f"(prefill {stats.prefill_seconds:.2f} s, decoding {stats.decode_seconds:.2f} s)"
    ]
    if stats.num_drafts:
        by_position = " ".join(f"{rate:.2f}" for rate in stats.acceptance_by_position)
        lines.append(
            f"acceptance {stats.num_accepted_tokens / stats.num_draft_tokens:.0%} "
            f"({stats.num_accepted_tokens} of {stats.num_draft_tokens} draft tokens), "
            f"mean length {stats.mean_acceptance_length:.2f}, by position {by_position}"
        )
    return [*lines, *stats.notes]


def _document(result: Generation, wiring: Any) -> dict[str, Any]:
    derived = "num_accepted_tokens mean_acceptance_length acceptance_by_position tokens_per_second"
    texts: Sequence[str | None] = result.texts or [None for _ in result.tokens]
    return {
        "format": "specfx.generate",
        "format_version": FORMAT_VERSION,
        "outputs": [
            {"text": text, "tokens": tokens, "finish_reason": reason, "seed": seed}
            for text, tokens, reason, seed in zip(
                texts, result.tokens, result.finish_reasons, result.seeds, strict=True
            )
        ],
        "stats": asdict(result.stats)
        | {name: getattr(result.stats, name) for name in derived.split()},
        "reports": [asdict(report) for report in specfx.reports()],
        "wiring": wiring and asdict(wiring),
    }
