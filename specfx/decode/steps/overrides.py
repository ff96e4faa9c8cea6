"""Give a model other implementations in one thread, while all other threads see its own.

transformers reads them from the config, which may be shared by several models and threads.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any


class _Overrides(threading.local):
    def __init__(self) -> None:
        self.attention: str | None = None
        self.experts: str | None = None
        self.step: Any = None  # while the model is in a packed call


in_this_thread = _Overrides()
_users = Counter[int]()  # by the id of a config
_lock = threading.Lock()


def is_overriding() -> bool:
    """Whether this thread is in a step, rather than calling the model for itself."""
    return in_this_thread.attention is not None


@contextmanager
def overridden(config: Any, attention: str | None, experts: str | None) -> Iterator[None]:
    """None leaves an implementation as it is. No value in the config changes, only its class."""
    with _lock:
        if not _users[id(config)]:
            config.__class__ = _overridable(config.__class__)
        _users[id(config)] += 1
    outer = in_this_thread.attention, in_this_thread.experts
    try:
        in_this_thread.attention, in_this_thread.experts = attention, experts
        yield
    finally:
        in_this_thread.attention, in_this_thread.experts = outer
        with _lock:
            _users[id(config)] -= 1
            if not _users[id(config)]:
                del _users[id(config)]
                config.__class__ = type(config).__base__


@cache
def _overridable(base: Any) -> type:
    def attention(config: Any) -> Any:
        return in_this_thread.attention or config._attn_implementation_internal

    def experts(config: Any) -> Any:
        return in_this_thread.experts or config._experts_implementation_internal

    members = {
        "_attn_implementation": base._attn_implementation.getter(attention),
        "_experts_implementation": base._experts_implementation.getter(experts),
        # A copy that is made meanwhile is an ordinary config.
        "__reduce_ex__": lambda config, _: (object.__new__, (base,), vars(config)),
        "__init__": base.__init__,
        "__eq__": base.__eq__,
        "__module__": base.__module__,
    }
    return type(base.__name__, (base,), members)


@contextmanager
def replaced(stand_ins: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give modules another `forward`, which takes the step first. Other threads get their own."""
    before = {module: vars(module).get("forward") for module in stand_ins}
    try:
        for module, stand_in in stand_ins.items():
            vars(module)["forward"] = MethodType(_either(stand_in, module.forward), module)
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": own} if own else {})


def _either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def forward(_: Any, *args: Any, **kwargs: Any) -> Any:
        step = in_this_thread.step
        return theirs(*args, **kwargs) if step is None else ours(step, *args, **kwargs)

    return forward
