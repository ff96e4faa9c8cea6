"""All that some models' results may depend on, to tell whether what they computed still holds.

Stock code reads only a model's attributes. The user's code may also read its closures and its
globals, so the walk follows those too.
"""

import gc
import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from specfx.backend.dynamo.modules import hooks_of, version_of
from specfx.backend.dynamo.users_code import is_stock, is_users, package_of

MAX_VALUES = 1 << 20

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, CodeType})
_CONTAINERS = (list, tuple, set, frozenset, deque)
_WITHOUT_EFFECT = (GenerationConfig, logging.Logger)


@dataclass
class Fingerprint:
    """Two are equal if nothing has changed, but for writes that PyTorch does not count."""

    values: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list, compare=False)
    users_functions: list[FunctionType] = field(default_factory=list, compare=False)

    @property
    def is_whole(self) -> bool:
        return len(self.values) <= MAX_VALUES


def fingerprint_of(models: Sequence[Any]) -> Fingerprint:
    kinds = dict.fromkeys(type(module) for model in models for module in model.modules())
    names = (nn.functional.__name__, *(kind.__module__ for kind in kinds if _is_a_librarys(kind)))
    files = (vars(sys.modules[name]) for name in dict.fromkeys(names) if name in sys.modules)
    functions = (each for file in files for each in file.values() if type(each) is FunctionType)
    devices = ("cpu", *(model.device.type for model in models))
    casts = [_autocast_on(device) for device in devices if torch.amp.is_autocast_available(device)]
    return _walk([*models, hooks_of([]), *functions, casts], into_modules=True)


def fingerprint_around(functions: Iterable[FunctionType]) -> Fingerprint:
    """Of what these read outside any module, which is seldom much."""
    return _walk([*functions], into_modules=False)


def _autocast_on(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _walk(pending: list[Any], into_modules: bool) -> Fingerprint:
    found, seen = Fingerprint(), dict[int, Any]()  # which keeps each id its object's
    while pending and found.is_whole:
        each = pending.pop()
        if type(each) in _PLAIN:
            found.values.append(each)
        elif isinstance(each, Tensor):
            found.values.append(_facts_of(each))
            found.tensors.append(each)
        elif id(each) in seen or (isinstance(each, nn.Module) and not into_modules):
            found.values.append(type(each))
        elif (parts := _parts_of(seen.setdefault(id(each), each))) is None:
            found.values.append((id(each), each))
        else:
            found.values.append((type(each), len(parts)))
            pending += parts
            if type(each) is FunctionType and is_users(each.__code__):
                found.users_functions.append(each)
    return found


def _facts_of(tensor: Tensor) -> tuple[Any, ...]:
    """Without the tensor itself, so that a weight that is replaced can be freed."""
    has_address = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    place = (tensor.data_ptr(), tensor.stride()) if has_address else id(tensor)
    return place, tensor.shape, tensor.dtype, version_of(tensor)


def _parts_of(each: Any) -> list[Any] | None:
    """None for an object that counts by its identity."""
    if isinstance(each, dict):
        return [*each, *each.values()]
    if isinstance(each, _CONTAINERS):
        return [*each]
    if isinstance(each, nn.Module):  # most of whose tables are empty
        own = {k: v for k, v in vars(each).items() if not (isinstance(v, dict | set) and not v)}
        return [type(each), *own, *own.values()]
    if isinstance(each, FunctionType):
        return _parts_of_function(each)
    if isinstance(each, MethodType):
        return [each.__func__, each.__self__]
    if isinstance(each, partial):
        return [each.func, each.args, each.keywords]
    if isinstance(each, type):
        return _parts_of_class(each)
    if isinstance(each, np.ndarray):
        return [each.tobytes()]
    if isinstance(each, _WITHOUT_EFFECT):
        return []
    if isinstance(each, ModuleType) or package_of(type(each)) == "specfx":
        return None
    attributes = _attributes_of(each)
    return [type(each), attributes] if attributes else gc.get_referents(each) or None


def _attributes_of(each: Any) -> Any:
    """None unless its `__dict__` has them all. Its own `__getattr__` might do anything."""
    if any("__slots__" in vars(kind) for kind in type(each).__mro__):
        return None
    try:
        return object.__getattribute__(each, "__dict__")
    except AttributeError:
        return None


def _parts_of_class(kind: type) -> list[Any] | None:
    if not _is_a_librarys(kind):
        return [*kind.__bases__, *(v for k, v in vars(kind).items() if k != "__slotnames__")]
    if not issubclass(kind, nn.Module) or kind is nn.Module:
        return None
    return [*kind.__bases__, *(each for each in vars(kind).values() if type(each) is FunctionType)]


def _parts_of_function(function: FunctionType) -> list[Any] | None:
    closed = gc.get_referents(*function.__closure__ or ())
    if not is_users(function.__code__):  # but it may wrap the user's
        wrapped = [each for each in closed if type(each) is FunctionType]
        return [function.__code__, *wrapped] if wrapped else None
    names = dict.fromkeys(_names_in(function.__code__))
    read = [*closed, *(function.__globals__[n] for n in names if n in function.__globals__)]
    files = [vars(each) for each in read if isinstance(each, ModuleType)]
    read += (file[name] for file in files for name in names if name in file)
    own = function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)
    return [*own, *read]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _names_in(inner)


def _is_a_librarys(kind: type) -> bool:
    return is_stock(kind) or package_of(kind) in sys.stdlib_module_names
