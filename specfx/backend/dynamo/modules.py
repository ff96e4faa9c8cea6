"""The private parts of a module: its hooks, its tables of attributes, and how it is called."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import dict_version
from torch._dynamo import eval_frame

TORCHS = torch.nn.modules.module  # has the global hooks
FORWARD = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD = ("_backward_pre_hooks", "_backward_hooks")
_HOOK_KEY = -1  # torch counts up from 0


def hooks_of(modules: Iterable[nn.Module]) -> dict[int, Callable[..., Any]]:
    """The user's forward hooks that a call of these modules runs, each by a key of its own."""
    tables = [getattr(TORCHS, f"_global{kind}") for kind in FORWARD]
    tables += (getattr(module, kind) for module in modules for kind in FORWARD)
    hooks = {key: hook for table in tables if table for key, hook in list(table.items())}
    hooks.pop(_HOOK_KEY, None)
    return hooks


def namespaces_of(module: nn.Module) -> list[dict[str, Any]]:
    """Where its attributes are."""
    tables: list[dict[str, Any]] = [module._parameters, module._buffers, module._modules]
    return [vars(module), *filter(None, tables)]


def versions_of(namespaces: Iterable[dict[str, Any]]) -> list[int]:
    """Numbers that change with each assignment to one of the dictionaries."""
    return [*map(dict_version, namespaces)]


def version_of(tensor: torch.Tensor) -> int | None:
    """It counts the writes to a tensor, but not those through `.data` or in inference mode."""
    return None if tensor.is_inference() else tensor._version


@contextmanager
def forward_hooks(hooks: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Under the same key each time. Dynamo guards on keys, and registering makes a new one."""
    for module, hook in hooks.items():
        module._forward_hooks[_HOOK_KEY] = hook
    try:
        yield
    finally:
        for module in hooks:
            module._forward_hooks.pop(_HOOK_KEY, None)


# torch's call of a module, for a wrapper: the global hooks run for the module inside it.
call_with_own_hooks = FunctionType(
    nn.Module._call_impl.__code__,
    vars(TORCHS) | {f"_global{kind}": {} for kind in FORWARD + BACKWARD},
)


def has_compiled_parts(model: nn.Module) -> bool:
    return any(
        isinstance(module, eval_frame.OptimizedModule) or module._compiled_call_impl is not None
        for module in model.modules()
    )


class _EagerStance:
    """torch has one stance for all threads, so the last of them to leave restores it."""

    def __init__(self) -> None:
        self._lock, self._holders, self._taken = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._taken.enter_context(torch.compiler.set_stance("force_eager"))
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._taken.close()


eager_stance = _EagerStance()
