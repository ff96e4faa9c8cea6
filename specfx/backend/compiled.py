"""`specfx.compile`: the backend, with dynamic token dimensions and an explicit eager fallback."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from specfx.backend import dynamo
from specfx.backend.compiler import Compiler
from specfx.backend.dynamo.exporting import export_guards
from specfx.backend.dynamo.frames import Attempt, Frames, KeepsRecompiling
from specfx.backend.dynamo.modules import call_with_own_hooks, eager_stance, has_compiled_parts
from specfx.backend.dynamo.sizes import dynamic_dims
from specfx.backend.scopes import scope, token_dims, tokens_in
from specfx.errors import ArgumentError, SpecfxError
from specfx.options import Options, parse_options, warn_of_unused
from specfx.parallel.agreement import Agreement
from specfx.parallel.replication import sharding_group
from specfx.parallel.sharding.calls import joint_call


class CompiledCall:
    """One function's compiled form.

    With `whole`, it must be one graph on every rank, and a graph break is a failure to compile.
    Marking its dynamic sizes and replaying it are then left to the caller, who also calls again
    after `KeepsRecompiling`.
    """

    def __init__(
        self, function: dynamo.Function, options: Options, owner: Any, whole: bool = False
    ) -> None:
        self._whole, self._owner = whole, owner
        self._agreement = Agreement(sharding_group(owner), all_compile=whole)
        self._compiler = Compiler(options, self._agreement, owner, whole)
        self.reporter = self._compiler.reporter
        self._untraced = _untraced(function, owner)
        self._compiled = (
            None if options.eager else Frames(function, self._compiler, whole, export_guards)
        )

    @property
    def is_traced(self) -> bool:
        return self._compiled is not None

    def take_users_code(self) -> bool:
        """Whether a graph traced from code of the user's has run since this was last asked."""
        has_run, self._compiler.has_run_users_code = self._compiler.has_run_users_code, False
        return has_run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with joint_call(None if self._whole else self._owner, args, kwargs):
            return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: Any) -> Any:
        # Each graph sets a context of its own. This one is for the code outside them.
        with self.eager_scope(partial(tokens_in, args, kwargs)):
            if (compiled := self._compiled) is None:
                return self._untraced(*args, **kwargs)
            marks = partial(dynamic_tokens, () if self._whole else (args, kwargs))
            attempt = Attempt(marks, self._goes_on_after)
            try:
                if dynamo.is_switched_off():
                    result = self._untraced(*args, **kwargs)
                else:
                    result = compiled.run(attempt, args, kwargs)
            except dynamo.TracingError as error:
                self._explain(dynamo.root_cause(error))
                raise
        # Only now, so that a bad input raises its own error and is not blamed on compiling.
        if attempt.failure:
            self._compiler.fail(dynamo.root_cause(attempt.failure))
            self._compiled = None
        elif not attempt.has_yielded:
            self.reporter.report_skipped(attempt.declined)
        return result

    def _goes_on_after(self, error: Exception) -> bool:
        """The call goes on from the frame that failed. A new one would repeat what came before."""
        cause = dynamo.root_cause(error)
        is_ours = isinstance(cause, SpecfxError | Warning | KeepsRecompiling)
        if goes_on := self._compiler.options.on_error == "eager" and not is_ours:
            self._compiler.tell_other_ranks(cause)
        return goes_on

    def _explain(self, cause: BaseException) -> None:
        """Raise the error for the user, unless it is one that comes from another compiled call."""
        if isinstance(cause, SpecfxError | Warning):
            raise cause from cause.__cause__
        if isinstance(cause, KeepsRecompiling):
            self._compiler.give_up(cause)
            self._compiled = None
            raise cause
        if self._compiler.options.on_error == "raise":
            self._compiler.tell_other_ranks(cause)
            self._compiler.fail(cause)

    def eager_scope(self, tokens: Callable[[], int]) -> AbstractContextManager[None]:
        return scope(lambda: self._compiler.contexts.of_eager_code(tokens(), self._agreement.group))


def _untraced(function: dynamo.Function, owner: Any) -> dynamo.Function:
    # A part that was compiled in place would switch Dynamo back on. The stance that prevents it
    # holds for the whole process while it lasts, so it is taken only then.
    insist = isinstance(owner, nn.Module) and has_compiled_parts(owner)

    def call(*args: Any, **kwargs: Any) -> Any:
        with eager_stance if insist else nullcontext():
            return function(*args, **kwargs)

    untraced: dynamo.Function = torch.compiler.disable(call)
    return untraced


def dynamic_tokens(arguments: Any) -> AbstractContextManager[None]:
    given = [t for t in dynamo.tensors_in(arguments) if not isinstance(t, nn.Parameter)]
    return dynamic_dims([(tensor, token_dims(tensor)) for tensor in given])


def _with_dynamic_tokens(function: dynamo.Function, options: Options) -> dynamo.Function:
    compiled = CompiledCall(function, options, owner=function)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    wrapped: dynamo.Function = call
    return wrapped


class CompiledModule(nn.Module):
    """Calls go to the compiled model. Weights, submodules and their names are the original's."""

    _original: nn.Module
    _call_impl = call_with_own_hooks

    def __init__(self, original: nn.Module, options: Options) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(original)[name] for name in shared})
        vars(self).update(_original=original, _options=options)
        vars(self)["forward"] = _with_dynamic_tokens(original, options)
        del vars(self)["training"]

    def train(self, mode: bool = True) -> "CompiledModule":
        self._original.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._original._load_from_state_dict(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must compile its own model, not share the function that runs this one.
        return CompiledModule, (self._original, self._options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A replacement `forward` wraps the compiled one; on the original it would call itself.
        if name == "forward":
            vars(self)[name] = value
        else:
            setattr(self._original, name, value)


def unwrapped(model: Any) -> Any:
    """The model inside a `specfx.compile` or `torch.compile` wrapper."""
    return dynamo.uncompiled(model._original if isinstance(model, CompiledModule) else model)


def compile(model: dynamo.Function, /, **options: Any) -> Any:
    """Compile a module or function with specfx. The model itself is not changed.

    Unlike `torch.compile(model, backend="specfx")`, this marks the token dimensions of the
    arguments dynamic, gives the model its own budget of recompiles, and supports `eager=True`.
    """
    checked, model = parse_options(options), unwrapped(model)
    warn_of_unused(checked)
    if isinstance(model, nn.Module):
        return CompiledModule(model, checked)
    if not callable(model):
        raise ArgumentError(
            f"specfx.compile takes a module or a function, not {type(model).__name__}"
        )
    return _with_dynamic_tokens(model, checked)
