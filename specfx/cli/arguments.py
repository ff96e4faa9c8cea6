"""The arguments that the commands share."""

import ast
import json
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from specfx.cli.prompts.files import read_rows
from specfx.cli.prompts.rows import Row
from specfx.decode.prompts import Chat as ChatPrompt
from specfx.errors import ArgumentError, SpecfxWarning
from specfx.options import parse_options

MAX_RANKS = 128
# The flags that a Speculator takes as they are, under the same names.
_AS_GIVEN = (
    *("target", "draft", "acceptance", "dtype", "weights", "trust_remote_code"),
    *("draft_tp", "draft_max_len", "draft_eager", "max_batch_size"),
)

Target = Annotated[
    str, Argument(help="A model's Hub name, folder or GGUF file.", show_default=False)
]
Draft = Annotated[
    str | None,
    Option(help='A smaller model; an EAGLE, MTP or DFlash head; "mtp"; or "ngram".'),
]
DraftTaps = Annotated[
    str | None,
    Option(
        metavar="2,16,29", help='The states that a head reads: after this many layers, or "final".'
    ),
]
DraftFlags = Annotated[
    list[str] | None,
    Option("--draft-flag", metavar="NAME=BOOL", help="Override a head's flag. May be repeated."),
]
Prompt = Annotated[list[str] | None, Option("--prompt", help="A prompt. May be repeated.")]
PromptFile = Annotated[
    Path | None,
    Option("--prompts", help="A prompt on each line, JSON, JSON Lines or CSV; - for stdin."),
]
Chat = Annotated[
    bool | None,
    Option("--chat/--raw", help="Apply the chat template. By default, if the target has one."),
]
MaxNewTokens = Annotated[int, Option(min=1, help="The most tokens to generate for each prompt.")]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End an answer before this. May be repeated.")
]
NumDraftTokens = Annotated[str, Option(help='Tokens to draft in each round, or "auto".')]
DraftMaxLen = Annotated[
    int | None, Option(min=1, help="Draft up to this many tokens of context. By default, its own.")
]
DraftEager = Annotated[bool, Option("--draft-eager", help="Do not compile the drafter.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
TopK = Annotated[int, Option(help="Draw from this many best tokens; 0 for all.")]
TopP = Annotated[
    float, Option(help="Then from the fewest of them that have this much probability.")
]
MinP = Annotated[float, Option(help="Then from those at least this likely, relative to the best.")]
RepetitionPenalty = Annotated[float, Option(help="Above 1, it holds back tokens already seen.")]
LogitBias = Annotated[
    list[str] | None,
    Option(metavar="ID=BIAS", help="Add to a token's logit; -inf bans it. May be repeated."),
]
Seed = Annotated[
    list[int] | None, Option(help="One for all prompts, or repeated for each. By default, random.")
]
Acceptance = Annotated[
    str,
    Option(
        help='"match" keeps a seed\'s text with any drafter; "rejection" and "block" accept more.'
    ),
]
Tp = Annotated[
    int, Option("--tp", min=1, max=MAX_RANKS, help="Shard the target over this many processes.")
]
Pp = Annotated[
    int, Option("--pp", min=1, max=MAX_RANKS, help="Cut the target into this many pipeline stages.")
]
DraftTp = Annotated[
    int | None,
    Option(help="1, or the same as --tp. By default the latter, where that pays."),
]
Timeout = Annotated[
    float,
    Option(min=1, max=86400, help="The most seconds that one rank waits for another."),
]
Device = Annotated[str | None, Option(help="Where to run. By default, the CPU.")]
Dtype = Annotated[
    str | None, Option(help="bfloat16, float16, float32 or float64. By default, the checkpoint's.")
]
Weights = Annotated[
    str, Option(help='"q8_0" or "q4_0" rounds the weights while they load, which changes answers.')
]
Options = Annotated[
    list[str] | None,
    Option("--option", metavar="KEY=VALUE", help="A backend option. May be repeated."),
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let a checkpoint run its own Python code.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def backend_options(pairs: list[str] | None) -> dict[str, Any]:
    options = by_key("--option", pairs)
    parse_options(options)
    return options


def speculator_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a Speculator but for its device, from a command's arguments by name."""
    options = backend_options(flags["option"])
    settings = {name: flags[name] for name in _AS_GIVEN if name in flags}
    settings["num_draft_tokens"] = literal(str(flags["num_draft_tokens"]))
    return settings | head_settings(flags["draft_taps"], flags["draft_flag"]) | options


def head_settings(taps: str | None, flags: list[str] | None) -> dict[str, Any]:
    listed = None if taps is None else [literal(tap.strip()) for tap in taps.split(",")]
    return {"draft_taps": listed, "draft_flags": by_key("--draft-flag", flags)}


def by_key(flag: str, pairs: list[str] | None) -> dict[str, Any]:
    values = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not equals:
            raise ArgumentError(f"{flag} takes KEY=VALUE, not {pair!r}")
        values[key] = _path(value) if key == "dump_dir" else literal(value)
    return values


def logit_biases(pairs: list[str] | None) -> dict[int, float]:
    biases = {}
    for pair in pairs or []:
        token, _, bias = pair.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise ArgumentError(f"--logit-bias takes ID=BIAS, as in 42=-5, not {pair!r}") from None
    return biases


def literal(text: str) -> Any:
    """A value as JSON or Python spells it. Anything else is a string."""
    if text.lower() == "none":
        return None
    try:
        return json.loads(text if text.startswith(("[", '"')) else text.lower())
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(text) if text.startswith(("[", "(", "'")) else text
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def _path(text: str) -> str | None:
    """A folder may be named 123."""
    value = literal(text)
    return value if value is None or isinstance(value, str) else text


def gather_rows(texts: list[str] | None, file: Path | None) -> list[Row]:
    if texts and file:
        raise ArgumentError("give --prompt or --prompts, not both")
    if not all(text.strip() for text in texts or []):
        raise ArgumentError("the prompt is empty")
    return read_rows(file) if file else [Row(text) for text in texts or []]


def gather_prompts(texts: list[str] | None, file: Path | None) -> list[Any]:
    """For a command that measures, and so decodes all prompts greedily and alike."""
    rows = gather_rows(texts, file)
    unused = {name for row in rows for name in row.settings} - {"tools", "chat_template_kwargs"}
    if unused:
        message = f"only `specfx generate` applies a row's own {', '.join(sorted(unused))}"
        warnings.warn(message, SpecfxWarning, stacklevel=2)
    return [_with_template_inputs(row) for row in rows]


def _with_template_inputs(row: Row) -> Any:
    tools, kwargs = row.settings.get("tools"), row.settings.get("chat_template_kwargs", {})
    return ChatPrompt(row.prompt, tools, kwargs) if tools or kwargs else row.prompt
