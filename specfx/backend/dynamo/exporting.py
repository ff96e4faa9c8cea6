"""Turn the guards of a traced frame into plain data, which another process can check.

Each guard names a value by its path from the frame's variables. The paths become a list of small
reads, and each guard one more read, whose result must be what it was after tracing.
"""

import builtins
import importlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any

from torch import is_tensor
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import CodeSource, NNModuleSource
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, free_symbols

from specfx.backend.dynamo.facts import USERS_CODE, CannotStore, fact, tensor_fact
from specfx.backend.dynamo.frames import current_translator
from specfx.backend.dynamo.guards import has_python_effects, traced_users_code
from specfx.ir.graph import inputs_of

_IDENTITY = ("ID", "CLASS", "MODULE", "FUNCTION", "CLOSURE", "BUILTIN", "NATIVE_METHOD")
_VALUE = ("EQUALS", "CONSTANT", "BOOL", "NONE", "FUNCTION_CODE")
_KEYS = (
    "DICT_KEYS_MATCH",
    "MAPPING_KEYS_CHECK",
    "ORDERED_DICT_KEYS_MATCH",
    "ORDERED_DICT_ORDER_MATCH",
)
# For each kind of guard, what it depends on, as an expression of the guarded value `x`.
_CHECKS = {
    **{f"{kind}_MATCH": "fact(x)" for kind in (*_IDENTITY, *_VALUE)},
    **dict.fromkeys(_KEYS, "fact([type(x), *x.keys()])"),
    **dict.fromkeys(["DICT_CONTAINS", "DICT_NOT_CONTAINS"], "dict.__contains__(x, {key!r})"),
    **dict.fromkeys(["SET_CONTAINS", "SET_NOT_CONTAINS"], "{key!r} in x"),
    "TYPE_MATCH": "fact(type(x))",
    "NOT_NONE_MATCH": "x is None",
    "SEQUENCE_LENGTH": "fact(type(x)), len(x)",
    "HASATTR": "hasattr(x, {attr!r})",
    "NOT_PRESENT_IN_GENERIC_DICT": "{attr!r} in vars(x)",
    "DUPLICATE_INPUT": "x is {source_b.name}",
    "TENSOR_MATCH": "tensor_fact(x, {is_static})",
}
# `modes` and the guard on shapes stand for the first ones. `guards.py` has guarded the hooks.
_COVERED = (
    *("GRAD_MODE", "GLOBAL_STATE", "DETERMINISTIC_ALGORITHMS", "DEFAULT_DEVICE", "DUAL_LEVEL"),
    *("TORCH_FUNCTION_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "SHAPE_ENV"),
    "EMPTY_NN_MODULE_HOOKS_DICT",
    "FX_ANNOTATION",  # which only labels nodes
)
_GLOBAL = re.compile(r"\bG\['(\w+)'\]")

Read = tuple[int, str]  # the place of an earlier read, and an expression of its result `x`


@dataclass(frozen=True)
class Guards:
    """The conditions under which a graph stands for a call, and where it finds its inputs."""

    reads: Sequence[Read]
    modules: Mapping[str, str]  # that Dynamo put among the frame's globals, by their names there
    checks: Sequence[int]  # these and the next two are places among the reads
    inputs: Sequence[int]
    dynamic: Sequence[int]
    shapes: str  # a condition on the dynamic values

    def facts(self, variables: Mapping[str, Any]) -> list[Any]:
        """What the graph depends on, but for dynamic sizes. A path that is gone raises."""
        values = self._values(variables, len(self.reads))
        return [values[place] for place in self.checks]

    def inputs_for(self, variables: Mapping[str, Any]) -> list[Any] | None:
        """None if their sizes do not fit. Their reads come first, so this is much the quicker."""
        values = self._values(variables, max(*self.inputs, *self.dynamic))
        dynamic = {f"t{index}": values[place] for index, place in enumerate(self.dynamic)}
        return [values[place] for place in self.inputs] if self._fits(dynamic) else None

    def _values(self, variables: Mapping[str, Any], count: int) -> list[Any]:
        values: list[Any] = [None]
        for earlier, function in self._functions[:count]:
            values.append(function(values[earlier], variables))
        return values

    @cached_property
    def _functions(self) -> list[tuple[int, Callable[..., Any]]]:
        names = {**_get_closure_vars(), "fact": fact, "tensor_fact": tensor_fact}
        names["G"] = {alias: _global(name) for alias, name in self.modules.items()}
        texts = {text for _, text in self.reads}
        functions = {text: eval(f"lambda x, L: ({text})", names) for text in texts}
        return [(earlier, functions[text]) for earlier, text in self.reads]

    @cached_property
    def _fits(self) -> Any:
        return eval(f"lambda L: {self.shapes}", dict(SYMPY_INTERP))

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.reads, self.modules, self.checks, self.inputs, self.dynamic, self.shapes
        return Guards, fields


def _global(name: str) -> Any:
    return importlib.import_module(name) if name else vars(builtins)


@dataclass
class Export:
    """What Dynamo knew of a frame that it traced, collected while it still did."""

    guards: list[Any] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)  # their sources
    dynamic: list[Any] = field(default_factory=list)
    shapes: str = "True"
    globals: Mapping[str, Any] = field(default_factory=dict)
    files: set[str] = field(default_factory=set)  # of the code that was traced
    obstacle: str | None = None

    def portable(self) -> Guards:
        if self.obstacle:
            raise CannotStore(self.obstacle)
        reads: dict[Read, int] = {}
        places: dict[str, int] = {}

        def read(earlier: int, text: str) -> int:
            return reads.setdefault((earlier, text), len(reads) + 1)

        def place_of(source: Any) -> int:
            if (name := source.name) not in places:
                base = getattr(source, "base", None)
                text = name.replace(base.name, "x", 1) if base else name
                earlier = place_of(base) if base else 0
                places[name] = earlier if text == "x" else read(earlier, text)
            return places[name]

        dynamic, inputs = [*map(place_of, self.dynamic)], [*map(place_of, self.inputs)]
        checks = []
        for guard in self.guards:
            if (kind := guard.create_fn_name()) in _COVERED:
                continue
            if kind not in _CHECKS:
                raise CannotStore(f"no other process can check its guard {kind} on {guard.name}")
            source, given = guard.originating_source, getattr(guard.create_fn, "keywords", {})
            if kind == "HASATTR" and not given:  # torch 2.11 guards the attribute, not its owner
                source, given = _owner_and_attribute(source)
            place = place_of(source)
            checks.append(
                read(place, _CHECKS[kind].format(**given, is_static=place not in dynamic))
            )
        aliases = {alias for _, text in reads for alias in _GLOBAL.findall(text)}
        modules = {alias: _module_name(alias, self.globals[alias]) for alias in aliases}
        return Guards([*reads], modules, sorted(set(checks)), inputs, dynamic, self.shapes)


