"""Count a step's launches and host waits with no GPU: the Triton lowering's, and Inductor's.

Ours come from the lowered graph, whose launchers run on meta tensors as if for an H100.
Inductor's are the kernels and library calls that its scheduler leaves under Triton's rules of
fusion. The step is transformers' own, with a static cache.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import torch
import transformers
import triton
from torch._inductor import config, scheduler
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.gpu.models import DRAFTS, MODELS, config_of
from specfx.cli.bench.steps import our_step, their_cache
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.graph import copy_of
from specfx.lowering.triton import kernels, launching
from specfx.lowering.triton.inductor import Fused
from specfx.options import Options

H100 = launching.Chip(132, 232_448, True)
CONTEXT = 1024
WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
PAIRS = {"Llama-3-8B": "Llama-3.2-1B", "Qwen3-30B-A3B/4": "Qwen3-0.6B/4"}


class Counting(TorchDispatchMode):
    """Goes inside specfx's ops, where a launcher may call ATen too."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "specfx":
            with self:
                return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        if not (op.is_view or "empty" in op.__name__ or "view" in op.__name__):
            self.counts["launches"] += 1
            self.counts["waits"] += op is not torch.ops.aten.index.Tensor and bool(
                WAITING & {*op.tags}
            )
        return op(*args, **kwargs or {})


@contextmanager
def counted_launches():
    counts = Counter(launches=0, waits=0)

    def launcher(*_):
        return lambda *_, **__: counts.update(["launches"])

    def fused(segment, tensors, numbers):
        with _disable_current_modes():
            on_a_cpu = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in tensors]
            graph = copy_of(segment.graph)
            for node in (node for node in graph.nodes if "device" in node.kwargs):
                node.update_kwarg("device", torch.device("cpu"))
            counts.update(scheduled(GraphModule({}, graph), *on_a_cpu, *numbers))
            return segment.op_by_op(*tensors, *numbers)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.JITFunction, "__getitem__", launcher))
        stack.enter_context(mock.patch.object(kernels, "require_memory"))
        for name, module in [*sys.modules.items()]:
            if name.startswith(kernels.__package__) and hasattr(module, "chip_of"):
                stack.enter_context(mock.patch.object(module, "chip_of", return_value=H100))
        stack.enter_context(mock.patch.object(Fused, "__call__", fused))
        stack.enter_context(Counting(counts))
        yield counts


def weightless(name, layers):
    settings = config_of(name, num_hidden_layers=layers)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()


def ours(model, tokens):
    runner = ModelRunner(model, Options(lowering="triton", replay=False))
    runner.warm_up()
    step = our_step(runner, [0] * CONTEXT, [0] * tokens)
    with runner.reporter.watching() as calls:
        step()
    (call,) = calls
    with counted_launches() as counts:
        call.artifact.variants[0].module(*call.inputs)
    return counts


def scheduled(function, *args, **kwargs):
    counts = {}

    def count(nodes):
        launched = [n for n in nodes if not isinstance(n, scheduler.NopKernelSchedulerNode)]
        kinds = Counter(type(getattr(node, "node", None)).__name__ for node in launched)
        counts.update(launches=len(launched) - kinds["MultiOutput"], waits=kinds["DynamicScalar"])
        raise NotImplementedError("there is no GPU to make code for")

    torch.compiler.reset()
    as_on_a_gpu = {"cpu_backend": "triton", "force_pointwise_cat": True}
    with (
        config.patch(**as_on_a_gpu, _post_fusion_custom_pass=count),
        suppress(torch._inductor.exc.InductorError),
    ):
        torch.compile(function, dynamic=False, fullgraph=True)(*args, **kwargs)
    return counts


def inductors(model, tokens):
    model.to_empty(device="cpu")
    cache = their_cache(model, [0], CONTEXT + tokens)
    return scheduled(model, torch.zeros(1, tokens, dtype=torch.int64), **cache)


def layer_and_step(count, name, tokens):
    """From models of two and three layers, since the first one differs."""
    two, three = (count(weightless(name, layers), tokens) for layers in (2, 3))
    layers = MODELS[name][1][-1] * (4 if name.endswith("/4") else 1)
    each = {key: three[key] - two[key] for key in two}
    return each["launches"], *(two[key] + (layers - 2) * each[key] for key in ("launches", "waits"))


@torch.no_grad()
def main():
    print("| Model | Compiler | Launches in a layer | In a step | In a round's steps | Waits |")
    print("|---" * 6 + "|")
    for target, draft in PAIRS.items():
        for compiler, count in {"specfx": ours, "Inductor": inductors}.items():
            layer, step, waits = layer_and_step(count, target, DRAFTS + 1)
            _, draft_step, draft_waits = layer_and_step(count, draft, 1)
            in_all = step + DRAFTS * draft_step, waits + DRAFTS * draft_waits
            cells = target.removesuffix("/4"), compiler, layer, step, *in_all
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
