"""One prompt and what has been generated for it."""

import zlib
from array import array
from collections.abc import Set
from dataclasses import dataclass, field

from specfx.decode.settings import Sampling


@dataclass
class SeqState:
    row: int  # its place in the batch, and in each cache
    tokens: list[int]
    max_length: int
    stop_tokens: Set[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    stopped: bool = False
    error: str | None = None  # why it cannot go on, while the others in its batch do
    prompt_hash: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_hash = zlib.crc32(array("q", self.tokens))

    @property
    def room(self) -> int:
        return 0 if self.stopped or self.error else self.max_length - len(self.tokens)

    def extend(self, tokens: list[int]) -> list[int]:
        """Append up to and including the first stop, and return what was appended."""
        start = len(self.tokens)
        for token in tokens:
            if self.room:
                self.tokens.append(token)
                self.stopped = token in self.stop_tokens
        return self.tokens[start:]
