"""Every use of vLLM's private names, and of vllm-ascend's. `releases` lists vLLM's."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import nn

from specfx.vllm import settings

# vllm-ascend cuts the graph for every piecewise mode, whatever `splitting_ops` it was given.
UNCUT_ON_ASCEND = '"cudagraph_mode": "FULL_DECODE_ONLY"'

_CPU_BLOCK = 32  # a CPU's blocks are multiples of this, and all of those get one layout
_PLAIN_PAGES = ("vec", "vec16")  # the layouts of a CPU's cache that `paged_attention` reads
_DRAFT_TAGS = ("_head", "draft_model", "candidate_selector", "extract_hidden_states")


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around(original, *arguments)` runs in the method's place."""
    original = getattr(owner, name)
    if getattr(original, "specfx_wrapper", None) is None:

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        vars(wrapper)["specfx_wrapper"] = around
        setattr(owner, name, wrapper)


def around_config(hook: Callable[..., None]) -> None:
    from vllm.config import VllmConfig

    _wrap(VllmConfig, "__post_init__", hook)


def around_choice_of_breakable_graphs(hook: Callable[..., bool]) -> None:
    """With those, it turns compiling off."""
    from vllm.config import VllmConfig

    _wrap(VllmConfig, "_maybe_enable_breakable_cudagraph", hook)


def around_choice_of_backend(hook: Callable[..., Any]) -> None:
    """In mode 3 it gives vLLM's own pipeline, whichever backend is named."""
    from vllm.config import CompilationConfig

    _wrap(CompilationConfig, "init_backend", hook)


def around_check_of_new_model(hook: Callable[..., None]) -> None:
    """It is a method of the compilation config, and runs once a model's layers are made."""
    from vllm.config import CompilationConfig

    _wrap(CompilationConfig, "custom_op_log_check", hook)


def has_a_compilable_model() -> bool:
    from vllm.compilation.counter import compilation_counter

    return bool(compilation_counter.num_models_seen)


def _compiled_class() -> Any:
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

    return TorchCompileWithNoGuardsWrapper


def around_compile_setup(hook: Callable[..., None]) -> None:
    """It runs for each model that vLLM means to compile, once its layers are made."""
    _wrap(_compiled_class(), "__init__", hook)


def around_calls(model: Any, hook: Callable[..., Any]) -> None:
    """Of all models of its class. Dynamo traces `forward`, so that cannot be wrapped."""
    _wrap(type(model), "__call__", hook)


def around_cpu_linear_setup(hook: Callable[..., None]) -> None:
    """It repacks a layer's weight for oneDNN or AMX, and frees the original."""
    from vllm.model_executor.layers import utils

    _wrap(utils, "dispatch_cpu_unquantized_gemm", hook)


def keep_plain_linear(layer: Any) -> None:
    layer.cpu_linear = torch.nn.functional.linear


def add_worker_method(name: str, method: Callable[..., Any]) -> None:
    from vllm.v1.worker.worker_base import WorkerBase

    setattr(WorkerBase, name, method)


def log(message: str) -> None:
    from vllm.logger import init_logger

    init_logger("vllm.specfx").info_once("%s", message)


def config_getter() -> Any:
    from vllm.config import get_current_vllm_config

    return get_current_vllm_config


def model_being_compiled() -> Any:
    """vLLM hands a backend or a pass nothing but the graph, and its globals name the target."""
    frame, kind = inspect.currentframe(), _compiled_class()
    while frame and not ("self" in frame.f_code.co_varnames[:1] and _is_own(frame, kind)):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _is_own(frame: Any, kind: Any) -> bool:
    return isinstance(frame.f_locals.get("self"), kind)


def is_drafter(model: Any) -> bool:
    """By its tag, or else by its config, since a model may give its parts tags of their own."""
    own, drafting = model.vllm_config.model_config, model.vllm_config.speculative_config
    return bool(model._compile_tag.endswith(_DRAFT_TAGS)) or (
        drafting is not None
        and own is drafting.draft_model_config
        and own is not drafting.target_model_config  # as for n-grams
    )


def never_compile(model: Any) -> None:
    model.do_not_compile = True


