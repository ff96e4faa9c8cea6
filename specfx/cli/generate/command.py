"""`specfx generate`."""

import json
import sys
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

from typer import Exit, Option

import specfx
from specfx.cli import arguments, signals, terminal
from specfx.cli.generate import outputs
from specfx.cli.prompts.rows import Row
from specfx.cli.ranks import run_on_ranks
from specfx.decode.results import Chunk, Stats
from specfx.decode.sequence import SAMPLING_NAMES
from specfx.errors import ArgumentError

FORMAT_VERSION = 1
_SHORT_PROMPT = 1024  # characters, which are not worth loading the tokenizer twice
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
    weights: arguments.Weights = "stored",
    option: arguments.Options = None,
    trust_remote_code: arguments.TrustRemoteCode = False,
    report: Annotated[bool, Option("--report", help="Show what the compiler did.")] = False,
    as_json: arguments.Json = False,
    tp: arguments.Tp = 1,
    pp: arguments.Pp = 1,
    draft_tp: arguments.DraftTp = None,
    timeout: arguments.Timeout = 120,
) -> None:
    """Stream the target's answer to each prompt."""
    flags = dict(locals())
    rows, settings = arguments.gather_rows(prompt, prompts), arguments.speculator_settings(flags)
    if not rows:
        raise ArgumentError("give --prompt TEXT or --prompts FILE")
    flags["logit_bias"] = arguments.logit_biases(logit_bias)
    flags["seed"] = seed[0] if seed and len(seed) == 1 else seed or None
    request = _request(rows, flags)
    with outputs.collecting([row.id for row in rows], is_on_ranks=tp * pp > 1) as finished:
        job = partial(_answer, settings, request, finished, report, as_json)
        ending = None
        try:
            ending = run_on_ranks(job, tp, device, timeout, pp)
        finally:
            with signals.deferred():
                _print(finished, ending, as_json)
    if ending and ending.has_errors:
        raise Exit(1)


def _request(rows: list[Row], flags: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Speculator.generate`. A row's own setting goes before the flag."""
    from specfx.decode.prompts.settings import parse_sampling, per_prompt

    request = {name: flags[name] for name in ("max_new_tokens", "chat", *SAMPLING_NAMES)}
    for name in sorted({name for row in rows for name in row.settings}):
        defaults = zip(rows, per_prompt(name, request.get(name), len(rows)), strict=True)
        request[name] = [row.settings.get(name, default) for row, default in defaults]
    parse_sampling(request, len(rows), vocabulary=None)  # before any model is loaded
    return request | {"prompts": [row.prompt for row in rows]}


@dataclass(frozen=True)
class _Ending:
    """What is known only once all answers are."""

    details: dict[str, Any]
    remarks: list[str]
    has_errors: bool


def _answer(
    settings: dict[str, Any],
    request: dict[str, Any],
    finished: outputs.Finished,
    report: bool,
    as_json: bool,
    is_leader: bool = True,
    **placement: Any,
) -> _Ending | None:
    _refuse_a_long_prompt(settings, request)
    if not is_leader:
        specfx.Speculator(**settings, **placement).generate(**request)
        return None
    stream = outputs.Printer(finished.ids)
    with closing(terminal.Activity()) as activity, closing(stream):
        speculator = specfx.Speculator(**settings, **placement, on_progress=activity)

        def show(chunk: Chunk) -> None:
            activity.close()
            with signals.deferred() if chunk.finish_reason else nullcontext():
                if not as_json:
                    stream.add(chunk)
                finished.add(chunk)

        result = speculator.generate(**request, on_chunk=show)

    reports = filter(None, [speculator.wiring, *specfx.reports()] if report else [])
    remarks = [*map(str, reports), *_summary(result.stats)]
    if request["seed"] is None and any(result.seeds):
        remarks.append("drawn with " + " ".join(f"--seed {seed or 0}" for seed in result.seeds))
    details = _details(result.stats, speculator.wiring)
    return _Ending(details, remarks, "error" in result.finish_reasons)


def _refuse_a_long_prompt(settings: dict[str, Any], request: dict[str, Any]) -> None:
    """Before the weights load, which may take minutes."""
    from specfx.decode.loading.checkpoints import Loading
    from specfx.decode.loading.opening import open_checkpoint
    from specfx.decode.prompts import PromptEncoder
    from specfx.decode.prompts.requests import check_longest

    if any(len(str(prompt)) > _SHORT_PROMPT for prompt in request["prompts"]):
        loading = Loading(trust_remote_code=settings["trust_remote_code"])
        target = open_checkpoint(settings["target"], "target", loading)
        vocabulary = sys.maxsize  # only the loaded model knows
        encoder = PromptEncoder(target.tokenizer(), vocabulary, *target.context())
        check_longest(request["prompts"], request, encoder)


def _print(finished: outputs.Finished, ending: _Ending | None, as_json: bool) -> None:
    """Without an ending, the run was interrupted or has failed."""
    if not as_json:
        outputs.print_held_back(finished)
    elif answers := finished.in_order():
        header = {"format": "specfx.generate", "format_version": FORMAT_VERSION}
        details = ending.details if ending else {"stats": None, "reports": [], "wiring": None}
        document = header | {"complete": bool(ending), "outputs": answers} | details
        terminal.write(json.dumps(document) + "\n")
    for line in ending.remarks if ending else ():
        terminal.say(line)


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


def _details(stats: Stats, wiring: Any) -> dict[str, Any]:
    derived = "num_accepted_tokens mean_acceptance_length acceptance_by_position tokens_per_second"
    return {
        "stats": asdict(stats) | {name: getattr(stats, name) for name in derived.split()},
        "reports": [asdict(report) for report in specfx.reports()],
        "wiring": wiring and asdict(wiring),
    }
