"""`specfx chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated, Any

from typer import Option

import specfx
from specfx.cli import arguments, signals, terminal
from specfx.decode.results import Generation
from specfx.errors import ArgumentError

EXAMPLES = """
specfx chat HuggingFaceTB/SmolLM2-360M-Instruct --draft ngram
specfx chat TARGET --draft DRAFTER --system "Answer in French." --temperature 0.7
"""
_HELP = (
    "Ctrl-C ends an answer, /clear starts again, and Ctrl-D or /exit leaves. "
    "A line that ends in \\ goes on."
)
_ENDINGS = {"abort": "stopped", "length": "cut at --max-new-tokens", "context": "cut"}


def chat(
    target: arguments.Target,
    draft: arguments.Draft = None,
    system: Annotated[str | None, Option(help="A system message, before the first turn.")] = None,
    max_new_tokens: arguments.MaxNewTokens = 1024,
    stop: arguments.Stop = None,
    temperature: arguments.Temperature = 0.0,
    top_k: arguments.TopK = 0,
    top_p: arguments.TopP = 1.0,
    min_p: arguments.MinP = 0.0,
    repetition_penalty: arguments.RepetitionPenalty = 1.0,
    seed: Annotated[int | None, Option(help="For every turn. By default, random.")] = None,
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
) -> None:
    """Talk to the target. Each turn reads only its new tokens."""
    flags = dict(locals(), logit_bias=None)
    from specfx.decode.prompts.settings import parse_sampling, parse_stop
    from specfx.decode.sequence import SAMPLING_NAMES

    request = {name: flags[name] for name in ("max_new_tokens", "stop", *SAMPLING_NAMES)}
    parse_sampling(request, 1, vocabulary=None)  # before any model is loaded
    parse_stop(stop, 1)
    opening = [{"role": "system", "content": system}] if system else []
    speculator = _ready(arguments.speculator_settings(flags) | {"device": device}, opening)

    messages = [*opening]
    for text in _turns():
        if text == "/clear":
            messages = [*opening]
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            result = _answer(speculator, asked, request)
        except ArgumentError as error:
            terminal.say(f"error: {error}. That turn is left out; /clear starts again")
        except KeyboardInterrupt:  # before the answer began
            terminal.say("")
        else:
            messages = [*asked, {"role": "assistant", "content": "".join(result.texts or ())}]
            terminal.say(_summary(result))


def _ready(settings: dict[str, Any], opening: list[dict[str, str]]) -> Any:
    with closing(terminal.Activity()) as activity:
        # There is only one text to keep, and it must fit in memory anyway.
        speculator = specfx.Speculator(
            **settings, max_batch_size=1, max_kept_bytes=sys.maxsize, on_progress=activity
        )
        # A template that cannot take the chat says so now, and the models compile.
        speculator.generate([[*opening, {"role": "user", "content": "Hello"}]], 0)
    return speculator


def _turns() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
        terminal.say(_HELP)
    lines: list[str] = []
    while True:
        try:
            lines.append(input(("  " if lines else "> ") if is_typed else ""))
        except EOFError:
            terminal.say("")
            return
        except KeyboardInterrupt:
            if not is_typed:
                raise
            lines.clear()
            terminal.say("")
            continue
        if lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            continue
        text, lines = "\n".join(lines).strip(), []
        if text == "/exit":
            return
        if text:
            yield text


def _answer(speculator: Any, messages: list[Any], request: dict[str, Any]) -> Generation:
    with speculator.stream([messages], **request) as stream, signals.interrupting(stream.cancel):
        for chunk in stream:
            terminal.write(chunk.text)
        terminal.write("\n")
        result: Generation = stream.result()
    return result


def _summary(result: Generation) -> str:
    stats, ending = result.stats, _ENDINGS.get(result.finish_reasons[0])
    parts = (
        f"{stats.num_new_tokens} tokens at {stats.tokens_per_second:.1f} tokens/s",
        f"{stats.num_reused_tokens} reused",
        ending,
    )
    return f"({', '.join(filter(None, parts))})"