def never_store(model: Any) -> None:
    model.save_aot_compiled_function = lambda: None


def has_experts(model: nn.Module) -> bool:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunnerInterface

    return any(isinstance(module, MoERunnerInterface) for module in model.modules())


def holds_whole_weights(module: nn.Module) -> bool | None:
    """Whether every rank has the same, by vLLM's plan. None for a layer that the plan lacks."""
    from vllm.model_executor.layers import layernorm, linear, vocab_parallel_embedding
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

    norms = layernorm.RMSNorm, layernorm.GemmaRMSNorm, layernorm.LayerNorm, nn.LayerNorm, nn.RMSNorm
    if isinstance(module, (*norms, linear.ReplicatedLinear, RotaryEmbeddingBase)):
        return True
    if isinstance(module, linear.LinearBase | vocab_parallel_embedding.VocabParallelEmbedding):
        return bool(module.tp_size == 1)
    return None


def layer_named(operand: Any, config: Any) -> Any:
    """An op takes the name as a string, or as an object that is an input of the graph."""
    name = getattr(getattr(operand, "real_obj", operand), "value", operand)
    return config.compilation_config.static_forward_context[name]


def attention_context(name: str) -> tuple[Any, Any, Any, Any]:
    """This step's metadata for a layer, the layer, its cache, and the slots to write."""
    from vllm.model_executor.layers.attention.attention import get_attention_context

    context: tuple[Any, Any, Any, Any] = get_attention_context(name)
    return context


def why_own_attention(layer: Any, config: Any) -> str | None:
    """Why a layer on a CPU does something else than `paged_attention`."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl, _get_attn_isa

    impl = layer.impl
    if type(impl) is not CPUAttentionBackendImpl or impl.attn_type != "decoder":
        return f"it is {type(impl).__name__}'s {layer.attn_type} attention"
    if config.kv_transfer_config is not None:
        return "a KV connector acts at each layer"
    if layer.kv_cache_torch_dtype != layer.dtype:
        return f"the cache is {layer.kv_cache_dtype}"
    if impl.alibi_slopes is not None:
        return "it has ALiBi"
    isa = _get_attn_isa(layer.dtype, _CPU_BLOCK, layer.head_size)
    return None if isa in _PLAIN_PAGES else f"it lays the cache out for {isa}"


def tensor_parallel_group() -> Any:
    from vllm.distributed import get_tp_group

    return get_tp_group()


def tensor_parallel_name() -> str | None:
    """None outside a worker."""
    from vllm.distributed import model_parallel_is_initialized

    return (
        tensor_parallel_group().device_group.group_name if model_parallel_is_initialized() else None
    )


def spell_sums_as_ops(group: Any) -> None:
    """A CPU's shared-memory all-reduce would be traced as a write that names no group."""
    if (
        getattr(group.device_communicator, "dist_module", torch.distributed)
        is not torch.distributed
    ):
        group.use_custom_op_call = True
    if group.use_custom_op_call and platform().is_cpu():
        # The op promises a new tensor, so Inductor reuses the operand's memory.
        in_place = type(group)._all_reduce_out_place
        group._all_reduce_out_place = lambda partial: in_place(group, partial.clone())


def sums_in_place(group: Any) -> bool:
    """Once `spell_sums_as_ops` has run, which makes the op copy its operand."""
    return platform().is_cpu() and not group.use_custom_op_call


def platform() -> Any:
    from vllm.platforms import current_platform

    return current_platform


def own_device() -> torch.device:
    """The one that this worker runs on."""
    device: torch.device = torch.empty(0, device=platform().device_type).device
    return device


def is_ascend() -> bool:
    return bool(platform().device_type == "npu")


def has_own_sequence_parallelism(config: Any) -> bool:
    if is_ascend():
        from vllm_ascend.utils import enable_sp

        return bool(enable_sp(config))
    return bool(config.parallel_config.use_sequence_parallel_moe)


def skips_pass_manager(config: Any) -> bool:
    """vllm-ascend's default compiler does."""
    own = config.additional_config.get("ascend_compilation_config", {}) if is_ascend() else None
    return own is not None and bool(own.get("enable_npugraph_ex", True))


