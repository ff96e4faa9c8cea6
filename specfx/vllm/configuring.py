"""Complete a config that selects specfx, and say where vLLM would then ignore it."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from specfx.errors import ArgumentError, SpecfxWarning
from specfx.options import Options
from specfx.vllm import private, settings
from specfx.vllm.inductor_pass import SequenceParallelPass

_NOT_INVARIANT = (
    "specfx's Triton kernels split a sum by the size of the batch; unset VLLM_BATCH_INVARIANT, or "
    "take specfx out of the compilation config"
)


@contextmanager
def around_defaults(config: Any) -> Iterator[None]:
    """vLLM fills its own in meanwhile. It does that again for a drafter's copy of the config."""
    compilation = config.compilation_config
    chose_ops = bool({"all", "none"} & set(compilation.custom_ops))
    _prepare(config)
    asked_mode = compilation.mode
    yield
    if compilation.mode == private.modes().NONE and not chose_ops:  # so it keeps its own kernels
        compilation.custom_ops = ["all" if op == "none" else op for op in compilation.custom_ops]
    if settings.selects_backend(compilation) and compilation.mode != private.modes().NONE:
        _keep_fused_quantisers(config)
    if remedy := _remedy(config, asked_mode):
        warnings.warn(f"specfx is selected, but vLLM will not run it: {remedy}", SpecfxWarning, 2)


def _prepare(config: Any) -> None:
    compilation = config.compilation_config
    given = settings.given_in(compilation)
    options = settings.parse(given)
    if config.speculative_config is not None and options["draft"].eager:
        config.speculative_config.enforce_eager = True  # which keeps it out of CUDA graphs too
    if settings.selects_backend(compilation) and settings.selects_passes(compilation):
        raise ArgumentError("specfx is both the backend and in inductor_passes; keep one")
    if settings.selects_backend(compilation) and not private.is_ascend():
        _prepare_backend(config)
    else:
        _prepare_passes(config, given, list(options.values()))


def _prepare_backend(config: Any) -> None:
    compilation, modes = config.compilation_config, private.modes()
    compilation.backend = settings.BACKEND_NAME
    if os.environ.get("VLLM_BATCH_INVARIANT") == "1" and not private.platform().is_cpu():
        raise ArgumentError(_NOT_INVARIANT)
    if compilation.mode is None:  # only in mode 3 does vLLM allow piecewise CUDA graphs
        has_graphs = private.platform().support_static_graph_mode()
        compilation.mode = modes.VLLM_COMPILE if has_graphs else modes.DYNAMO_TRACE_ONCE
    compilation.use_inductor_graph_partition = False
    private.around_choice_of_breakable_graphs(_go_on_compiling)
    if compilation.mode == modes.STOCK_TORCH_COMPILE:
        raise ArgumentError('vLLM would never call specfx in mode 1; set "mode": 2')
    # So that the graph shows the norms, rotations and activations for which there are kernels.
    if not {"all", "none"} & set(compilation.custom_ops):
        compilation.custom_ops.append("none")
    if compilation.ir_enable_torch_wrap is None:
        compilation.ir_enable_torch_wrap = True


def _go_on_compiling(choose: Callable[..., bool], config: Any) -> bool:
    """Breakable CUDA graphs end inside the attention ops, which a lowered graph still calls."""
    compilation, modes = config.compilation_config, private.modes()
    is_asked = settings.selects_backend(compilation) and compilation.mode != modes.NONE
    has_them = choose(config)
    if has_them and is_asked and not private.is_meant_to_run_uncompiled(config):
        compilation.mode = modes.DYNAMO_TRACE_ONCE
    return has_them


def _keep_fused_quantisers(config: Any) -> None:
    """Spelled out for Inductor to fuse, rounding activations to FP8 would be ten calls of ATen."""
    chosen = config.compilation_config.custom_ops
    if config.quant_config is not None and not {"+quant_fp8", "-quant_fp8"} & set(chosen):
        chosen.append("+quant_fp8")


def _prepare_passes(config: Any, given: Any, options: list[Options]) -> None:
    compilation = config.compilation_config
    if private.is_ascend():
        _prepare_ascend(config, options)
    for key, each in list(compilation.inductor_passes.items()):
        if each == settings.PASS_NAME:
            del compilation.inductor_passes[key], compilation.inductor_compile_config[key]
    key = private.platform().pass_key
    if not isinstance(compilation.inductor_compile_config.get(key), SequenceParallelPass | None):
        raise ArgumentError(f"specfx's pass needs {key}, which another pass has taken")
    compilation.inductor_compile_config.pop(settings.KEY, None)
    own = SequenceParallelPass(config, given)
    compilation.inductor_passes[key] = compilation.inductor_compile_config[key] = own

    if config.parallel_config.tensor_parallel_size > 1:  # a graph for each side of a threshold
        thresholds = {each.sp_threshold or 0 for each in options if each.sequence_parallel}
        ends = {
            *(compilation.compile_ranges_endpoints or ()),
            *(max(n - 1, 2) for n in thresholds if n > 1),  # vLLM ends no range at 1
        }
        compilation.compile_ranges_endpoints = sorted(ends) or None


def _prepare_ascend(config: Any, options: list[Options]) -> None:
    """Its defaults would skip the pass, and cut the graph into pieces that no shard can cross."""
    compilation = config.compilation_config
    if settings.selects_backend(compilation):  # it compiles with no other than its own
        compilation.backend = private.platform().get_compile_backend()
        if compilation.mode == private.modes().DYNAMO_TRACE_ONCE:
            compilation.mode = None
    compilation.use_inductor_graph_partition = False  # it has no Inductor
    is_wanted = any(each.sequence_parallel for each in options)
    if is_wanted and config.parallel_config.tensor_parallel_size > 1:
        private.prefer_pass_manager(config)
        if compilation.cudagraph_mode is None and config.optimization_level > 0:
            compilation.cudagraph_mode = private.graph_modes().FULL_DECODE_ONLY


def _remedy(config: Any, asked_mode: Any) -> str | None:
    compilation, modes = config.compilation_config, private.modes()
    if compilation.mode in (modes.NONE, modes.STOCK_TORCH_COMPILE):
        mode = 2 if settings.selects_backend(compilation) else 3
        remedies = list(private.reasons_not_to_compile(config))
        is_asked = asked_mode is not None and asked_mode >= mode
        if not is_asked and (asked_mode is not None or config.optimization_level == 0):
            remedies.append(f'set "mode": {mode}')
        return "; ".join(remedies) or "vLLM has turned compiling off, and its log says why"
    if settings.selects_backend(compilation):
        return None
    if private.skips_pass_manager(config):
        return 'set "enable_npugraph_ex": false in additional_config\'s "ascend_compilation_config"'
    if compilation.backend != "inductor" and not private.is_ascend():
        return f'its pass needs "backend": "inductor", not "{compilation.backend}"'
    return None
