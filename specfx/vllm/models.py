"""One of the models in a vLLM worker: its role, its options, and what is known of its weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any

import torch
from torch import nn

from specfx.backend.compiler import Compiler
from specfx.backend.host import Host
from specfx.backend.origins import argument_names
from specfx.backend.scopes import scope, tokens_in
from specfx.errors import SpecfxError
from specfx.ir.layouts import REPLICATED, VARYING, Layout
from specfx.ir.report import Declined, PassRecord
from specfx.parallel.agreement import Agreement
from specfx.vllm import collectives, private, settings, worker_reports
from specfx.vllm.ranges import Ranges

_OPAQUE_EXPERTS = "vLLM's MoE layer is opaque, and moves tokens itself; see its all2all_backend"
_OWN_SP = Declined("sequence parallel", "the engine's own is on; turn that off to have specfx's")


class ServedModel:
    """Nothing is taken from its config, since a head is given its target's."""

    def __init__(self, model: Any, config: Any) -> None:
        self.module, self.config, self.group = model, config, collectives.adopt_group()
        role = "draft" if private.is_drafter(model) else "target"
        options = settings.parse(settings.given_in(config.compilation_config))[role]
        self._record = PassRecord("vLLM")
        if options.moe is None:
            options = replace(options, moe=private.has_experts(model))
        if options.moe and options.moe_comm != "auto":
            self._record.decline_loudly(Declined(f"moe_comm={options.moe_comm!r}", _OPAQUE_EXPERTS))
        if options.sequence_parallel and private.has_own_sequence_parallelism(config):
            self._record.decline_loudly(_OWN_SP)
            options = replace(options, sequence_parallel=False)
        self.options = replace(options, moe_comm="auto")
        self._formals = argument_names(model)
        is_asked_eager = getattr(config.speculative_config, "enforce_eager", False)
        self.is_compiled = not (options.eager or (role == "draft" and is_asked_eager))

    def note_declines(self, record: PassRecord) -> None:
        record.declined += self._record.declined
        record.warnings += self._record.warnings

    def compiler(self, host: Host | None = None) -> Compiler:
        return Compiler(self.options, Agreement(self.group), host=host)

    @cached_property
    def ranges(self) -> Ranges:
        """With the passes alone."""
        return Ranges(self.module, self.config, self.compiler(), self.group)

    def tokens_in(self, args: Any, kwargs: Any) -> int:
        """A model may be given no ids, and several rows of positions."""
        positions = (dict(zip(self._formals, args, strict=False)) | kwargs).get("positions")
        return tokens_in(args, kwargs) if positions is None else int(positions.shape[-1])

    def run_eagerly(self) -> None:
        private.never_compile(self.module)
        compiler, forward = self.compiler(), self.module.forward
        report = compiler.reporter.publish(compiler.reporter.blank("eager"), [])

        @wraps(forward)
        def in_context(*args: Any, **kwargs: Any) -> Any:
            context = compiler.contexts.of_eager_code(self.tokens_in(args, kwargs), self.group)
            report.note_call(context)
            with scope(lambda: context):
                return forward(*args, **kwargs)

        self.module.forward = in_context


def adopt(model: Any, config: Any) -> ServedModel:
    worker_reports.offer()
    served = vars(model)["_specfx_served"] = ServedModel(model, config)
    if not served.is_compiled:
        served.run_eagerly()
    elif settings.selects_backend(config.compilation_config):
        if private.platform().is_cpu():
            _keep_weights_plain(model)
    else:
        vars(model)["_specfx_ranges"] = served.ranges
        private.around_calls(model, _call_in_context)
        if private.is_ascend():  # it would run the pass again, on a graph without its layers' paths
            private.never_store(model)
    return served


def _call_in_context(call: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or "_specfx_ranges" not in vars(model):
        return call(model, *args, **kwargs)
    tokens = model._specfx_served.tokens_in(args, kwargs)
    return model._specfx_ranges.call(partial(call, model, *args, **kwargs), tokens)


def being_compiled() -> ServedModel:
    if (model := private.model_being_compiled()) is None:
        raise SpecfxError("this is for vLLM's compilation config; use backend='specfx' elsewhere")
    served: ServedModel | None = vars(model).get("_specfx_served")
    return served or settings.refuse_without_plugin()


def layout_in(module: nn.Module) -> Layout | None:
    """Of the weights that a layer holds."""
    return {True: REPLICATED, False: VARYING, None: None}[private.holds_whole_weights(module)]


def _keep_weights_plain(model: nn.Module) -> None:
    """Our kernels read a weight where it lies."""
    for module in model.modules():
        vars(module)["_specfx_keeps_weight"] = True
    private.around_cpu_linear_setup(_set_up_linear)


def _set_up_linear(repack: Callable[..., None], layer: Any, remove_weight: bool) -> None:
    # An embedding that is also the head keeps its weight anyway, and runs outside the graph.
    if remove_weight and layer.weight.ndim == 2 and vars(layer).get("_specfx_keeps_weight"):
        private.keep_plain_linear(layer)
    else:
        repack(layer, remove_weight)
