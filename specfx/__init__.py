"""specfx: a torch.compile backend for speculative decoding.

The names in `__all__` are the public interface. They load on first use, so that importing the
package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specfx import vllm
    from specfx.backend.compiled import compile
    from specfx.backend.reporter import reports
    from specfx.backend.scopes import forward_context
    from specfx.backend.verification import verify
    from specfx.decode.drafters.contracts import Binding, Contract, bind_weights
    from specfx.decode.drafters.wiring import Wiring
    from specfx.decode.results import Chunk, Generation, Stats
    from specfx.decode.sampler import filter_logits, sample
    from specfx.decode.speculator import Speculator
    from specfx.errors import (
        ArgumentError,
        CompileError,
        RankError,
        SpecfxError,
        SpecfxWarning,
        VerificationError,
    )
    from specfx.ir.context import ForwardContext
    from specfx.ir.report import Declined, Report
    from specfx.parallel.sharding import shard
    from specfx.parallel.tokens import gather_tokens, split_tokens

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Binding",
    "Chunk",
    "CompileError",
    "Contract",
    "Declined",
    "ForwardContext",
    "Generation",
    "RankError",
    "Report",
    "SpecfxError",
    "SpecfxWarning",
    "Speculator",
    "Stats",
    "VerificationError",
    "Wiring",
    "bind_weights",
    "compile",
    "filter_logits",
    "forward_context",
    "gather_tokens",
    "reports",
    "sample",
    "shard",
    "split_tokens",
    "verify",
    "vllm",
]

_HOMES = {
    "backend.compiled": ["compile"],
    "backend.scopes": ["forward_context"],
    "decode.results": ["Chunk", "Generation", "Stats"],
    "decode.drafters.contracts": ["Binding", "Contract", "bind_weights"],
    "decode.drafters.wiring": ["Wiring"],
    "ir.context": ["ForwardContext"],
    "errors": [
        "ArgumentError",
        "CompileError",
        "RankError",
        "SpecfxError",
        "SpecfxWarning",
        "VerificationError",
    ],
    "ir.report": ["Declined", "Report"],
    "parallel.sharding": ["shard"],
    "parallel.tokens": ["gather_tokens", "split_tokens"],
    "backend.reporter": ["reports"],
    "decode.sampler": ["filter_logits", "sample"],
    "decode.speculator": ["Speculator"],
    "backend.verification": ["verify"],
}


def vllm_passes(graph: Any) -> None:
    """The name for vLLM's `inductor_passes`, which finds only those at a package's top level.

    specfx's plugin puts the real pass in its place.
    """
    import_module("specfx.vllm.settings").refuse_without_plugin()


def __getattr__(name: str) -> Any:
    if name == "vllm":
        return import_module("specfx.vllm")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"specfx.{module}"), name)
    raise AttributeError(f"module 'specfx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
