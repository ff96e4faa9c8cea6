"""`specfx dump`."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from specfx.backend.dump import folders
from specfx.backend.dump.listings import diff_of
from specfx.backend.dump.records import PASSES, SPEED_UNITS, Dump
from specfx.backend.dump.summary import PREDICTION, prediction_tables, summaries_of
from specfx.cli import arguments, terminal
from specfx.errors import ArgumentError, SpecfxError, suggest, summarise
from specfx.options import LOWERING_BY_DEVICE, parse_options

EXAMPLES = """
specfx dump HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct
specfx dump config.json --tp 8 --lowering npu --out graphs
specfx dump config.json --tp 16 --device cuda --batch 32 --link-bandwidth 50
specfx dump my_models:make --tp 2 --pass sequence_parallel
SPECFX_DUMP_DIR=graphs python serve.py; specfx dump graphs
"""

_TOKENS, _CONTEXT = (1, 5, 2048), 4096
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}

Source = Annotated[
    str,
    Argument(
        help="A Hub name, a model's folder or file, module:factory, or a folder of dumps.",
        show_default=False,
    ),
]


def _predicting(words: str, least: float = 1e-6, most: float = 1e9) -> Any:
    return Option(min=least, max=most, help=words, rich_help_panel="The prediction")


def dump(
    target: Source,
    draft: arguments.Draft = None,
    tp: Annotated[
        int, Option("--tp", min=1, max=arguments.MAX_RANKS, help="Imagine this many ranks.")
    ] = 1,
    lowering: Annotated[
        str | None, Option(help="cpu, triton, npu or reference. By default, the device's.")
    ] = None,
    layers: Annotated[
        str, Option(help='"auto": enough to show each kind; "all"; or a number of first layers.')
    ] = "auto",
    pass_name: Annotated[
        str | None, Option("--pass", metavar="NAME", help=f"Show a diff: {', '.join(PASSES)}.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write the stages and a page to this new folder.")
    ] = None,
    as_json: arguments.Json = False,
    draft_tp: arguments.DraftTp = None,
    draft_taps: arguments.DraftTaps = None,
    draft_flag: arguments.DraftFlags = None,
    device: Annotated[str | None, Option(help="cpu, cuda or npu. It need not be here.")] = None,
    dtype: arguments.Dtype = None,
    weights: arguments.Weights = "stored",
    option: arguments.Options = None,
    trust_remote_code: arguments.TrustRemoteCode = False,
    tokens: Annotated[
        list[int] | None,
        _predicting("Tokens of a sequence in a step. May be repeated.", 1, 1 << 24),
    ] = None,
    context: Annotated[int, _predicting("Tokens in each sequence's cache.", 1, 1 << 24)] = _CONTEXT,
    batch: Annotated[int, _predicting("The number of sequences.", 1, 1 << 16)] = 1,
    bandwidth: Annotated[float | None, _predicting("Of a rank's memory, in GB/s.")] = None,
    tflops: Annotated[float | None, _predicting("A rank's arithmetic, in TFLOP/s.")] = None,
    link_bandwidth: Annotated[float | None, _predicting("What a rank sends, in GB/s.")] = None,
    link_latency: Annotated[
        float | None, _predicting("Of one round of messages, in microseconds.")
    ] = None,
) -> None:
    """Show what the compiler does to a model. It needs no weights and no devices."""
    if pass_name is not None and pass_name.partition(".")[0] not in PASSES:
        raise ArgumentError(f"--pass cannot be {pass_name!r}; {suggest(pass_name, PASSES)}")
    _check_unused(out)
    failure = None
    tracing = draft, lowering, draft_tp, draft_taps, draft_flag, device, dtype, option
    speeds = _speeds(bandwidth, tflops, link_bandwidth, link_latency)
    if _holds_dumps(Path(target)):
        defaults = (tp, layers, weights, context, batch) == (1, "auto", "stored", _CONTEXT, 1)
        if any(tracing) or tokens or speeds or not defaults:
            raise ArgumentError(f"{target!r} holds dumps, so only --pass, --json and --out apply")
        result = folders.read(Path(target))
    else:
        options = _options(option, lowering, device)
        settings = tp, draft_tp, _layers(layers), dtype, trust_remote_code, options
        head = arguments.head_settings(draft_taps, draft_flag)
        asked = {
            "tokens": tokens or _TOKENS,
            "sequences": batch,
            "context": context,
            "speeds": speeds,
        }
        result, failure = _trace(target, draft, *settings, **head, weights=weights, asked=asked)
    if out and result.graphs:
        _write(out, result)
    _show(result, pass_name, as_json)
    if failure:
        raise failure


def _speeds(*given: float | None) -> dict[str, float]:
    if any(value is not None and math.isnan(value) for value in given):
        raise ArgumentError("a speed must be a number, not nan")
    named = zip(SPEED_UNITS, given, strict=True)
    return {name: value * SPEED_UNITS[name] for name, value in named if value}


def _holds_dumps(path: Path) -> bool:
    return (
        os.path.isdir(path)
        and not (path / "config.json").exists()
        and bool(folders.documents_in(path))
    )


def _check_unused(out: Path | None) -> None:
    try:
        if out and out.exists() and any(out.iterdir()):
            raise ArgumentError(f"--out {str(out)!r} is not empty, and nothing is overwritten")
    except OSError as error:
        raise ArgumentError(f"--out {str(out)!r} cannot be used ({summarise(error)})") from error


def _layers(text: str) -> int | str:
    value = arguments.literal(text)
    if value not in ("auto", "all") and not (type(value) is int and value > 0):
        raise ArgumentError(f'--layers takes "auto", "all" or a positive number, not {text!r}')
    return value if isinstance(value, int) else text


def _options(pairs: list[str] | None, lowering: str | None, device: str | None) -> dict[str, Any]:
    if (kind := (device or "cpu").partition(":")[0]) not in LOWERING_BY_DEVICE:
        raise ArgumentError(f"--device cannot be {device!r}; {suggest(kind, LOWERING_BY_DEVICE)}")
    options = arguments.by_key("--option", pairs)
    asked = {
        "--lowering": lowering,
        "--option lowering": options.get("lowering"),
        "--device": device and LOWERING_BY_DEVICE[kind],
    }
    asked = {flag: name for flag, name in asked.items() if name not in (None, "auto")}
    options["lowering"] = chosen = next(iter(asked.values()), "cpu")
    parse_options(options)
    for flag in (flag for flag, name in asked.items() if name != chosen):
        terminal.say(f"warning: {flag} has no effect, since {next(iter(asked))} is {chosen!r}")
    return options


def _trace(*settings: Any, **head: Any) -> tuple[Dump, SpecfxError | None]:
    with closing(terminal.Activity()) as activity:
        activity("Importing torch")
        from specfx.cli.dump.inspection import Inspection

        found = Inspection(activity, *settings, **head)
        failure = found.run()
    subject = folders.printable(" drafted by ".join(filter(None, (found.target, found.draft))))
    notes, graphs = tuple(found.notes), tuple(found.graphs)
    return Dump(subject=subject, notes=notes, graphs=graphs, prediction=found.prediction), failure


def _write(out: Path, result: Dump) -> None:
    try:
        folders.write(out, result)
    except OSError as error:
        raise SpecfxError(f"cannot write to {str(out)!r} ({summarise(error)})") from error
    terminal.say(f"Wrote {out / folders.PAGE}")


def _show(result: Dump, pass_name: str | None, as_json: bool) -> None:
    diff = None if pass_name is None or not result.graphs else _diff(result, pass_name)
    if as_json:
        graphs = [graph.without_operations() for graph in result.graphs]
        document = msgspec.to_builtins(msgspec.structs.replace(result, graphs=graphs))
        print(json.dumps(document | ({} if diff is None else {"diff": diff})))
    elif diff is not None:
        for note in result.notes:
            terminal.say(note)
        terminal.show((line, _DIFF_STYLES.get(line[:1], "")) for line in diff)
    elif result.graphs:
        terminal.show(_summary(result))


def _diff(result: Dump, name: str) -> list[str]:
    graphs = [summary.graph for summary in summaries_of(result.graphs)]
    chosen = [(g, stage) for g in graphs for stage in g.stages if name in (stage.name, stage.title)]
    if not chosen:
        ran = ", ".join(dict.fromkeys(stage.title for graph in graphs for stage in graph.stages))
        raise ArgumentError(f"no graph went through the pass {name!r}; these ran: {ran or 'none'}")
    if not (lines := [line for graph, stage in chosen for line in diff_of(graph, stage)]):
        terminal.say(f"{name} changed nothing")
    return lines


def _summary(result: Dump) -> Iterator[terminal.Line]:
    yield result.subject, "bold"
    yield from ((note, "") for note in result.notes)
    sections = [(title, tables) for title, tables, _ in summaries_of(result.graphs)]
    sections += [(PREDICTION, prediction_tables(result.prediction))] if result.prediction else []
    for title, tables in sections:
        yield from (("", ""), (title, "bold"))
        for heading, rows in tables.items():
            yield f"  {heading}", "cyan"
            yield from ((f"    {line}", "") for line in terminal.aligned(rows))
