"""`specfx bench`."""

import json
from contextlib import closing
from typing import Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Option

from specfx.cli import arguments, terminal
from specfx.cli.bench.results import BenchResults
from specfx.cli.estimates import Estimate

FORMAT_VERSION = 1
EXAMPLES = "specfx bench TARGET --draft DRAFTER --dtype bfloat16"


def bench(
    target: arguments.Target,
    draft: arguments.Draft = None,
    prompt: arguments.Prompt = None,
    prompts: arguments.PromptFile = None,
    chat: arguments.Chat = None,
    max_new_tokens: arguments.MaxNewTokens = 64,
    num_draft_tokens: arguments.NumDraftTokens = "auto",
    draft_taps: arguments.DraftTaps = None,
    draft_flag: arguments.DraftFlags = None,
    draft_eager: arguments.DraftEager = False,
    device: arguments.Device = None,
    dtype: arguments.Dtype = None,
    weights: arguments.Weights = "stored",
    option: arguments.Options = None,
    trust_remote_code: arguments.TrustRemoteCode = False,
    inductor: Annotated[
        bool, Option(help="Time Inductor too, which takes minutes to compile.")
    ] = True,
    as_json: arguments.Json = False,
) -> None:
    """Measure specfx beside transformers and Inductor, in one run."""
    settings = arguments.speculator_settings(locals()) | {"device": device}
    given = arguments.gather_prompts(prompt, prompts)
    from specfx.cli.bench.comparison import run_benchmark

    with closing(terminal.Activity()) as activity:
        results = run_benchmark(settings, given, chat, max_new_tokens, inductor, activity)
    if as_json:
        header = {"format": "specfx.bench", "format_version": FORMAT_VERSION}
        print(json.dumps(header | results.as_json()))
    else:
        _print(results)


def _print(results: BenchResults) -> None:
    console = Console(markup=False, highlight=False)
    console.print(results.machine)
    console.print(_steps(results))
    console.print(_rates(results.tokens_per_second, "Whole answers"))
    console.print(_rates(results.tokens_per_second_after_prompt, "Once the prompt is read"))
    if "specfx, speculative" in results.tokens_per_second:
        console.print(f"Mean acceptance length: {results.mean_acceptance_length:.2f}")
        console.print(f"Same tokens with and without the drafter: {results.lossless}")
    peak, weights, cache = (f"{size / 1e9:.2f} GB" for size in results.memory.values())
    console.print(f"specfx's peak on the host: {peak}. Weights: {weights}. Cache: {cache}")
    for note in results.notes:
        console.print(note)


def _ratio(figure: Estimate, base: Estimate) -> str:
    return "" if figure is base else figure.over(base).shown(unit="x")


def _steps(results: BenchResults) -> Table:
    rows = dict(results.step_ms)
    if results.reading_ms:
        rows["Reading the weights used"] = results.reading_ms
    table = Table("Step", "Tokens", "ms", "Over specfx's", box=box.MARKDOWN)
    for count, ours in rows["specfx"].items():
        for name, own in rows.items():
            table.add_row(name, str(count), own[count].shown(1), _ratio(own[count], ours))
    return table


def _rates(rates: dict[str, Estimate], title: str) -> Table:
    peer = max((rate for name, rate in rates.items() if "specfx" not in name), default=None)
    table = Table(title, "Tokens/s", "Over transformers' best", box=box.MARKDOWN)
    for name, rate in rates.items():
        table.add_row(name, rate.shown(1), _ratio(rate, peer or rate))
    return table
