"""specfx: a torch.compile backend for speculative decoding.

The names in `__all__` are the public interface. They load on first use, so that importing the
package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specfx import vllm
    from specfx.compiled import compile
    from specfx.context import forward_context
    from specfx.decode.results import Chunk, Generation, Stats
    from specfx.drafters.contracts import Binding, Contract, bind_weights
    from specfx.drafters.wiring import Wiring
    from specfx.ir.context import ForwardContext
    from specfx.ir.errors import (
        ArgumentError,
        CompileError,
        RankError,
        SpecfxError,
        SpecfxWarning,
        VerificationError,
    )
    from specfx.ir.report import Declined, Report
    from specfx.parallel.sharding import shard
    from specfx.parallel.tokens import gather_tokens, split_tokens
    from specfx.reporter import reports
    from specfx.sampler import filter_logits, sample
    from specfx.speculator import Speculator
    from specfx.verifier import verify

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
    "compiled": ["compile"],
    "context": ["forward_context"],
    "decode.results": ["Chunk", "Generation", "Stats"],
    "drafters.contracts": ["Binding", "Contract", "bind_weights"],
    "drafters.wiring": ["Wiring"],
    "ir.context": ["ForwardContext"],
    "ir.errors": [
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
    "reporter": ["reports"],
    "sampler": ["filter_logits", "sample"],
    "speculator": ["Speculator"],
    "verifier": ["verify"],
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
