"""Tell the user's code from stock code in what Dynamo traces."""

import dis
import inspect
import os
import sys
import traceback
from itertools import pairwise
from types import CodeType
from typing import Any

from torch._dynamo import exc
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

# Their code reads only a model's attributes. transformers' layers use kernels.
_STOCK_PACKAGES = ("torch", "transformers", "kernels", "specfx")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_users(code: CodeType) -> bool:
    """By its file, since `functools.wraps` copies a function's names."""
    file = code.co_filename
    makes_a_record = code.co_name == "__init__" or code.co_names == ("_tuple_new",)
    if (file == "<string>" and makes_a_record) or file.startswith("<frozen "):
        return False
    first = file.removeprefix(_STANDARD_LIBRARY).partition(os.sep)[0].removesuffix(".py")
    if file.startswith(_STANDARD_LIBRARY) and first in sys.stdlib_module_names:
        return False
    inits = (getattr(sys.modules.get(name), "__file__", None) for name in _STOCK_PACKAGES)
    return not any(file.startswith(os.path.dirname(init) + os.sep) for init in inits if init)


def package_of(code: object) -> str:
    """Of a class or a function, by what it says of itself."""
    return str(getattr(code, "__module__", None)).partition(".")[0]


def is_stock(code: object) -> bool:
    return package_of(code) in _STOCK_PACKAGES


def stopped_while_collecting(error: Exception) -> bool:
    """Whether tracing stopped in code of the user's that makes a list of values, or adds to one."""
    if not isinstance(error, exc.Unsupported | exc.UserError):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    selves: list[Any] = [frame.f_locals.get("self") for frame, _ in frames]
    stack = {each.f_code for each in selves if issubclass(type(each), InstructionTranslatorBase)}
    lists_values = "tolist" in str(error).strip().partition("\n")[0]
    return any(lists_values or _adds_to_a_list(code) for code in stack if is_users(code))


def _adds_to_a_list(code: CodeType) -> bool:
    """To one that outlives the call. The trace has not come so far, so this reads the bytecode."""
    arguments = inspect.getargs(code).args
    own = [name for name in (*code.co_varnames, *code.co_cellvars) if name not in arguments]
    return any(
        method.opname in ("LOAD_ATTR", "LOAD_METHOD")
        and method.argval in ("append", "extend", "insert")
        and (owner.opname == "LOAD_ATTR" or _last_name(owner) not in own)
        for owner, method in pairwise(dis.get_instructions(code))
    )


def _last_name(instruction: dis.Instruction) -> object:
    """From Python 3.13, one instruction may name two variables."""
    names = instruction.argval
    return names[-1] if isinstance(names, tuple) and names else names
