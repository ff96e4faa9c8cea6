"""The least that a step on a CPU can take: the time to read the weights that it uses."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from specfx.lowering.cpu.build import load_library
from specfx.parallel.sharding.layers import is_stacked_experts


def read(tensors: Sequence[Tensor]) -> Callable[[], object]:
    """A function that passes over dense tensors' memory once, on the kernels' own threads."""
    library, begins = load_library(), array("Q", (tensor.data_ptr() for tensor in tensors))
    library.specfx_read.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
    sizes = array("q", (tensor.nbytes for tensor in tensors))
    return lambda: library.specfx_read(
        begins.buffer_info()[0], sizes.buffer_info()[0], len(tensors), torch.get_num_threads()
    )


def weights_used(model: Any, prompt: list[int], tokens: list[int]) -> list[Tensor]:
    """By a step of `tokens` after `prompt`: no table that is looked up, and no idle expert."""
    chosen: dict[nn.Module, list[int]] = {}

    def note(experts: nn.Module, arguments: tuple[Any, ...]) -> None:
        chosen[experts] = arguments[1][-len(tokens) :].unique().tolist()

    with ExitStack() as hooks:
        for module in model.modules():
            if is_stacked_experts(module):
                hooks.callback(module.register_forward_pre_hook(note).remove)
        model(torch.tensor([prompt + tokens], device=model.device), use_cache=False)

    used: list[Tensor] = []
    for module in model.modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            used += [weight[expert] for expert in chosen[module]] if module in chosen else [weight]
    return used
