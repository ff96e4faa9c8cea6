"""Tell Dynamo which sizes are dynamic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch._dynamo
from torch.fx.experimental import _config as shape_config


def mark_dynamic(tensor: torch.Tensor, dims: Sequence[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))


@contextmanager
def dynamic_dims(marks: Sequence[tuple[torch.Tensor, Sequence[int]]]) -> Iterator[None]:
    """Mark the caller's tensors for a while. A mark left on one would steer other compilers."""
    before = [set(vars(tensor)) for tensor, _ in marks]
    for tensor, dims in marks:
        if not any("dynamo" in name for name in list(vars(tensor))):  # the caller's own marks stand
            mark_dynamic(tensor, dims)
    try:
        yield
    finally:
        for (tensor, _), names in zip(marks, before, strict=True):
            for name in vars(tensor).keys() - names:
                if "dynamo" in name:
                    vars(tensor).pop(name, None)


@contextmanager
def without_special_case_for_one() -> Iterator[None]:
    """Trace so that a dynamic size may be 1 too, which otherwise gets a graph of its own."""
    # Each `config.patch` leaves a ContextVar in its thread for good, and every step comes here.
    before, shape_config.backed_size_oblivious = shape_config.backed_size_oblivious, True
    try:
        yield
    finally:
        shape_config.backed_size_oblivious = before
