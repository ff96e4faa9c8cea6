"""`specfx.compile`: the backend, with dynamic token dimensions and an explicit eager fallback."""

from typing import Any

import torch
from torch import Tensor, nn

from specfx import dynamo
from specfx.backend import Compiler
from specfx.ir.errors import ArgumentError, SpecfxError
from specfx.ir.report import Declined
from specfx.options import Options, parse_options


class CompiledCall:
    """One function's compiled form. With `whole`, a graph break counts as a failure to compile."""

    def __init__(self, function: dynamo.Function, options: Options, whole: bool = False) -> None:
        self._compiler = Compiler(options)
        self._eager: dynamo.Function = torch.compiler.disable(_plain(function))
        self._compiled = (
            None if options.eager else dynamo.compile_apart(function, self._compiler, whole)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is None:
            return self._eager(*args, **kwargs)
        try:
            result = self._compiled(*args, **kwargs)
        except dynamo.TracingError as error:
            cause = dynamo.root_cause(error)
            if isinstance(cause, SpecfxError | Warning):
                raise cause from cause.__cause__
            if self._compiler.options.on_error == "eager":
                # First, so that a bad input raises its own error and is not blamed on compiling.
                result = self._eager(*args, **kwargs)
            self._compiler.fail(cause)
            self._compiled = None
        if not self._compiler.num_reports:
            reason = (
                "Dynamo captured no graph, so it runs eagerly (TORCH_LOGS=graph_breaks says why)"
            )
            self._compiler.report_eager(Declined("tracing", reason))
        return result


def _plain(function: dynamo.Function) -> dynamo.Function:
    # Given a module, torch.compiler.disable would wrap it in one of its own.
    return lambda *args, **kwargs: function(*args, **kwargs)


def _token_dims(tensor: Tensor) -> range:
    """Ids, positions and masks hold one number per token; activations hold a row of features."""
    return range(tensor.ndim - 1 if tensor.is_floating_point() else tensor.ndim)


def _with_dynamic_tokens(function: dynamo.Function, options: Options) -> dynamo.Function:
    compiled = CompiledCall(function, options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(*args: Any, **kwargs: Any) -> Any:
        given = [] if options.eager else dynamo.tensors_in((args, kwargs))
        marks = [(t, _token_dims(t)) for t in given if not isinstance(t, nn.Parameter)]
        with dynamo.dynamic_dims(marks):
            return compiled(*args, **kwargs)

    wrapped: dynamo.Function = call
    return wrapped


class CompiledModule(nn.Module):
    """Calls go to the compiled model. Other attributes are the original's, which is `module`."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self._call = _with_dynamic_tokens(module, options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "module" else getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("module", "training", "_call"):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)


def unwrapped(model: Any) -> Any:
    """The model inside a `specfx.compile` or `torch.compile` wrapper."""
    return dynamo.uncompiled(model.module if isinstance(model, CompiledModule) else model)


def compile(model: dynamo.Function, /, **options: Any) -> Any:
    """Compile a module or function with specfx. The model itself is not changed.

    Unlike `torch.compile(model, backend="specfx")`, this marks the token dimensions of the
    arguments dynamic, gives the model its own budget of recompiles, and supports `eager=True`.
    """
    checked, model = parse_options(options), unwrapped(model)
    if isinstance(model, nn.Module):
        return CompiledModule(model, checked)
    if not callable(model):
        raise ArgumentError(
            f"specfx.compile takes a module or a function, not {type(model).__name__}"
        )
    return _with_dynamic_tokens(model, checked)
