"""A caller's promise that some tensors stay as they are, so that kernels check each only once."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from torch import Tensor

_current: ContextVar["Pins | None"] = ContextVar("specfx_pins", default=None)


class Pins:
    """Tensors that keep their sizes, their strides and their memory until the next `renew`.

    The caller renews them whenever code has run that might change one, or write to a weight.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = {id(tensor): tensor for tensor in tensors}
        self.notes: dict[object, Any] = {}  # what each kernel's binder has found out about them

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def renew(self) -> None:
        self.notes.clear()


def current_pins() -> Pins | None:
    return _current.get()


def call_with(pins: Pins | None, function: Callable[..., Any], *arguments: Any) -> Any:
    token = _current.set(pins)
    try:
        return function(*arguments)
    finally:
        _current.reset(token)
