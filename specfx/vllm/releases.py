"""What a release of vLLM must have for specfx. One that is untested is asked, and not refused."""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from operator import attrgetter

import torch
import vllm
from packaging.version import Version

from specfx.errors import SpecfxError
from specfx.vllm import private

OLDEST, NEWEST = (0, 32), (0, 35)  # of those that are tested

_LAYERS = "model_executor.layers"
# All that `private` imports, by module.
NAMES = {
    "compilation.backends": ("wrap_with_cudagraph_if_needed",),
    "compilation.caching": ("aot_compile_hash_factors",),
    "compilation.counter": ("compilation_counter.num_models_seen",),
    "compilation.passes.inductor_pass": ("get_pass_context",),
    "compilation.passes.vllm_inductor_pass": ("VllmInductorPass",),
    "compilation.wrapper": ("TorchCompileWithNoGuardsWrapper",),
    "config": (
        *("VllmConfig.__post_init__", "get_current_vllm_config", "CUDAGraphMode.FULL_DECODE_ONLY"),
        *("CompilationMode.DYNAMO_TRACE_ONCE", "CompilationMode.VLLM_COMPILE"),
        *("CompilationConfig.init_backend", "CompilationConfig.custom_op_log_check"),
        "VllmConfig._maybe_enable_breakable_cudagraph",
        "VllmConfig._uses_breakable_cudagraph_by_default",
    ),
    "distributed": ("get_tp_group", "model_parallel_is_initialized"),
    "distributed.parallel_state": ("GroupCoordinator._all_reduce_out_place",),
    "envs": ("VLLM_CACHE_ROOT",),
    "logger": ("init_logger",),
    f"{_LAYERS}.attention.attention": ("get_attention_context",),
    f"{_LAYERS}.fused_moe.runner.moe_runner": ("MoERunnerInterface",),
    f"{_LAYERS}.layernorm": ("RMSNorm", "GemmaRMSNorm", "LayerNorm"),
    f"{_LAYERS}.linear": ("LinearBase", "ReplicatedLinear"),
    f"{_LAYERS}.rotary_embedding.base": ("RotaryEmbeddingBase",),
    f"{_LAYERS}.utils": ("dispatch_cpu_unquantized_gemm",),
    f"{_LAYERS}.vocab_parallel_embedding": ("VocabParallelEmbedding",),
    "platforms": ("current_platform.pass_key",),
    "v1.attention.backends.cpu_attn": ("CPUAttentionBackendImpl", "_get_attn_isa"),
    "v1.worker.worker_base": ("WorkerBase",),
}
# Attributes of instances, by the module that uses them. To set one that is gone raises nothing.
ATTRIBUTES = {
    "compilation.decorators": ("_compile_tag", "do_not_compile", "save_aot_compiled_function"),
    "config.compilation": (
        *("inductor_passes", "ir_enable_torch_wrap", "compile_ranges_endpoints"),
        *("splitting_ops", "traced_files", "static_forward_context", "_attention_ops"),
    ),
    "distributed.parallel_state": ("use_custom_op_call", "unique_name"),
    f"{_LAYERS}.utils": ("cpu_linear",),
}
# The rules take these ops' arguments by their places.
_NORM = "weight", "epsilon", "variance_size"
_ROTARY = "head_size", "cos_sin_cache", "is_neox"
SCHEMAS = {
    "vllm_ir.rotary_embedding.default": ("positions", "query", "key", *_ROTARY),
    "vllm_ir.rotary_embedding_query_only.default": ("positions", "query", *_ROTARY),
    "vllm_ir.rms_norm.default": ("x", *_NORM),
    "vllm_ir.fused_add_rms_norm.default": ("x", "x_residual", *_NORM),
    "vllm_ir.fused_add_rms_norm.maybe_inplace": ("x", "x_residual", *_NORM),
    "vllm.all_reduce.default": ("tensor", "group_name"),
}


def require_hooks() -> None:
    """A tested release is not asked, which would import all its layers into the front end."""
    if OLDEST <= Version(vllm.__version__).release[:2] <= NEWEST:
        return
    tested = " to ".join(".".join(map(str, each)) for each in (OLDEST, NEWEST))
    if lacking := [*missing()]:
        raise SpecfxError(
            f"vLLM {vllm.__version__} lacks what specfx needs: {'; '.join(lacking)}. Install one "
            f"of vLLM {tested}, or take specfx out of the compilation config"
        )
    private.log(f"specfx is tested with vLLM {tested}; {vllm.__version__} has all that it needs")


def missing() -> Iterator[str]:
    for module, names in NAMES.items():
        yield from (f"vllm.{module}.{name}" for name in names if _find(f"{module}:{name}") is None)
    for module, names in ATTRIBUTES.items():
        found = _find(module)
        words = set(re.findall(r"\w+", inspect.getsource(found))) if inspect.ismodule(found) else ()
        yield from (f"the attribute {name} in vllm.{module}" for name in names if name not in words)
    for op, names in SCHEMAS.items():  # which those imports have defined
        if _arguments_of(op) != names:
            yield f"the op {op}({', '.join(names)})"


def _find(name: str) -> object:
    try:
        return pkgutil.resolve_name(f"vllm.{name}")
    except (ImportError, AttributeError):
        return None


def _arguments_of(op: str) -> tuple[str, ...] | None:
    try:
        return tuple(formal.name for formal in attrgetter(op)(torch.ops)._schema.arguments)
    except AttributeError:
        return None
