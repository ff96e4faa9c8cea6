"""All that the passes and the lowerings know of an op, stated once."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

Op = Callable[..., Any]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX = (torch.int64,)
MISFIT = "the operands' shapes do not fit together"

# Library.define costs a quarter of torch.library.custom_op's time per call.
_library = torch.library.Library("specfx", "DEF")


@dataclass(frozen=True)
class OpDef:
    """`fake` and `check` take the reference's operands by name, as a kernel's limit does."""

    reference: Op
    fake: Op
    # Why no target's kernel could take these operands, or None.
    check: Callable[..., str | None] = lambda **_: None
    # The dtypes of each operand that need not have the first one's.
    dtypes: Mapping[str, Sequence[torch.dtype]] = field(default_factory=dict)
    # The operands with a row for each token, if the op treats each token by itself.
    rows: tuple[str, ...] = ()
    across: tuple[int, ...] = (-1,)  # the dimensions of those that it works across
    takes_any_rows: bool = True  # False if padding could make it raise or work
    counts_tokens: bool = True  # False if a token may have several rows, such as one for each head
    weights: tuple[str, ...] = ()  # the matrices that it multiplies every row by
    needs_whole: bool = True  # False if it is linear in its first operand, which may be a term
    mutates: tuple[str, ...] = ()
    waits: bool = False  # whether the reference reads values on the host

    @cached_property
    def name(self) -> str:
        return self.reference.__name__.removeprefix("_")

    @cached_property
    def formals(self) -> list[str]:
        return list(inspect.signature(self.reference).parameters)

    @cached_property
    def _defaults(self) -> list[Any]:
        formals = inspect.signature(self.reference).parameters.values()
        return [formal.default for formal in formals if formal.default is not formal.empty]

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        left_off = self._defaults[len(self._defaults) + len(arguments) - len(self.formals) :]
        return dict(zip(self.formals, (*arguments, *left_off), strict=True))

    def refusal(self, operands: Mapping[str, Any], device: str) -> str | None:
        """Why no kernel takes these operands, or None."""
        dtype = operands[self.formals[0]].dtype
        if dtype not in self.dtypes.get(self.formals[0], DTYPES):
            return f"there is no kernel for {dtype}"
        for name, tensor in operands.items():
            dtypes = self.dtypes.get(name, (dtype,))
            if isinstance(tensor, Tensor) and (reason := why_unreadable(tensor, dtypes, device)):
                return reason
        return self.check(**operands)


DEFINITIONS: dict[Any, OpDef] = {}


def define(definition: OpDef) -> Op:
    """Make an op that graphs are raised to. Calling it runs its reference."""

    def fake(*arguments: Any) -> Any:
        return definition.fake(**definition.named(arguments))

    op = register(definition.reference, fake, definition.mutates)
    DEFINITIONS[op] = definition
    return op


def register(function: Op, fake: Op, mutates: tuple[str, ...] = (), suffix: str = "") -> Op:
    """Make a function opaque to tracing, as `torch.ops.specfx.<its name>`."""
    schema = torch.library.infer_schema(function, mutates_args=mutates)
    return _register(function.__name__.removeprefix("_") + suffix, schema, function, fake)


def twin_of(op: Any, name: str, function: Op, *further: str, fake: Op | None = None) -> Op:
    """An op like `op` that runs `function`, which takes its operands and any `further` by name.

    So does `fake`, if the results are not as those of `op` on the same operands.
    """
    own, _, results = str(op._schema).partition("(")[2].rpartition(") -> ")
    if not all("=" in each for each in further):  # which may not follow a default
        own = re.sub(r"=[^,]*", "", own)
    schema, count = f"({', '.join([own, *further])}) -> {results}", len(op._schema.arguments)
    formals = [formal.name for formal in torch._C.parse_schema(name + schema).arguments]

    def by_name(callee: Op) -> Op:  # defaults may be left off
        return lambda *given: callee(**dict(zip(formals, given, strict=False)))

    like = by_name(fake) if fake else lambda *given: op(*given[:count])
    return _register(name, schema, by_name(function), like)


def _register(name: str, schema: str, function: Op, fake: Op) -> Op:
    _library.define(name + schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"specfx::{name}", fake, lib=_library)
    op: Op = getattr(torch.ops.specfx, name).default
    return op


def like_x(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def misfit(operand: Tensor | None, *shape: Any) -> bool:
    """Whether an operand is known not to have this shape."""
    return operand is not None and (
        operand.ndim != len(shape)
        or any(statically_known_true(a != b) for a, b in zip(operand.shape, shape, strict=True))
    )


def misfit_if(*faults: Any) -> str | None:
    """A check's verdict. What depends on a call's sizes is no fault."""
    return MISFIT if any(map(statically_known_true, faults)) else None


def why_unreadable(tensor: Tensor, dtypes: Sequence[torch.dtype], device: str) -> str | None:
    """What keeps a kernel from reading this tensor, if anything."""
    if tensor.dtype not in dtypes:
        return f"an operand is {tensor.dtype} where the kernel takes {dtypes[0]}"
    if tensor.device.type != device:
        return f"an operand is on {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_neg():
        return "an operand is not a plain strided tensor"
    return None if tensor.ndim else "an operand has no dimensions"