def prefer_pass_manager(config: Any) -> None:
    """Of vllm-ascend's two compilers, unless the user has chosen. Their dict stays as it is."""
    name, given = "ascend_compilation_config", config.additional_config
    own = {"enable_npugraph_ex": False, **given.get(name, {})}
    config.additional_config = {**given, name: own}


def pass_base() -> Any:
    """vllm-ascend's pass manager takes no other."""
    from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass

    return VllmInductorPass


def tokens_compiled(config: Any) -> range:
    """Those that the graph in the pass serves. In mode 2 there is one graph for all."""
    from vllm.compilation.passes.inductor_pass import get_pass_context

    if config.compilation_config.mode != modes().VLLM_COMPILE:
        return range(1, sys.maxsize)
    own = get_pass_context().compile_range
    return range(own.start, own.end + 1)


def cache_folder() -> Path:
    from vllm import envs

    return Path(envs.VLLM_CACHE_ROOT, "torch_compile_cache")


def cache_key(model: Any, config: Any) -> str:
    """It differs wherever the key of one rank's compiled model does."""
    from vllm.compilation.caching import aot_compile_hash_factors

    ranks = config.parallel_config.rank, config.parallel_config.data_parallel_index
    return repr((aot_compile_hash_factors(config), type(model), model._compile_tag, ranks))


def modes() -> Any:
    from vllm.config import CompilationMode

    return CompilationMode


def graph_modes() -> Any:
    from vllm.config import CUDAGraphMode

    return CUDAGraphMode


def attention_ops(config: Any) -> Sequence[str]:
    """Those that find their state through the forward context."""
    compilation = config.compilation_config
    return [*compilation._attention_ops, *(compilation.splitting_ops or ())]


def ops_outside_graphs(config: Any) -> Sequence[str]:
    """Those at which piecewise CUDA graphs end, if the config has such."""
    compilation = config.compilation_config
    is_cut = compilation.mode == modes().VLLM_COMPILE
    has_pieces = is_cut and compilation.cudagraph_mode.has_piecewise_cudagraphs()
    return compilation.splitting_ops if has_pieces else ()


def as_piecewise_graph(piece: Any, config: Any, is_first: bool, is_last: bool) -> Any:
    from vllm.compilation.backends import wrap_with_cudagraph_if_needed

    compilation = config.compilation_config
    return wrap_with_cudagraph_if_needed(piece, config, compilation, is_first, is_last)


def is_meant_to_run_uncompiled(config: Any) -> bool:
    """vLLM gives such models breakable CUDA graphs by default, and does not test them otherwise."""
    return bool(config._uses_breakable_cudagraph_by_default())


def has_traced_a_break(config: Any) -> bool:
    """A break inside a custom op is not traced, and so still happens."""
    files = map(os.path.basename, config.compilation_config.traced_files)
    return _has_breakable_graphs(config) and "breakable_cudagraph.py" in files


def reasons_not_to_compile(config: Any) -> Iterator[str]:
    """What to change, for each setting under which vLLM turns compiling off."""
    if config.model_config is not None and config.model_config.enforce_eager:
        yield "unset enforce_eager (for the drafter alone, set it in speculative_config)"
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        yield "unset TORCH_COMPILE_DISABLE"
    if config.lora_config is not None and platform().is_cpu():
        yield "turn LoRA off, which a CPU runs eagerly"
    is_backend = settings.selects_backend(config.compilation_config)
    if _has_breakable_graphs(config) and (is_meant_to_run_uncompiled(config) or not is_backend):
        yield "set VLLM_USE_BREAKABLE_CUDAGRAPH=0, if the model supports torch.compile"
    elif is_ascend() and config.compilation_config.cudagraph_mode == graph_modes().NONE:
        yield f"set {UNCUT_ON_ASCEND}, since vllm-ascend does not compile without NPU graphs"


def _has_breakable_graphs(config: Any) -> bool:
    """Where they are a model's default, 0.32 sets the variable, and 0.35 only this field."""
    is_chosen = getattr(config.compilation_config, "use_breakable_cudagraph", False)
    return bool(is_chosen) or os.environ.get("VLLM_USE_BREAKABLE_CUDAGRAPH") == "1"
