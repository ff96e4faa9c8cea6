"""From the blocks of GGUF's tensor types to packed weights, in one pass of csrc/gguf.cpp."""

import ctypes

import torch
from torch import Tensor

from specfx.ir.formats import FORMATS
from specfx.lowering.cpu.abi import FORMAT_PLACES
from specfx.lowering.cpu.build import load_library

TYPES = ("q4_0", "q5_0", "q8_0", "q4_1", "q5_1", "q4_k", "q5_k", "q6_k", "mxfp4")


def addresses_of(blocks: Tensor) -> Tensor:
    """Where each feature starts, in contiguous bytes of [..., features, blocks, block]."""
    places = torch.arange(blocks.shape[:-2].numel(), device="cpu").view(blocks.shape[:-2])
    return blocks.data_ptr() + places * blocks.shape[-2:].numel()


def repacked(addresses: Tensor, format: str, depth: int) -> Tensor:
    """The features that start at `addresses`, whose memory the caller keeps, or `Unavailable`."""
    shape = FORMATS[format].shape_for(*addresses.shape, depth)
    data, rows = torch.empty(shape, dtype=torch.uint8, device="cpu"), addresses.contiguous()
    pointers = (ctypes.c_void_p(each.data_ptr()) for each in (data, rows))
    sizes = rows.shape[:-1].numel(), rows.shape[-1], shape[-2]
    load_library("gguf").specfx_repack(
        *pointers, *map(ctypes.c_int64, sizes), FORMAT_PLACES[format], torch.get_num_threads()
    )
    return data
