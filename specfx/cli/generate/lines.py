"""`--jsonl` and `--resume`: each answer is one line of JSON, written as soon as it is finished."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from specfx.cli import terminal
from specfx.cli.generate.outputs import Output
from specfx.errors import ArgumentError, SpecfxError

FORMAT, FORMAT_VERSION = "specfx.answer", 1
_OPENING = json.dumps({"format": FORMAT})[:-1].encode()


def digest_of(asked: Mapping[str, Any]) -> str:
    """Of all that decides one answer. A setting that is unset counts as one that does not exist."""
    given = {name: value for name, value in asked.items() if value is not None}
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Lines:
    """Where the lines go: to the end of a file, or else to standard output."""

    path: Path | None
    digests: list[str]  # of every prompt
    indices: list[int]  # of those that are still to be answered

    @staticmethod
    def resuming(path: Path | None, digests: list[str]) -> "Lines":
        done = _finished_in(path, digests) if path else set()
        return Lines(path, digests, [at for at in range(len(digests)) if at not in done])

    def write(self, place: int, output: Output) -> None:
        index, is_cut = self.indices[place], output["finish_reason"] != "stop"
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, "index": index}
        line = json.dumps(header | output | {"cut": is_cut, "request": self.digests[index]}) + "\n"
        if self.path is None:
            terminal.write(line)
            return
        try:
            with self.path.open("a") as file:
                file.write(line)
        except OSError as error:
            raise SpecfxError(f"cannot write to {self.path}: {error.strerror}") from None

    @contextmanager
    def progress(self) -> Iterator[Progress]:
        """A bar that the caller starts, since compiling draws a spinner of its own."""
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty())
        total = len(self.digests)
        bar.add_task("Answers", total=total, completed=total - len(self.indices))
        try:
            yield bar
        finally:
            bar.stop()


def _finished_in(path: Path, digests: list[str]) -> set[int]:
    """A last line that a crash has torn is removed, once all others have been found sound."""
    done, torn_at, ending = set(), None, b"\n"
    try:
        with path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file.read().splitlines(keepends=True), 1):
                if not line.endswith((b"\n", b"\r")) and _is_torn(line):
                    torn_at = file.tell() - len(line)
                    break
                if line.strip():
                    done.add(_index_of(line, digests, f"line {number} of {path}"))
                ending = line[-1:]
            if torn_at is not None:
                file.truncate(torn_at)
            file.write(b"" if ending == b"\n" else b"\n")
    except OSError as error:
        raise ArgumentError(f"cannot resume {path}: {error.strerror or error}") from None
    return done


def _is_torn(line: bytes) -> bool:
    is_one = line[: len(_OPENING)] == _OPENING[: len(line)] and line.count(_OPENING) <= 1
    return is_one and _parsed(line) is None


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None


def _index_of(line: bytes, digests: list[str], place: str) -> int:
    answer = _parsed(line)
    if not isinstance(answer, dict) or answer.get("format") != FORMAT:
        raise ArgumentError(f"{place} is not an answer as --jsonl writes it, in UTF-8")
    if answer.get("format_version") != FORMAT_VERSION:
        raise ArgumentError(f"{place} has a version of {FORMAT} that this specfx does not know")
    index = answer.get("index")
    if type(index) is not int or digests[index : index + 1] != [answer.get("request")] or index < 0:
        raise ArgumentError(
            f"{place} answers another prompt, target or setting than this run has in its place; "
            "to resume, give the same arguments, or else name a new file"
        )
    return index
