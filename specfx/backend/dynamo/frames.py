"""Stand between Dynamo and each frame of one model that it is about to compile.

torch's own `fullgraph` and `isolate_recompiles` keep their state for the whole process, so threads
disturb each other's. What is done here is done under Dynamo's lock, and only while compiling.
"""

import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import config, decorators, eval_frame, exc
from torch._dynamo.cache_size import compute_cache_size
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import counters

from specfx.backend.dynamo.users_code import stopped_while_collecting
from specfx.ir.report import Declined

Function = Callable[..., Any]

_entry_numbers, _clock = itertools.count(), itertools.count()


class KeepsRecompiling(exc.TorchDynamoException):
    """No graph of a whole call would serve for long. Nothing of the call has run."""


@dataclass
class Attempt:
    """One call's terms for the frames that it compiles, and what came of those."""

    while_tracing: Callable[[], AbstractContextManager[Any]] = nullcontext
    goes_on_after: Callable[[Exception], bool] = lambda _: False  # eagerly, from where it is
    failure: Exception | None = None
    has_yielded: bool = False  # to another thread, which was compiling the same frame
    declined: list[Declined] = field(default_factory=list)
    started: int = field(default_factory=_clock.__next__)
    compiled: set[CodeType] = field(default_factory=set)
    reached_limit: int | None = None  # on graphs, if the one being compiled is the last within it


_attempt: ContextVar[Attempt] = ContextVar("specfx_attempt")


class Frames:
    """A compiled function. With `whole`, a graph break is an error."""

    def __init__(
        self, function: Function, backend: Function, whole: bool, on_guards: Function | None = None
    ) -> None:
        def entry(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Dynamo keeps its graphs on the code object, and the sizes it saw under the code's name.
        entry.__code__ = entry.__code__.replace(co_name=f"specfx_model_{next(_entry_numbers)}")
        context: Any = torch._dynamo.optimize(backend, nopython=whole, guard_export_fn=on_guards)
        self._in_hand_until: dict[CodeType, float] = {}  # when the call that compiled it ended
        if callback := getattr(context, "callback", None):  # unless Dynamo is switched off
            converter = _Converter(callback._torchdynamo_orig_backend, whole, self._in_hand_until)
            callback._torchdynamo_orig_backend, context.fullgraph = converter, False
        self._compiled = context(entry)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(Attempt(), args, kwargs)

    def run(self, attempt: Attempt, args: Any, kwargs: Any) -> Any:
        token = _attempt.set(attempt)
        try:
            return self._compiled(*args, **kwargs)
        finally:
            _attempt.reset(token)
            for code in attempt.compiled:
                self._in_hand_until[code] = next(_clock)


class _Converter:
    """In place of the function to which Dynamo hands a frame that fits none of its graphs."""

    def __init__(self, convert: Any, whole: bool, in_hand_until: dict[CodeType, float]) -> None:
        self._convert, self._whole, self._in_hand_until = convert, whole, in_hand_until
        self._own_code = WeakValueDictionary[int, CodeType]()  # by id, since others' may be equal
        # Dynamo reads these.
        self._torchdynamo_orig_backend = convert._torchdynamo_orig_backend
        self._clone_with_backend = convert._clone_with_backend

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        # Dynamo would look for this caller itself, but not past the present function.
        if sys._getframe(2).f_code is decorators._nonrecursive_disable_wrapper_code:
            return ConvertFrameReturn(apply_to_code=False)
        attempt, code = _attempt.get(), frame.f_code
        # A thread that waited for the lock would compile the other one's graph again.
        is_in_hand = self._in_hand_until.get(code, -1) > attempt.started
        attempt.has_yielded |= is_in_hand and code not in attempt.compiled
        if attempt.failure or attempt.has_yielded:
            return _eagerly_this_time()

        # Behind a graph break, the code and its graphs are shared with other models.
        graphs = sum(id(entry.code) in self._own_code for entry in _entries_of(code))
        if graphs >= (limit := config.recompile_limit):
            reason = f"Dynamo's recompile limit exceeded: it fits none of its {limit} graphs"
            if self._whole:
                raise KeepsRecompiling(reason)
            attempt.declined.append(Declined("recompiling", reason))
            return _eagerly_this_time()
        attempt.reached_limit = limit if graphs == limit - 1 else None

        try:
            with attempt.while_tracing(), _noting_breaks(attempt.declined), self._settings():
                result = self._convert(frame, *args, **kwargs)
        except Exception as error:
            if self._whole and stopped_while_collecting(error):
                raise KeepsRecompiling("a hook or a module adds to a list or makes one") from error
            if not attempt.goes_on_after(error):
                raise
            attempt.failure = error
            return _eagerly_this_time()
        if result.guarded_code:
            self._own_code[id(result.guarded_code.code)] = result.guarded_code.code
            attempt.compiled.add(code)
            self._in_hand_until[code] = math.inf
        return result

    @contextmanager
    def _settings(self) -> Iterator[None]:
        # A frame that computes nothing never reaches the backend, which guards the others' hooks.
        patch = config.patch(recompile_limit=sys.maxsize, skip_nnmodule_hook_guards=self._whole)
        with patch, warnings.catch_warnings():
            # transformers' experts look up torch's version in a way that Dynamo warns of.
            warnings.filterwarnings("ignore", "Dynamo detected .*lru_cache.*'moe.py")
            yield


def _eagerly_this_time() -> ConvertFrameReturn:
    return ConvertFrameReturn(
        _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP), apply_to_code=False
    )


def _entries_of(code: CodeType) -> list[Any]:
    return eval_frame._debug_get_cache_entry_list(code)


@contextmanager
def _noting_breaks(declined: list[Declined]) -> Iterator[None]:
    """Also those that give no graph for a backend to see."""

    def counts() -> dict[str, int]:
        return {**counters["unimplemented"], **counters["graph_break"]}

    earlier = counts()
    yield
    new = (cause for cause, count in counts().items() if count > earlier.get(cause, 0))
    breaks = dict.fromkeys(Declined("graph break", headline(cause)) for cause in new)
    declined += [each for each in breaks if each not in declined]


def headline(message: str) -> str:
    return message.strip().partition("\n")[0]


def current_translator() -> Any:
    try:
        return InstructionTranslator.current_tx()
    except AttributeError:  # the backend was called directly
        return None


def exhausted_limit() -> int | None:
    """The limit on graphs for a function, if the graph being compiled is the last within it."""
    if (translator := current_translator()) is None:
        return None
    if (limit := config.recompile_limit) == sys.maxsize:  # a `_Converter` is counting
        return attempt.reached_limit if (attempt := _attempt.get(None)) else None
    if hasattr(eval_frame, "_get_cache_entries_for_region"):
        region = torch._C._dynamo.eval_frame.get_eval_frame_isolate_recompiles_id()
        entries: Any = eval_frame._get_cache_entries_for_region(translator.f_code, region)
    else:  # before torch 2.13: a linked list
        entries = next(iter(_entries_of(translator.f_code)), None)
    frame: Any = SimpleNamespace(f_locals=translator.f_locals)
    return limit if compute_cache_size(frame, entries).will_compilation_exceed(limit - 1) else None
