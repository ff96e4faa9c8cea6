"""`specfx bench`."""

import json
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Option

from specfx.cli import arguments, terminal

if TYPE_CHECKING:
    from specfx.bench import Results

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
    option: arguments.Options = None,
    trust_remote_code: arguments.TrustRemoteCode = False,
    inductor: Annotated[
        bool, Option(help="Time Inductor too, which takes minutes to compile.")
    ] = True,
    as_json: arguments.Json = False,
) -> None:
    """Measure specfx beside transformers and Inductor, in one run."""
    given, options = arguments.gather_prompts(prompt, prompts), arguments.backend_options(option)
    from specfx.bench import Workload, run_benchmark

    settings = {
        "num_draft_tokens": arguments.literal(num_draft_tokens),
        "draft_eager": draft_eager,
        "device": device,
        "dtype": dtype,
        "trust_remote_code": trust_remote_code,
        **arguments.head_settings(draft_taps, draft_flag),
    }
    workload = Workload(target, draft, given, chat, max_new_tokens)
    with closing(terminal.Activity()) as activity:
        results = run_benchmark(workload, settings | options, inductor, activity)
    if as_json:
        print(
            json.dumps(
                {"format": "specfx.bench", "format_version": FORMAT_VERSION, **asdict(results)}
            )
        )
    else:
        _print(results)


def _print(results: "Results") -> None:
    console = Console(markup=False, highlight=False)
    console.print(results.machine)

    ours = results.step_ms["specfx"]
    steps = Table("Step", *(f"{n}-token, ms" for n in ours), "Over specfx's", box=box.MARKDOWN)
    limit = {"Reading the weights used": results.reading_ms} if results.reading_ms else {}
    for name, times in (results.step_ms | limit).items():
        ratios = ", ".join(f"{times[n] / ours[n]:.2f}x" for n in ours)
        steps.add_row(name, *(f"{ms:.1f}" for ms in times.values()), ratios)
    console.print(steps)

    peer = max(rate for name, rate in results.tokens_per_second.items() if "specfx" not in name)
    decoding = Table("Decoding", "Tokens/s", "Over transformers' best", box=box.MARKDOWN)
    for name, rate in results.tokens_per_second.items():
        decoding.add_row(name, f"{rate:.1f}", f"{rate / peer:.2f}x")
    console.print(decoding)

    memory = results.memory
    console.print(f"Mean acceptance length: {results.mean_acceptance_length:.2f}")
    console.print(f"Same tokens with and without the drafter: {results.lossless}")
    rest = memory.peak - memory.weights - memory.cache
    console.print(
        f"Peak memory of specfx: {memory.peak / 1e9:.2f} GB = weights {memory.weights / 1e9:.2f} "
        f"+ cache {memory.cache / 1e9:.2f} + {rest / 1e9:.2f}"
    )
    for note in results.notes:
        console.print(note)
