"""How heads and features are dealt out to ranks."""

from dataclasses import dataclass, replace
from typing import Any

from specfx.errors import ArgumentError


@dataclass(frozen=True)
class Place:
    """One rank of a group, and the configuration of the model that it is to hold a part of."""

    rank: int
    size: int
    config: Any

    def in_layer(self, index: int | None) -> "Place":
        """Some models give each layer its own number of heads."""
        if index is None or not getattr(self.config, "is_heterogeneous", False):
            return self
        return replace(self, config=self.config.per_layer_config[index])

    def share(self, units: int, unit_width: int = 1, offset: int = 0) -> range:
        first, end = (units * rank // self.size for rank in (self.rank, self.rank + 1))
        return range(offset + first * unit_width, offset + end * unit_width)

    @property
    def heads(self) -> tuple[int, int]:
        """All query heads, and all key/value heads."""
        config = self.in_layer(0).config
        heads = config.num_attention_heads
        return heads, getattr(config, "num_key_value_heads", None) or heads

    @property
    def own_heads(self) -> tuple[int, int]:
        return self.heads[0] // self.size, max(1, self.heads[1] // self.size)

    def query_share(self, width: int, offset: int = 0) -> range:
        return self.share(self.heads[0], width, offset)

    def key_share(self, width: int, offset: int = 0) -> range:
        """With fewer heads than ranks, a rank holds the one that its queries read."""
        start = offset + self.heads[1] * self.rank // self.size * width
        return range(start, start + self.own_heads[1] * width)


def heads_divide(config: Any, size: int) -> bool:
    heads, shared = Place(0, size, config).heads
    return heads % size == 0 and (shared % size == 0 or size % shared == 0)


def check_heads(config: Any, size: int, name: str) -> None:
    if not hasattr(Place(0, size, config).in_layer(0).config, "num_attention_heads"):
        raise ArgumentError(f"{name} cannot be sharded: it has no attention heads")
    if not heads_divide(config, size):
        heads, shared = Place(0, size, config).heads
        sizes = ", ".join(str(n) for n in range(1, heads + 1) if heads_divide(config, n))
        raise ArgumentError(
            f"{name} cannot be sharded over {size} ranks: it has {heads} attention heads and "
            f"{shared} key/value heads; the group sizes that work are {sizes}"
        )
