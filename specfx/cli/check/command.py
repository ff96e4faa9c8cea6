"""`specfx check`."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from typer import Exit, Option

from specfx.cli import arguments, terminal
from specfx.cli.check.findings import CheckResults, Finding
from specfx.cli.estimates import Estimate
from specfx.cli.ranks import run_on_ranks
from specfx.errors import ArgumentError

FORMAT_VERSION = 1
EXAMPLES = """
specfx check HuggingFaceTB/SmolLM2-135M-Instruct --tp 3
specfx check TARGET --draft EAGLE3_HEAD --prompts mine.jsonl --json
specfx check TARGET --draft DRAFTER --only-speed
"""

_STYLES = {"ok": "", "note": "yellow", "fault": "bold red"}


def check(
    target: arguments.Target,
    draft: arguments.Draft = None,
    prompt: arguments.Prompt = None,
    prompts: arguments.PromptFile = None,
    chat: arguments.Chat = None,
    max_new_tokens: arguments.MaxNewTokens = 48,
    num_draft_tokens: Annotated[int, Option(min=1, max=16, help="The longest draft to try.")] = 4,
    draft_taps: arguments.DraftTaps = None,
    draft_flag: arguments.DraftFlags = None,
    draft_max_len: arguments.DraftMaxLen = None,
    draft_eager: arguments.DraftEager = False,
    device: arguments.Device = None,
    dtype: arguments.Dtype = None,
    weights: arguments.Weights = "stored",
    option: arguments.Options = None,
    trust_remote_code: arguments.TrustRemoteCode = False,
    only_speed: Annotated[
        bool, Option("--only-speed", help="Only ask whether the drafts pay, which is quick.")
    ] = False,
    as_json: arguments.Json = False,
    tp: arguments.Tp = 1,
    draft_tp: arguments.DraftTp = None,
    timeout: arguments.Timeout = 120,
) -> None:
    """Find out whether the compiled model is right, and why drafts fail. A fault exits with 1."""
    settings = arguments.speculator_settings(locals())
    given = arguments.gather_prompts(prompt, prompts)
    if only_speed and draft is None:
        raise ArgumentError("--only-speed needs a --draft")
    job = partial(_check, settings, given, chat, max_new_tokens, only_speed, as_json)
    if run_on_ranks(job, tp, device, timeout):
        raise Exit(1)


def _check(
    settings: dict[str, Any],
    prompts: list[Any],
    chat: bool | None,
    tokens: int,
    only_speed: bool,
    as_json: bool,
    is_leader: bool = True,
    **placement: Any,
) -> bool:
    """Whether there is a fault."""
    with closing(terminal.Activity()) as activity:
        from specfx.cli.check.checker import Checker

        checker = Checker(activity if is_leader else lambda _: None, only_speed)
        results = checker.run(settings | placement, prompts, chat, tokens)
    if is_leader and as_json:
        header = {"format": "specfx.check", "format_version": FORMAT_VERSION}
        print(json.dumps(header | {"num_faults": len(results.faults), **asdict(results)}))
    elif is_leader:
        terminal.show(_lines(results))
    return bool(results.faults)


def _lines(results: CheckResults) -> Iterator[terminal.Line]:
    if results.correctness:
        yield "Is the compiled model right?", "bold"
        yield from _table(results.correctness)
    if results.acceptance:
        yield from [("", "")] if results.correctness else []
        yield "Are the drafts accepted, and do they pay?", "bold"
    if results.acceptance_by_position:
        yield from ((f"  {line}", "") for line in terminal.aligned(_by_length(results)))
        length = results.mean_acceptance_length
        yield f"  mean acceptance length {length:.2f}, in {results.num_drafts} drafts", ""
    yield from _table(results.acceptance)
    count = len(results.faults)
    yield from (("", ""), (f"{count or 'No'} {'fault' if count == 1 else 'faults'}.", "bold"))


def _by_length(results: CheckResults) -> list[tuple[str, ...]]:
    def speed_up(length: int | str, value: float | None) -> str:
        if value is None:
            return "-"
        return Estimate(value, *results.speed_up_spreads[length]).shown(unit="x")

    shares = zip(results.acceptance_by_position, results.acceptance_spreads, strict=True)
    return [
        ("draft tokens", "the last is accepted", "speed-up"),
        *(
            (str(n), Estimate(share, *spread).shown(), speed_up(n, results.speed_ups.get(n)))
            for n, (share, spread) in enumerate(shares, 1)
        ),
        ("auto", "", speed_up("auto", results.auto_speed_up)),
    ]


def _table(findings: list[Finding]) -> Iterator[terminal.Line]:
    lines = terminal.aligned([(each.verdict, each.topic, each.text) for each in findings])
    return (
        (f"  {line}", _STYLES[each.verdict]) for line, each in zip(lines, findings, strict=True)
    )
