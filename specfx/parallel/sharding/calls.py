"""The ranks call a sharded model together: with the same inputs, and failing as one."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code

from specfx.ir.comm.channel import channel_of
from specfx.parallel.digests import digest_on_host
from specfx.parallel.replication import Slices, sharding_group
from specfx.parallel.sameness import weights_in_common
from specfx.parallel.sharding.layers import become
from specfx.parallel.sharding.overrides import Override, call_override

# These say what a call returns beside its result, so one rank alone may ask for more.
_INCIDENTAL = ("use_cache", "return_dict", "output_attentions", "output_hidden_states")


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


@contextmanager
def _joint_generation(model: nn.Module) -> Iterator[None]:
    """Its steps are compared one by one, and what happens between them ends it on all ranks."""
    group = sharding_group(model)
    assert group is not None
    with (channel := channel_of(group)).call():
        with channel.handing_over():
            yield
        channel.barrier("the end of generate()")


def join_calls_of(model: nn.Module) -> None:
    """Hooks would not do: none runs after a KeyboardInterrupt, and Dynamo would trace them."""
    # Under torch.compile, the model's own `forward` should still be the first frame of a graph.
    for function in (call_override, _call, Generating.generate):
        skip_code(function.__code__)
    vars(model)["_call_impl"] = Override(model, _call)
    if hasattr(model, "generate"):  # a checkpoint may have brought its own
        become(model, Generating, _specfx_generate=vars(model).pop("generate", None))


def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return type(model)._call_impl(model, *args, **kwargs)
    with _Untraced(joint_call, model, args, kwargs):
        return type(model)._call_impl(model, *args, **kwargs)


class Generating(nn.Module):
    """Joins the ranks' `generate`. No Override would do, as a caller may hold the method alone."""

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        generate = vars(self).get("_specfx_generate") or original.generate
        with _Untraced(_joint_generation, self):
            return generate(*args, **kwargs)


class _Untraced:
    """`block(*args)`, hidden from Dynamo, which may still compile what runs inside it."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __init__(self, block: Callable[..., AbstractContextManager[None]], *args: Any) -> None:
        self._block = block(*args)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        self._block.__enter__()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)


@cache
def _defaults(forward: Any) -> dict[str, Any]:
    _, *formals = inspect.signature(forward).parameters.values()
    return {each.name: None if each.default is each.empty else each.default for each in formals}


def _describe(
    model: nn.Module, slices: Slices, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    defaults = _defaults(type(model).forward)
    given = defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)
    notes = {name: _in_words(given[name]) for name in sorted(given) if name not in _INCIDENTAL}
    # Only names that two ranks have noted are compared.
    further = [name for name, words in notes.items() if name not in defaults and words != "None"]
    notes["further arguments"] = str(further)
    caches = (value for value in given.values() if hasattr(value, "get_seq_length"))
    cached = next((cache.get_seq_length() for cache in caches), 0)
    lengths = torch.as_tensor(cached)
    if lengths.is_cpu:
        notes["cache"] = f"{lengths.tolist()} tokens"
    return {"model": slices.model} | notes | weights_in_common(model, on_devices=False)


def _in_words(value: Any) -> str:
    if isinstance(value, Tensor):
        return digest_on_host(value)
    if isinstance(value, Mapping):
        return _in_words(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_in_words, value))}]"
    if value is None or hasattr(value, "get_seq_length"):  # a cache counts by its length
        return "None"
    return repr(value) if isinstance(value, int | float | str | slice) else type(value).__name__
