"""All that specfx needs to know about a family of heads. `families/` has those that exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from specfx.decode.drafters.cached import TappedDrafter
from specfx.decode.drafters.networks import Head

if TYPE_CHECKING:
    from specfx.decode.drafters.head_files.metadata import HeadMetadata
    from specfx.decode.drafters.head_files.spec import HeadSpec


@dataclass(frozen=True)
class Contract:
    """What a family of drafters may borrow."""

    embedding: bool = True
    head: bool = True
    layer_heads: bool = False  # `shared_head.head` in each of its layers
    index_buffer: bool = False  # sparse attention's `topk_indices_buffer`
    # Whether its embedding is the target's on the last pipeline stage too, and not its own.
    needs_replica: bool = False


class Hints(NamedTuple):
    """How a config alone shows a family, before the names of any tensors are fetched."""

    words: tuple[str, ...]  # in its `architectures` or `model_type`, in lower case
    keys: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()  # presumed for a bare config, and enough for `detect`


@dataclass(frozen=True)
class Family:
    """One kind of head: how to know its checkpoints, and how to read, build and run them.

    A checkpoint in the speculators format names its family, so it skips `detect` and `read`.
    """

    name: str
    detect: Callable[["HeadMetadata"], bool]
    read: Callable[["HeadMetadata"], "HeadSpec"]
    network: type[Head]
    contract: Contract
    drafter: type[TappedDrafter]
    hints: Hints
    read_speculators: Callable[["HeadMetadata"], "HeadSpec"] | None = None
