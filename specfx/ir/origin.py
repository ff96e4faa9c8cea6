"""Where an input of a graph comes from, in the user's terms."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from specfx.ir.layouts import Layout


@dataclass(frozen=True)
class Origin:
    names: tuple[str, ...]  # any of which declares it; the first is the one to show
    modules: tuple[nn.Module, ...]  # that it was found in, outermost first
    value: Any
    layout: Layout | None = None  # where a host's plan tells
