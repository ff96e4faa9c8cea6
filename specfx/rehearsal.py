"""See which ops an eager model runs, on a copy that can change no tensor and reach no rank."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from specfx import dynamo
from specfx.ir import collectives
from specfx.ir.errors import SpecfxError
from specfx.passes.mixtures import Classifier

_MOST_CLONED = 1 << 20  # elements; a larger tensor is shared, and cloned only if it is written to

_stage: ContextVar["_Stage | None"] = ContextVar("specfx_rehearsal", default=None)


def rehearse(call: partial[Any], is_own_op: Callable[[], bool]) -> bool:
    """Whether `call` computes a mixture of experts. `is_own_op` tells it from a model it calls."""
    stage = _Stage(is_own_op)
    copied, token = _copy_call(call, stage.copies), _stage.set(stage)
    try:
        with torch.random.fork_rng(), torch.no_grad(), stage:
            copied()
    except Exception:
        if not stage.classifier.is_moe:
            raise
    finally:
        _stage.reset(token)
    return stage.classifier.is_moe


def stand_in_for(function: Any) -> Any:
    """During a rehearsal, a copy of another model that it calls. Otherwise None."""
    stage = _stage.get()
    return stage and _copy_call(partial(function), stage.copies)


class _SharedMemory(TorchFunctionMode):
    """Makes `deepcopy` give new objects for the same memory, for parameters and large tensors."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone() if args[0].numel() <= _MOST_CLONED else args[0].detach()
        return args[0] if func is Tensor.clone else func(*args, **(kwargs or {}))


def _copy_call(call: partial[Any], copies: dict[int, Any]) -> Callable[..., Any]:
    """The function, what it encloses and its arguments, without modules' hooks."""
    copies[id(dist.group.WORLD)] = dist.group.WORLD
    with _disable_current_modes(), _SharedMemory():
        function = _copy_enclosed(call.func, copies)
        args, kwargs = copy.deepcopy((call.args, call.keywords), copies)
    for module in copies.values():
        if isinstance(module, nn.Module):
            dynamo.remove_hooks(module)
    return partial(function, *args, **kwargs)


def _copy_enclosed(value: Any, copies: dict[int, Any]) -> Any:
    """`deepcopy`, which by itself would leave a function's closure shared."""
    if id(value) in copies or not (isinstance(value, FunctionType) and value.__closure__):
        return copy.deepcopy(value, copies)
    cells = tuple(CellType() for _ in value.__closure__)
    twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
    copies[id(value)], twin.__kwdefaults__ = twin, value.__kwdefaults__
    for cell, original in zip(cells, value.__closure__, strict=True):
        cell.cell_contents = _copy_enclosed(original.cell_contents, copies)
    return twin


class _Stage(TorchDispatchMode):
    def __init__(self, is_own_op: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.classifier, self._is_own_op = Classifier(), is_own_op
        self.copies: dict[int, Any] = {}  # by the id of the original
        self._descents: Any = WeakTensorKeyDictionary()
        self._copied: set[int] = set()
        self._own_memory: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, nn.Parameter) for kind in types):  # its plain ops follow
            return NotImplemented
        operands = dynamo.tensors_in((args, kwargs))
        self._insist_on_copies(operands)
        result = self._run(func, args, kwargs or {})
        given = set(map(_memory_of, operands))
        results = dynamo.tensors_in(result)
        self._own_memory |= set(map(_memory_of, results)) - given
        if self._is_own_op():
            name = func.name().partition(".")[0].removeprefix("aten::").removeprefix("specfx::")
            descent = self.classifier.see(name, [(t, self._descents.get(t)) for t in operands])
            self._descents.update(dict.fromkeys(results, descent))
        return result

    def _insist_on_copies(self, operands: list[Tensor]) -> None:
        """The real model's Python could change a real cache, which no op would show."""
        if weights := {id(tensor) for tensor in operands if isinstance(tensor, nn.Parameter)}:
            if not weights <= self._copied:
                self._copied = set(map(id, self.copies.values()))
            if not weights <= self._copied:
                raise SpecfxError("it reaches weights by a way that cannot be copied")

    def _run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op is collectives.wait:
            return args[0]
        if op in collectives.KINDS or "c10d" in op.namespace:
            return _silently(op, args, kwargs)
        names = [formal.name for formal in op._schema.arguments]
        written = {formal.name for formal in op._schema.arguments if formal.is_write}

        def safe(name: str, value: Any) -> Any:
            return tree_map_only(Tensor, self._own, value) if name in written else value

        return op(*map(safe, names, args), **{n: safe(n, value) for n, value in kwargs.items()})

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor if _memory_of(tensor) in self._own_memory else tensor.clone()


def _memory_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _silently(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Zeros in the shape of a collective's results. The other ranks are not rehearsing."""
    device = dynamo.tensors_in(args)[0].device
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return tree_map_only(Tensor, partial(torch.zeros_like, device=device), op(*args, **kwargs))
