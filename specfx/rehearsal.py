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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from specfx import dynamo
from specfx.ir import collectives
from specfx.passes.mixtures import Classifier

_is_rehearsing = ContextVar("specfx_is_rehearsing", default=False)


def is_rehearsing() -> bool:
    return _is_rehearsing.get()


def rehearse(call: partial[Any], is_own_op: Callable[[], bool]) -> bool:
    """Whether `call` computes a mixture of experts. `is_own_op` tells it from a model it calls."""
    stand_in, stage = _stand_in(call), _Stage(is_own_op)
    token = _is_rehearsing.set(True)
    try:
        with torch.random.fork_rng(), torch.no_grad(), stage:
            stand_in()
    except Exception:
        if not stage.classifier.is_moe:
            raise
    finally:
        _is_rehearsing.reset(token)
    return stage.classifier.is_moe


class _SharedTensors(TorchFunctionMode):
    """Makes `deepcopy` leave the memory of tensors and parameters shared."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        shares = func in (Tensor.__deepcopy__, Tensor.clone)
        return args[0] if shares else func(*args, **(kwargs or {}))


def _stand_in(call: partial[Any]) -> Callable[[], Any]:
    """A copy of the function, what it encloses and its arguments, without modules' hooks."""
    copies: dict[int, Any] = {id(dist.group.WORLD): dist.group.WORLD}
    function = call.func
    with _SharedTensors():
        if isinstance(function, FunctionType) and function.__closure__:
            cells = (CellType(copy.deepcopy(c.cell_contents, copies)) for c in function.__closure__)
            function = FunctionType(
                function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
            )
            function.__kwdefaults__ = call.func.__kwdefaults__
        function, args, kwargs = copy.deepcopy((function, call.args, call.keywords), copies)
    for module in copies.values():
        if isinstance(module, nn.Module):
            dynamo.remove_hooks(module)
    return partial(function, *args, **kwargs)


class _Stage(TorchDispatchMode):
    def __init__(self, is_own_op: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.classifier, self._is_own_op = Classifier(), is_own_op
        self._descents: Any = WeakTensorKeyDictionary()
        self._own_memory: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):  # such as a DTensor, whose plain ops follow
            return NotImplemented
        operands = dynamo.tensors_in((args, kwargs))
        result = self._run(func, args, kwargs or {})
        given = set(map(_memory_of, operands))
        results = dynamo.tensors_in(result)
        self._own_memory |= set(map(_memory_of, results)) - given
        if self._is_own_op():
            name = func.name().partition(".")[0].removeprefix("aten::").removeprefix("specfx::")
            descent = self.classifier.see(name, [(t, self._descents.get(t)) for t in operands])
            self._descents.update(dict.fromkeys(results, descent))
        return result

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
