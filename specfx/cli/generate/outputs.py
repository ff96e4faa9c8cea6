"""The answers of `specfx generate` on their way out. A finished one is never lost."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specfx.cli import terminal
from specfx.decode.results import Chunk

Output = dict[str, Any]
Ids = list[str | int | None]


@dataclass
class Finished:
    """The answers so far. Ranks may be killed, so theirs also go to a file."""

    ids: Ids
    journal: Path | None
    _outputs: dict[int, Output] = field(default_factory=dict)
    _begun: defaultdict[int, list[Chunk]] = field(default_factory=lambda: defaultdict(list))

    def add(self, chunk: Chunk) -> Output | None:
        """Returns the answer that it finishes."""
        self._begun[chunk.index].append(chunk)
        if not chunk.finish_reason:
            return None
        chunks = self._begun.pop(chunk.index)
        output: Output = {
            "id": self.ids[chunk.index],
            "text": None if chunk.text is None else "".join(each.text or "" for each in chunks),
            "tokens": [token for each in chunks for token in each.tokens],
            "finish_reason": chunk.finish_reason,
            "seed": chunk.seed,
        }
        self._outputs[chunk.index] = output
        if chunk.logprobs is not None:
            by_token = (own for each in chunks for own in each.logprobs or ())
            # JSON has no -inf, which is what a token has that the model rules out.
            output["logprobs"] = [{k: max(v, -9999.0) for k, v in own.items()} for own in by_token]
        if self.journal:
            with self.journal.open("a") as file:
                file.write(json.dumps([chunk.index, output]) + "\n")
        return output

    def by_index(self) -> dict[int, Output]:
        if not self.journal or not self.journal.exists():
            return self._outputs
        *whole_lines, _ = self.journal.read_text().split("\n")
        return dict(map(json.loads, whole_lines))

    def in_order(self) -> list[Output]:
        """Up to the last finished one. Each keeps its prompt's place, so a gap gets an entry."""
        outputs = self.by_index()
        gap: Output = {"text": None, "tokens": [], "finish_reason": "abort", "seed": None}
        return [
            outputs.get(index) or {"id": self.ids[index], **gap}
            for index in range(max(outputs, default=-1) + 1)
        ]


@contextmanager
def collecting(ids: Ids, is_on_ranks: bool) -> Iterator[Finished]:
    if not is_on_ranks:
        yield Finished(ids, None)
        return
    with TemporaryDirectory(prefix="specfx-") as folder:
        yield Finished(ids, Path(folder, "answers"))


class Printer:
    """Prints the first unfinished answer as it comes, and holds the later ones until it ends."""

    def __init__(self, ids: Ids) -> None:
        self._ids, self._current, self._begun = ids, 0, False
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
        heading = "" if self._begun else _heading(chunk.index, self._ids)
        self._begun = chunk.finish_reason is None
        terminal.write(heading + _shown(chunk.text, chunk.tokens) + ("" if self._begun else "\n"))
        if not self._begun:
            self._current += 1


def print_held_back(finished: Finished) -> None:
    """The finished answers that a `Printer` had not come to, since an earlier one is unfinished."""
    outputs = finished.by_index()
    held = [index for place, index in enumerate(sorted(outputs)) if index != place]
    if held and finished.journal:  # the rank had no time to end its line
        terminal.write("\n")
    for index in held:
        text = _shown(outputs[index]["text"], outputs[index]["tokens"])
        terminal.write(f"{_heading(index, finished.ids)}{text}\n")


def _heading(index: int, ids: Ids) -> str:
    if ids[index] is not None:
        return f"--- {index + 1} of {len(ids)}: {ids[index]} ---\n"
    return f"--- {index + 1} of {len(ids)} ---\n" if len(ids) > 1 else ""


def _shown(text: str | None, tokens: list[int]) -> str:
    return "".join(f"{token} " for token in tokens) if text is None else text
