"""The ranks call a sharded model together: with the same inputs, and failing as one."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code

from specfx.ir.channel import channel_of
from specfx.parallel.digests import digest_on_host
from specfx.parallel.overrides import Override, call_override
from specfx.parallel.replication import MODEL_INPUTS, Slices
from specfx.parallel.sameness import weights_in_common


@contextmanager
def joint_call(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[None]:
    """This does nothing for anything but a module that specfx has sharded."""
    slices = Slices.of(model) if isinstance(model, nn.Module) else None
    if not slices or slices.group.is_fake or not hasattr(model, "get_input_embeddings"):
        yield
        return
    channel = channel_of(slices.group)
    with channel.call():
        channel.note_unless_vouched_for(lambda: _describe(model, slices, args, kwargs))
        with channel.call(vouches=True):
            yield


def join_calls_of(model: nn.Module) -> None:
    """Hooks would not do: none runs after a KeyboardInterrupt, and Dynamo would trace them."""
    # Under torch.compile, the model's own `forward` should still be the first frame of a graph.
    for function in (call_override, _call):
        skip_code(function.__code__)
    vars(model)["_call_impl"] = Override(model, _call)


def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return type(model)._call_impl(model, *args, **kwargs)
    call = _enter(model, args, kwargs)
    try:
        result = type(model)._call_impl(model, *args, **kwargs)
    except BaseException as error:
        _leave(call, error)
        raise
    _leave(call, None)
    return result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ExitStack:
    call = ExitStack()
    call.enter_context(joint_call(model, args, kwargs))
    return call


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(call: ExitStack, error: BaseException | None) -> None:
    if error is None:
        call.close()
    else:
        call.__exit__(type(error), error, error.__traceback__)


@cache
def _argument_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _describe(
    model: nn.Module, slices: Slices, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    given = dict(zip(_argument_names(type(model).forward), args, strict=False)) | dict(kwargs)
    values = {name: given.get(name) for name in sorted(MODEL_INPUTS)}
    notes = {
        name: digest_on_host(value) if isinstance(value, Tensor) else type(value).__name__
        for name, value in values.items()
    }
    caches = (value for value in given.values() if hasattr(value, "get_seq_length"))
    cached = next((cache.get_seq_length() for cache in caches), 0)
    lengths = torch.as_tensor(cached)
    if lengths.is_cpu:
        notes["cache"] = f"{lengths.tolist()} tokens"
    return {"model": slices.model} | notes | weights_in_common(model, on_devices=False)
