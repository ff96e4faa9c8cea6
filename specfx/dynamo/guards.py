"""What the frame being compiled relies on and changes, outside its graph."""

from collections.abc import Iterator, Set
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.variables import ConstDictVariable, ListVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from specfx.dynamo.frames import current_translator
from specfx.dynamo.modules import BACKWARD, FORWARD, TORCHS

_EXISTING = (AttributeMutationExisting, ValueMutationExisting)


def guard_hooks_and_methods() -> None:
    """Dynamo by itself misses a module's first hook, a global hook and a patched class."""
    if (translator := current_translator()) is None:
        return
    output = translator.output
    kinds = FORWARD + BACKWARD if torch.is_grad_enabled() else FORWARD
    skipped = (g for g in output.guards if g.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT)
    tables = [guard.originating_source for guard in skipped if guard.name.endswith(kinds)]
    guarded = {guard.originating_source for guard in output.guards}
    classes = {
        type(value): TypeSource(variable.source)
        for value, variable in _objects(output)
        if variable.source in guarded and issubclass(type(variable), UserDefinedObjectVariable)
    }
    if any(issubclass(kind, nn.Module) for kind in classes):
        torchs = translator.import_source(TORCHS.__name__)
        tables += (AttrSource(torchs, f"_global{kind}") for kind in kinds)
    traced = set(output.tracing_context.traced_code)
    methods = [AttrSource(at, n) for kind, at in classes.items() for n in _methods(kind, traced)]
    install_guard(
        *(table.make_guard(GuardBuilder.SEQUENCE_LENGTH) for table in tables),
        *(method.make_guard(GuardBuilder.ID_MATCH) for method in methods),
    )


def _methods(kind: type, traced: Set[CodeType]) -> Iterator[str]:
    """The names of those that were traced."""
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    for name, member in members.items():
        function = member.fget if isinstance(member, property) else member
        function = function.__func__ if isinstance(function, staticmethod) else function
        if isinstance(function, FunctionType) and function.__code__ in traced:
            yield name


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
