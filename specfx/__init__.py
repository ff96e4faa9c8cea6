"""specfx: a torch.compile backend for speculative decoding.

`__init__.pyi` lists the public names. They load on first use, so that importing the package costs
nothing.
"""

import lazy_loader

from specfx import cache as _cache  # noqa: F401 (it notes the time, before other source is read)

__version__ = "0.1.0"

__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def vllm_passes(graph: object) -> None:
    """The name for vLLM's `inductor_passes`, which finds only those at a package's top level.

    specfx's plugin puts the real pass in its place.
    """
    from specfx.vllm.settings import refuse_without_plugin

    refuse_without_plugin()
