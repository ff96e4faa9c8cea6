"""Describe a value so that another process can tell whether it has the same one.

Dynamo compares most objects by identity, which ends with the process. Here a class is its name and
those of its bases, and a function is its code.
"""

import hashlib
import inspect
from collections.abc import Callable
from enum import Enum
from functools import lru_cache, partial, partialmethod
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import config, eval_frame
from torch._ops import OpOverload, OpOverloadPacket

from specfx.backend.dynamo.users_code import is_users

USERS_CODE = "it runs code from outside torch and transformers, such as a hook"

_LITERALS = {
    *(type(None), type(...), bool, int, float, complex, str, bytes, slice, range),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
}
_STOCK_OPS = ("aten", "specfx", "transformers")


class CannotStore(Exception):
    """Nothing could show another process that a graph is still right for it."""


def fact(value: Any) -> Any:
    if (kind := type(value)) in _LITERALS:
        return repr(value)
    return _describer(kind)(value)  # type: ignore[arg-type]


def tensor_fact(tensor: Tensor, is_static: bool) -> Any:
    """The sizes and strides of a tensor that is not static are left to the guard on shapes."""
    sizes = (tensor.shape, tensor.stride()) if is_static else tensor.ndim
    kind = tensor.dtype, tensor.device, tensor.layout, tensor.is_neg(), tensor.is_conj()
    return fact(type(tensor)), kind, tensor.requires_grad, sizes


def modes() -> Any:
    """The state of this thread and process that tracing reads, or that rules out a compiled run."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        raise CannotStore("a torch function mode or a dispatch mode is on")
    if torch._C._is_any_autocast_enabled():
        raise CannotStore("autocast is on")
    state: Any = GlobalStateGuard()
    forward_mode = torch.autograd.forward_ad._current_level
    return state.__getstate__(), forward_mode, config.disable, eval_frame._stance.stance


def torchs_aliases() -> list[tuple[str, str]]:
    """The functions of torch that go by another's name. It raises if one is the user's.

    A graph names these, so no trace sees what they call, and no guard covers it.
    """
    aliases = []
    for owner in (torch, Tensor, nn.functional):
        for name, member in [*vars(owner).items()]:
            if name.startswith("_") and not name.endswith("__"):  # other libraries wrap some
                continue
            is_python = isinstance(member, FunctionType)
            if isinstance(member, partial | partialmethod) or (
                is_python and is_users(member.__code__)
            ):
                raise CannotStore(f"{owner.__name__}.{name} has been replaced")
            if inspect.isroutine(member) and getattr(member, "__name__", name) != name:
                aliases.append((name, member.__name__))
    return aliases


@lru_cache(maxsize=4096)
def _class(kind: type) -> str:
    return " ".join(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)


@lru_cache(maxsize=4096)
def _code(code: CodeType, file: str) -> str:
    """Equal code may come from two files."""
    if is_users(code):  # whose callees Dynamo need not have seen, as behind `allow_in_graph`
        raise CannotStore(USERS_CODE)
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars
    parts = file, code.co_firstlineno, code.co_code, names, fact(code.co_consts)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _op(op: Any) -> str:
    if (name := str(op)).partition(".")[0] not in _STOCK_OPS:
        raise CannotStore(f"it calls the custom op {name}")
    return name


def _unknown(value: Any) -> Any:
    raise CannotStore(f"it depends on the identity of a {type(value).__name__}")


_DESCRIBERS: list[tuple[Any, Callable[[Any], Any]]] = [
    (type, _class),
    (FunctionType, lambda function: _code(code := function.__code__, code.co_filename)),
    (CodeType, lambda code: _code(code, code.co_filename)),
    (MethodType, lambda method: fact(method.__func__)),
    (type(_class), lambda cached: fact(cached.__wrapped__)),
    (BuiltinFunctionType, lambda function: (function.__module__, function.__qualname__)),
    (MethodDescriptorType | WrapperDescriptorType, repr),
    (property, lambda member: fact(member.fget)),
    (nn.Module, lambda module: fact(type(module))),  # what is read of it has guards of its own
    (ModuleType, lambda module: module.__name__),
    (Enum, lambda member: (fact(type(member)), member.name)),
    (OpOverload | OpOverloadPacket, _op),
    (tuple | list, lambda items: (fact(type(items)), *map(fact, items))),
    (set | frozenset, lambda items: sorted(map(fact, items), key=repr)),
    (dict, lambda table: fact([*table.items()])),
]


@lru_cache(maxsize=4096)
def _describer(kind: type) -> Callable[[Any], Any]:
    return next((describe for base, describe in _DESCRIBERS if issubclass(kind, base)), _unknown)
