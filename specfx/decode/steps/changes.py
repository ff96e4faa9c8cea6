"""Notice what a user's callback does to a model between two steps, which skip Dynamo's guards."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from specfx.backend.compiled import CompiledCall
from specfx.backend.dynamo.modules import hooks_of, namespaces_of, versions_of
from specfx.backend.dynamo.users_code import is_stock


def code_of(model: nn.Module) -> list[Any]:
    """Changes when the model runs other code: a hook, a submodule or a `forward`."""
    modules = list(model.modules())
    return [*hooks_of(modules), *((type(module), module.forward) for module in modules)]


class Watch:
    """Detects changes to a model. Stock code reads only attributes, and the user's anything."""

    def __init__(self, model: nn.Module, compiled: CompiledCall, holds_addresses: bool) -> None:
        self._compiled = compiled
        modules = list(model.modules())
        attributes = [value for module in modules for value in vars(module).values()]
        configs = {id(c): c for module in modules if (c := vars(module).get("config")) is not None}
        kinds = {type(module) for module in modules}
        # Sharding derives classes from the model's own, where the code still is.
        bases = {base for kind in kinds for base in kind.__mro__ if "forward" in vars(base)}
        self._classes: list[Any] = list(kinds | bases - {nn.Module})
        files = {nn.functional.__name__, *(kind.__module__ for kind in self._classes)}
        self._namespaces = [namespace for m in modules for namespace in namespaces_of(m)]
        self._namespaces += (getattr(config, "__dict__", {}) for config in configs.values())
        self._namespaces += (vars(sys.modules[name]) for name in files & sys.modules.keys())
        tensors = (*model.parameters(), *model.buffers()) if holds_addresses else ()
        self._tensors = [each for each in tensors if type(each) in (Tensor, nn.Parameter)]
        # These hold state that stock code may read: a partial's arguments, a class's attributes.
        holders = [*filter(callable, attributes), *hooks_of(modules).values(), *self._classes]
        self._has_users_objects = not all(map(is_stock, holders))

    def ran_users_code(self) -> bool:
        """Since this was last asked. If so, the caller must forget the steps up to now."""
        return self._compiled.take_users_code() or self._has_users_objects

    def state(self) -> list[Any]:
        methods = [[*filter(callable, vars(kind).values())] for kind in self._classes]
        addresses = [*map(Tensor.data_ptr, self._tensors)]
        return [RemovableHandle.next_id, versions_of(self._namespaces), methods, addresses]


class Watched(Protocol):
    @property
    def watch(self) -> Watch: ...

    def forget_steps(self, has_changed: bool) -> None: ...


@contextmanager
def following_changes(runners: Iterable[Watched], on_change: Callable[[], None]) -> Iterator[None]:
    """Around a user's callback. A model that it may have changed goes through Dynamo again."""
    before = [(runner, runner.watch, runner.watch.state()) for runner in runners]
    yield
    for runner, watch, state in before:
        if has_changed := watch.state() != state:
            on_change()
        if watch.ran_users_code() or has_changed:
            runner.forget_steps(has_changed)
