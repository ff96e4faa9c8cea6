"""The passes' report on each range of token counts, from which a call's context follows.

A start from vLLM's cache runs no pass, so the reports are kept in that cache too.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from specfx.backend.compiler import Compiler
from specfx.backend.scopes import scope
from specfx.cache import read_entry, write_entry
from specfx.ir.comm.groups import Group
from specfx.ir.context import ForwardContext
from specfx.ir.report import Declined, PassRecord, Report
from specfx.ir.stages import Stages
from specfx.vllm import private

_LOST = Declined(
    "the forward context", "vLLM's cache has this graph, but not specfx's report on it"
)


class Ranges:
    def __init__(self, model: Any, config: Any, compiler: Compiler, group: Group | None) -> None:
        self._compiler, self._group = compiler, group
        key = hashlib.sha256(private.cache_key(model, config).encode()).hexdigest()
        self._file = private.cache_folder() / "specfx" / f"{key}.pickle"
        stored = read_entry(self._file)
        self._known: dict[range, tuple[Report, PassRecord]] = pickle.loads(stored) if stored else {}
        self._published: dict[range, Report] = {}
        self._has_run = False

    def add(self, tokens: range, report: Report, record: PassRecord, stages: Stages) -> None:
        self._known[tokens] = report, record
        with suppress(OSError):  # the next start says that it is lost
            write_entry(self._file, pickle.dumps(self._known))
        self._publish(tokens, stages)

    def call(self, function: Callable[[], Any], tokens: int) -> Any:
        with scope(lambda: self._context(tokens)):  # in the first call, the passes run meanwhile
            result = function()
        if not self._has_run:
            self._has_run = True
            for each in [each for each in self._known if each not in self._published]:
                self._publish(each)
            if not self._known:
                self._compiler.reporter.decline_loudly(_LOST, "vllm")
        if (own := self._range_of(tokens)) and (context := self._context(tokens)):
            self._published[own].note_call(context)
        return result

    def _publish(self, tokens: range, stages: Stages | None = None) -> None:
        report, record = self._known[tokens]
        self._published[tokens] = self._compiler.reporter.publish(report, [record], stages)
        private.log(f"specfx: {self._published[tokens]}")

    def _range_of(self, tokens: int) -> range | None:
        """A graph for one size goes before that for a range."""
        return min((each for each in self._known if tokens in each), key=len, default=None)

    def _context(self, tokens: int) -> ForwardContext | None:
        if (own := self._range_of(tokens)) is None:
            return None
        is_sharded = self._known[own][0].sp_min_tokens is not None
        return self._compiler.contexts.of_graph(tokens, self._group, is_sharded)
