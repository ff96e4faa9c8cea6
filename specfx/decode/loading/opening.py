"""Tell what kind of checkpoint a user has named."""

import os
import re
from pathlib import Path
from typing import Any

from specfx.decode.loading.adapter_checkpoint import CONFIG, AdapterCheckpoint
from specfx.decode.loading.arguments import Loading
from specfx.decode.loading.checkpoints import Checkpoint

_ON_THE_HUB = re.compile(r"[\w.-]+/[\w.-]+:[\w-]+")


def names_gguf(source: Any) -> bool:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    is_spelt_so = name.lower().endswith(".gguf") or _ON_THE_HUB.fullmatch(name) is not None
    return is_spelt_so and not os.path.isdir(name)


def _is_an_adapters_folder(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    folder = Path(os.path.expanduser(source))
    return os.path.isfile(folder / CONFIG) and not os.path.isfile(folder / "config.json")


def open_checkpoint(source: Any, role: str, loading: Loading) -> Checkpoint:
    """A GGUF file, `owner/repo:Q4_K_M`, an adapter's folder, or else a transformers model."""
    if names_gguf(source):
        from specfx.decode.loading.gguf.checkpoint import GgufCheckpoint  # others need not wait

        return GgufCheckpoint(source, role, loading)
    if _is_an_adapters_folder(source):
        return AdapterCheckpoint(source, role, loading)
    return Checkpoint(source, role, loading)