def _owner_and_attribute(source: Any) -> tuple[Any, dict[str, str]]:
    source = source.base if isinstance(source, NNModuleSource) else source
    return source.base, {"attr": "__code__" if isinstance(source, CodeSource) else source.member}


def _module_name(alias: str, value: Any) -> str:
    if value is not vars(builtins) and not isinstance(value, ModuleType):
        raise CannotStore(f"it reads {alias}, which is in no module")
    return getattr(value, "__name__", "")


_export: ContextVar[Export | None] = ContextVar("specfx_export", default=None)


@contextmanager
def exporting() -> Iterator[Export]:
    """Of the one frame that this thread traces meanwhile. If none is, it has no guards."""
    token = _export.set(export := Export())
    try:
        yield export
    finally:
        _export.reset(token)


def export_frame(captured: GraphModule) -> None:
    """For the backend to call once it has compiled, since that may add guards on shapes."""
    if (export := _export.get()) is None:
        return
    output = current_translator().output
    # A number that was fixed while tracing has no other guard on its value.
    fakes = [x for x in output.tracked_fakes if not is_tensor(x.fake) or free_symbols(x.fake)]
    values = [each.fake for each in fakes]
    export.shapes = (
        output.shape_env.produce_guards_expression(values, ignore_static=False) or "True"
    )
    export.dynamic, export.globals = [each.source for each in fakes], dict(output.global_scope)
    export.inputs = [n.meta["grapharg"].source for n in inputs_of(captured.graph)]
    export.files = {code.co_filename for code in output.tracing_context.traced_code}
    if traced_users_code():
        export.obstacle = USERS_CODE
    elif has_python_effects():
        export.obstacle = "it changes Python objects in each step"


def export_guards(guards: Iterable[Any]) -> None:
    """For Dynamo to call once they are complete."""
    if export := _export.get():
        export.guards = list(guards)
