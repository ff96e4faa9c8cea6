"""`specfx generate`."""

import json
import sys
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import specfx
from specfx.cli import arguments, signals, terminal
from specfx.cli.generate import outputs
from specfx.cli.generate.lines import Lines, digest_of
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
specfx generate TARGET --prompts mine.jsonl --resume answers.jsonl
"""


def generate(
    target: arguments.Target,
    draft: arguments.Draft = None,
    prompt: arguments.Prompt = None,
    prompts: arguments.PromptFile = None,
    chat: arguments.Chat = None,
    max_new_tokens: arguments.MaxNewTokens = 256,
    stop: arguments.Stop = None,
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
    jsonl: Annotated[
        bool, Option("--jsonl", help="Print each answer as a line of JSON when it is finished.")
    ] = False,
    resume: Annotated[
        Path | None,
        Option(metavar="FILE", help="Add those lines to this file, but for the ones that it has."),
    ] = None,
    logprobs: Annotated[
        int | None, Option(min=0, help="Give this many best tokens' log-probabilities in the JSON.")
    ] = None,
    max_batch_size: Annotated[int, Option(min=1, help="The most prompts at a time.")] = 16,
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
    ids, lines = [row.id for row in rows], None
    if jsonl or resume:
        if as_json:
            raise ArgumentError("give --json or --jsonl, not both")
        lines = Lines.resuming(resume, _digests(request, settings, ids))
        if not lines.indices:
            terminal.say(f"{resume} has all {len(rows)} answers")
            return
        request = {name: [own[at] for at in lines.indices] for name, own in request.items()}
        ids = [ids[at] for at in lines.indices]
    elif not as_json and any(each is not None for each in request["logprobs"]):
        raise ArgumentError("log-probabilities are shown only with --json or --jsonl")
    with outputs.collecting(ids, is_on_ranks=tp * pp > 1 and not lines) as finished:
        job = partial(_answer, settings, request, finished, lines, report, as_json)
        ending = None
        try:
            ending = run_on_ranks(job, tp, device, timeout, pp)
        finally:
            with signals.deferred():
                _print(None if lines else finished, ending, as_json)
    if ending and ending.has_errors:
        raise Exit(1)


def _request(rows: list[Row], flags: dict[str, Any]) -> dict[str, list[Any]]:
    """The arguments of `Speculator.generate`, by prompt. A row's own go before the flags."""
    from specfx.decode.prompts import settings

    count, given = len(rows), flags | {"stop": [flags["stop"]] * len(rows)}
    shared = ("max_new_tokens", "chat", "stop", "logprobs", *SAMPLING_NAMES)
    request = {}
    for name in sorted({*shared, *(name for row in rows for name in row.settings)}):
        defaults = zip(rows, settings.per_prompt(name, given.get(name), count), strict=True)
        request[name] = [row.settings.get(name, default) for row, default in defaults]
    settings.parse_sampling(request, count, vocabulary=None)  # before any model is loaded
    settings.parse_stop(request["stop"], count)
    settings.parse_logprobs(request["logprobs"], count)
    return request | {"prompts": [row.prompt for row in rows]}


def _digests(
    request: dict[str, list[Any]], settings: dict[str, Any], ids: outputs.Ids
) -> list[str]:
    """The ranks may differ when a run is resumed, and the drafter where it decides no answer."""
    drafting = ("acceptance", "draft") if settings["acceptance"] != "match" else ()
    model = {name: settings[name] for name in ("target", "weights", "dtype", *drafting)}
    return [
        digest_of(model | {"id": id} | {name: own[at] for name, own in request.items()})
        for at, id in enumerate(ids)
    ]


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
    lines: Lines | None,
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
    with closing(terminal.Activity()) as activity, closing(stream), ExitStack() as stack:
        speculator = specfx.Speculator(**settings, **placement, on_progress=activity)
        bar = stack.enter_context(lines.progress()) if lines else None

        def show(chunk: Chunk) -> None:
            activity.close()
            with signals.deferred() if chunk.finish_reason else nullcontext():
                if not (as_json or lines):
                    stream.add(chunk)
                output = finished.add(chunk)
                if lines and output:
                    lines.write(chunk.index, output)
            if bar:
                bar.start()
                bar.advance(bar.task_ids[0], bool(output))

        result = speculator.generate(**request, on_chunk=show)

    reports = filter(None, [speculator.wiring, *specfx.reports()] if report else [])
    remarks = [*map(str, reports), *_summary(result.stats)]
    if cut := result.finish_reasons.count("length"):
        remarks.append(f"{cut} of {len(result.tokens)} answers were cut at their limit of tokens")
    if not lines and all(seed is None for seed in request["seed"]) and any(result.seeds):
        remarks.append("drawn with " + " ".join(f"--seed {seed or 0}" for seed in result.seeds))
    details = _details(result.stats, speculator.wiring)
    return _Ending(details, remarks, "error" in result.finish_reasons)


def _refuse_a_long_prompt(settings: dict[str, Any], request: dict[str, Any]) -> None:
    """Before the weights load, which may take minutes."""
    from specfx.decode.loading.arguments import Loading
    from specfx.decode.loading.opening import open_checkpoint
    from specfx.decode.prompts import PromptEncoder
    from specfx.decode.prompts.requests import check_longest

    if any(len(str(prompt)) > _SHORT_PROMPT for prompt in request["prompts"]):
        loading = Loading(trust_remote_code=settings["trust_remote_code"])
        target = open_checkpoint(settings["target"], "target", loading)
        vocabulary = sys.maxsize  # only the loaded model knows
        encoder = PromptEncoder(target.tokenizer(), vocabulary, *target.context())
        check_longest(request["prompts"], request, encoder)


def _print(finished: outputs.Finished | None, ending: _Ending | None, as_json: bool) -> None:
    """Without an ending, the run was interrupted or has failed."""
    if finished and not as_json:
        outputs.print_held_back(finished)
    elif finished and (answers := finished.in_order()):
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
