"""specfx in vLLM. `private` and `releases` import vLLM, once a config or a graph is at hand."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from specfx.vllm import settings

if TYPE_CHECKING:
    from specfx.ir.report import Report

__all__ = ["backend", "compilation_config", "reports"]


def compilation_config(*, passes_only: bool = False, **options: Any) -> dict[str, Any]:
    """What `LLM(compilation_config=...)` takes, and as JSON `vllm serve --compilation-config`.

    `options` are the backend's, and `draft_options` holds those that differ for the drafter. With
    `passes_only`, vLLM keeps its own pipeline and kernels, and gains sequence parallelism.
    """
    settings.parse(options)
    carried = {"inductor_compile_config": {settings.KEY: options}}
    if passes_only:
        passes = {settings.PASS_KEY: settings.PASS_NAME}
        return {"inductor_passes": passes, "use_inductor_graph_partition": True, **carried}
    return {"backend": settings.BACKEND_NAME, **carried}


def reports(llm: Any) -> list[list["Report"]]:
    """Each worker's reports, from an `LLM` that was given such a config."""
    from specfx.vllm import worker_reports

    return worker_reports.fetch(llm)


def backend(captured: Any, inputs: Sequence[Any]) -> Any:
    """What vLLM calls for each model's graph."""
    from specfx.vllm import compiling

    return compiling.compile_graph(captured, inputs)
