"""Lower a model's step for an NPU, and run the result on the vendor's meta functions."""

from unittest import mock

import torch
from torch.fx import GraphModule, Interpreter

from specfx.decode.steps.runner import ModelRunner
from specfx.ir.graph import copy_of, value_of
from specfx.lowering import npu
from specfx.options import parse_options
from tests.support.npu_wheel import vendor_ops


def runner_of(model, **options):
    runner = ModelRunner(model, parse_options({"lowering": "npu", **options}))
    runner.warm_up()
    return runner


def lowered_graphs(model, **options):
    """Each graph of a decoding step, before and after."""
    pairs, lower = [], npu.NpuLowering.lower

    def noting(lowering, graph, *settings):
        pairs.append((copy_of(graph), graph))
        return lower(lowering, graph, *settings)

    with mock.patch.object(npu.NpuLowering, "lower", noting):
        runner_of(model, **options)
    return pairs


def run_on_meta_functions(graphs):
    assert graphs
    for before, after in graphs:
        inputs = map(concrete, value_of(list(before.find_nodes(op="placeholder"))))
        with vendor_ops():
            results = Interpreter(GraphModule(after.owning_module, after)).run(*inputs)
        for result, exact in zip(results, value_of(before.output_node().args[0]), strict=True):
            assert (result.shape, result.dtype) == (concrete(exact).shape, exact.dtype)


def follow_the_tokens(graph):
    """For each result, whether its rows are as many as a step asks for."""
    return [isinstance(x.shape[0], torch.SymInt) for x in value_of(graph.output_node().args[0])]


def concrete(fake):
    """Of the size that it was traced with. Only the places in the cache have values."""
    if not isinstance(fake, torch.Tensor):
        return fake.node.hint if isinstance(fake, torch.SymInt) else fake
    shape = list(map(concrete, fake.shape))
    return torch.ones(shape, dtype=fake.dtype, device=fake.device)
