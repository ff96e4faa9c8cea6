"""specfx: a torch.compile backend for speculative decoding.

The names in `__all__` are the public interface. They load on first use, so that importing the
package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specfx.backend import reports
    from specfx.compiled import compile
    from specfx.decode.results import Chunk, Generation, Stats
    from specfx.ir.errors import ArgumentError, CompileError, SpecfxError, SpecfxWarning
    from specfx.ir.report import Declined, Report
    from specfx.speculator import Speculator

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Chunk",
    "CompileError",
    "Declined",
    "Generation",
    "Report",
    "SpecfxError",
    "SpecfxWarning",
    "Speculator",
    "Stats",
    "compile",
    "reports",
]

_HOMES = {
    "backend": ["reports"],
    "compiled": ["compile"],
    "decode.results": ["Chunk", "Generation", "Stats"],
    "ir.errors": ["ArgumentError", "CompileError", "SpecfxError", "SpecfxWarning"],
    "ir.report": ["Declined", "Report"],
    "speculator": ["Speculator"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"specfx.{module}"), name)
    raise AttributeError(f"module 'specfx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
