"""One prompt: what is asked for it, and what has been generated so far."""

import zlib
from array import array
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, fields, replace


@dataclass(frozen=True)
class Sampling:
    """How the tokens of one answer are chosen."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    @property
    def filters_in_vain(self) -> bool:
        return not self.temperature and (self.top_k > 1 or self.top_p < 1 or self.min_p > 0)

    def seeded(self) -> "Sampling":
        """With a seed from torch's generator, if it needs one and has none."""
        if self.seed is not None or not self.temperature:
            return self
        import torch  # only now, since the command's help must not wait for it

        return replace(self, seed=int(torch.randint(2**63 - 1, (), device="cpu")))


SAMPLING_NAMES = tuple(each.name for each in fields(Sampling))


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    stop_tokens: frozenset[int]
    sampling: Sampling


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
