"""Replace a method of one module, and leave its class as it is."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from specfx.errors import SpecfxError

NOT_PICKLED = (
    "a sharded model holds only this rank's slices, so it cannot be pickled; have every rank call "
    "state_dict() or save_pretrained(), which join the whole weights"
)


def call_override(self: "Override", /, *args: Any, **kwargs: Any) -> Any:
    return self.function(self.module(), *args, **kwargs)


class Override:
    """Like a bound method, but it does not keep its module alive, and follows it into a copy."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module, self.function = weakref.ref(module), function

    __call__ = call_override

    def __deepcopy__(self, copies: dict[int, Any]) -> "Override":
        module: Any = self.module()
        return Override(copies.get(id(module), module), self.function)

    def __reduce__(self) -> Any:
        raise SpecfxError(NOT_PICKLED)
