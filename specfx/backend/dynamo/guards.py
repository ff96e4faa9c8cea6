"""What the frame being compiled relies on and changes, outside its graph."""

from collections.abc import Iterator, Set
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GetItemSource, TypeSource
from torch._dynamo.variables import (
    ConstDictVariable,
    ListVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from specfx.backend.dynamo.frames import current_translator
from specfx.backend.dynamo.modules import BACKWARD, FORWARD, TORCHS
from specfx.backend.dynamo.users_code import is_users

_EXISTING = (AttributeMutationExisting, ValueMutationExisting)


def guard_hooks_and_methods() -> None:
    """Dynamo by itself misses a module's first hook, a global hook and a patched class."""
    if (translator := current_translator()) is None:
        return
    output = translator.output
    kinds = FORWARD + BACKWARD if torch.is_grad_enabled() else FORWARD
    skipped = (g for g in output.guards if g.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT)
    tables = [guard.originating_source for guard in skipped if guard.name.endswith(kinds)]
    classes = dict(_classes(output))
    if any(issubclass(kind, nn.Module) for kind in classes):
        torchs = translator.import_source(TORCHS.__name__)
        tables += (AttrSource(torchs, f"_global{kind}") for kind in kinds)
    traced = set(output.tracing_context.traced_code)
    methods = [method for kind, at in classes.items() for method in _methods(kind, at, traced)]
    bases = {base: source for kind, at in classes.items() for base, source in _call_path(kind, at)}
    has_no_call = partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr="__call__")
    install_guard(
        *(table.make_guard(GuardBuilder.SEQUENCE_LENGTH) for table in tables),
        *(method.make_guard(GuardBuilder.ID_MATCH) for method in methods),
        *(base.make_guard(has_no_call) for base in bases.values()),
    )


def _classes(output: Any) -> Iterator[tuple[type, Any]]:
    """Those that the frame uses, through an instance or by name, each with its source."""
    guarded = {guard.originating_source for guard in output.guards}
    for value, variable in (pair for pair in _objects(output) if pair[1].source in guarded):
        if issubclass(type(variable), UserDefinedObjectVariable):
            yield type(value), TypeSource(variable.source)
        elif issubclass(type(variable), UserDefinedClassVariable):
            yield value, variable.source


def _methods(kind: type, at: Any, traced: Set[CodeType]) -> Iterator[Any]:
    """The sources of those that were traced, and of `_call_impl`, which Dynamo skips."""
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    for name, member in members.items():
        function = member.fget if isinstance(member, property) else member
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else function
        if isinstance(function, FunctionType) and (
            function.__code__ in traced or name == "_call_impl"
        ):
            source = AttrSource(at, name)
            # A class method is bound anew each time that it is read.
            yield AttrSource(source, "__func__") if isinstance(member, classmethod) else source


def _call_path(kind: type, at: Any) -> Iterator[tuple[type, Any]]:
    """The classes in which a new `__call__` would hide a module's present one.

    To guard the method itself would not do: FX replaces nn.Module's while any thread compiles.
    """
    for place, base in enumerate(kind.__mro__ if issubclass(kind, nn.Module) else ()):
        if "__call__" in vars(base):
            break
        yield base, GetItemSource(AttrSource(at, "__mro__"), place) if place else at


def traced_users_code() -> bool:
    return any(map(is_users, set(current_translator().output.tracing_context.traced_code)))


def grows_a_list() -> bool:
    """A graph is tied to the length of each list that it touches, so it would serve only once."""
    return any(
        isinstance(variable, ListVariable) and len(variable.items) > len(value)
        for value, variable in _objects(current_translator().output)
    )


def has_python_effects() -> bool:
    """Whether calling only the graph would leave out a change to an object, or a random draw."""
    output = current_translator().output
    effects = output.side_effects
    changed = (pair for pair in _objects(output) if effects.is_modified(pair[1]))
    return bool(output.random_calls) or not all(_is_restored(effects, *pair) for pair in changed)


def _is_restored(effects: Any, value: Any, variable: Any) -> bool:
    """As transformers' context variables are, and the taps' table, by the end of a call."""
    if isinstance(variable, ConstDictVariable):
        return not value and not variable.items
    stored = effects.store_attr_mutations.get(variable, {})
    return bool(stored) and all(
        last.is_python_constant() and last.as_python_constant() is getattr(value, name, ...)
        for name, last in stored.items()
    )


def _objects(output: Any) -> Iterator[tuple[Any, Any]]:
    """Those that were there before the call, each with Dynamo's variable for it."""
    for value in output.side_effects.keepalive:
        variable = output.side_effects.id_to_variable.get(id(value))
        if variable is not None and isinstance(variable.mutation_type, _EXISTING):
            yield value, variable
