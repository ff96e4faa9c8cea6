"""vLLM's own layers, config and compile wrapper on two real ranks, with no engine around them."""

import multiprocessing
import tempfile
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from vllm import EngineArgs
from vllm import ir as vllm_ir
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    LinearBase,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms.cpu import CpuPlatform

import specfx

WIDTH = 32
SUMS_AS_OPS = mock.patch.object(CpuPlatform, "use_custom_op_collectives", return_value=True)


def keeping_mode_3(original=CpuPlatform.check_and_update_config):
    """vLLM's own pipeline, which its CPU platform would exchange for plain Inductor."""

    def update(config):
        config.compilation_config.mode = CompilationMode.DYNAMO_TRACE_ONCE
        original(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.compile_sizes = []

    return mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(update))


def keeping_the_graphs(original=CpuPlatform.check_and_update_config):
    def update(config):
        compilation = config.compilation_config
        mode, sizes = compilation.mode, compilation.cudagraph_capture_sizes
        compilation.mode = CompilationMode.DYNAMO_TRACE_ONCE
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            original(config)
        compilation.mode, compilation.cudagraph_capture_sizes = mode, sizes

    return mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(update))


AS_ON_A_GPU = (
    keeping_the_graphs(),
    mock.patch.object(CpuPlatform, "support_static_graph_mode", return_value=True),
)
# That pass looks up kernels that only a GPU's build has.
OWN_PIPELINE = keeping_mode_3(), mock.patch.object(FixFunctionalizationPass, "__call__")


def config_of(folder, compilation, **settings):
    settings = {"skip_tokenizer_init": True, "dtype": "float32", "max_model_len": 64, **settings}
    arguments = EngineArgs(folder, compilation_config=compilation, **settings)
    # Later releases ask for triton-cpu here, which only their model runner uses.
    update = mock.patch("vllm.triton_utils.HAS_TRITON", True)(CpuPlatform.check_and_update_config)
    with mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(update)):
        return arguments.create_engine_config()


def cache_key(folder, compilation):
    return str(aot_compile_hash_factors(config_of(folder, compilation)))


@support_torch_compile
class Mlps(torch.nn.Module):
    def __init__(self, *, vllm_config, norm=RMSNorm, after=None):
        super().__init__()
        self.up = MergedColumnParallelLinear(WIDTH, [WIDTH] * 2, bias=False, return_bias=False)
        self.down = RowParallelLinear(WIDTH, WIDTH, return_bias=False)  # only rank 0 adds its bias
        self.gate, self.norm, self.after = SiluAndMul(), norm(WIDTH), after

    def forward(self, x: torch.Tensor):
        residual = x
        for _ in range(2):
            x, residual = self.norm(self.down(self.gate(self.up(x))), residual)
        return self.after(x) if self.after else x


@support_torch_compile
class Rotations(torch.nn.Module):
    """Two layers of two query heads and one key head, of which half the features turn."""

    def __init__(self, *, vllm_config, is_neox):
        super().__init__()
        self.rotary = RotaryEmbedding(8, 4, 64, 100.0, is_neox, torch.float32)

    def forward(self, x: torch.Tensor, positions: torch.Tensor):
        for _ in range(2):
            query, key, value = x.split([16, 8, 8], -1)
            query, key = self.rotary(positions, query, key)
            x = torch.cat([query, self.rotary(positions, value)[0], key], -1)
        return x


@support_torch_compile
class Fp8(torch.nn.Module):
    def __init__(self, *, vllm_config):
        super().__init__()
        self.norm, self.quantise = RMSNorm(WIDTH), QuantFP8(False, GroupShape.PER_TOKEN)

    def forward(self, x: torch.Tensor):
        codes, scales = self.quantise(self.norm(x))
        return codes.float() * scales


@support_torch_compile
class Halves(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return x[:, : WIDTH // 2], x * 2


@contextmanager
def gpus_quantiser():
    """The layer takes a GPU's path, to a stand-in with the schema of that kernel."""

    def quantise(result, x, scale, _bound):
        scale.copy_(x.abs().amax(-1, keepdim=True) / 448)
        result.copy_(x / scale)

    name = "dynamic_per_token_scaled_fp8_quant"
    with (
        torch.library._scoped_library("_C", "FRAGMENT") as library,
        mock.patch.object(QuantFP8, "forward_cpu", QuantFP8.forward_cuda),
    ):
        library.define(
            f"{name}(Tensor! result, Tensor input, Tensor! scale, Tensor? scale_ub) -> ()"
        )
        library.impl(name, quantise, "CPU")
        yield


def compare_at_several_counts(model, config):
    with set_forward_context(None, config):
        for count in (8, 1, 2, 3, 5, WIDTH):
            torch.manual_seed(count)
            x = torch.randn(count, WIDTH)
            rest = [torch.randint(64, (count,))] * isinstance(model, Rotations)
            ours, theirs = model(x.clone(), *rest), model.forward(x, *rest)
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def _check(rank, store, folder, compilation, settings, parts):
    calls = parts.pop("calls", compare_at_several_counts)
    config = config_of(folder, compilation, tensor_parallel_size=2, **settings)
    config.parallel_config.rank = rank  # as a worker does; each rank has its own cache
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(2, rank, f"file://{store}", rank, "gloo")
        initialize_model_parallel(2)
        model = parts.pop("kind", Mlps)(vllm_config=config, **parts)
        for name, weight in model.named_parameters():
            torch.manual_seed(0 if "norm" in name else rank)
            weight.normal_(std=0.3)
        for layer in (each for each in model.modules() if isinstance(each, LinearBase)):
            layer.quant_method.process_weights_after_loading(layer)
    wrapping = config.compilation_config.ir_enable_torch_wrap
    with torch.inference_mode(), vllm_ir.enable_torch_wrap(wrapping):
        calls(model, config)
    dist.barrier()


def _on_rank(results, contexts, *arguments):
    try:
        with ExitStack() as stack, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", specfx.SpecfxWarning)
            for context in contexts:
                stack.enter_context(context)
            _check(*arguments)
        ours = [str(each.message) for each in caught if each.category is specfx.SpecfxWarning]
        results.put((specfx.reports(), ours))
    except BaseException:
        results.put(traceback.format_exc())


def compile_on_two(folder, compilation, contexts=(), parts=None, **settings):
    """Checks the values at several token counts. Gives one rank's reports and warnings."""
    forking = multiprocessing.get_context("fork")
    results = forking.Queue()
    with tempfile.TemporaryDirectory() as scratch:
        rest = f"{scratch}/store", folder, compilation, settings, parts or {}
        ranks = [
            forking.Process(target=_on_rank, args=(results, contexts, r, *rest)) for r in (0, 1)
        ]
        for rank in ranks:
            rank.start()
        try:
            for _ in ranks:
                if isinstance(result := results.get(timeout=300), str):
                    pytest.fail(result, False)
        finally:
            for rank in ranks:
                rank.kill()
    return result
