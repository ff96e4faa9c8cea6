"""A caller's promise that some tensors stay as they are, so that kernels check each only once."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from torch import Tensor

_current: ContextVar["Pins | None"] = ContextVar("specfx_pins", default=None)


class Pins:
    """Tensors that keep their sizes, their strides and their memory until their board renews."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = {id(tensor): tensor for tensor in tensors}
        self.notes: dict[object, Any] = {}  # what each kernel's binder has found out about them

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors


class Pinboard:
    """The pins of some models, which may share weights."""

    def __init__(self) -> None:
        self._pins = WeakSet[Pins]()

    def pin(self, tensors: Iterable[Tensor]) -> Pins:
        self._pins.add(pins := Pins(tensors))
        return pins

    def renew(self) -> None:
        """Due whenever code has run that might have moved a weight, or written to one."""
        for pins in self._pins:
            pins.notes.clear()


def current_pins() -> Pins | None:
    return _current.get()


def call_with(pins: Pins | None, function: Callable[..., Any], *arguments: Any) -> Any:
    token = _current.set(pins)
    try:
        return function(*arguments)
    finally:
        _current.reset(token)
