"""One prompt: what is asked for it, and what has been generated so far."""

import zlib
from array import array
from collections.abc import Callable, Mapping, Set
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import TYPE_CHECKING, ClassVar

from specfx.decode.results import Logprobs

if TYPE_CHECKING:
    from specfx.decode.guides import Guide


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

    keeps_ties: ClassVar[bool] = False  # whether top-k keeps all that equal the k-th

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
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    guide: "Guide | None" = None


@dataclass(eq=False)
class SeqState:
    tokens: list[int]
    max_length: int
    stop_tokens: Set[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    _: KW_ONLY
    row: int = 0  # its place in each cache, once it has been admitted
    guide: "Guide | None" = None
    num_logprobs: int | None = None  # of the best tokens, beside the chosen one's
    ends_text: Callable[[int], bool] | None = None  # is told each new token
    is_kept: bool = False  # whether a later sequence may go on from this one
    stopped: bool = False
    error: str | None = None  # why it cannot go on, while the others in its batch do

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.prompt_hash = zlib.crc32(array("q", self.tokens))
        self.logprobs: list[Logprobs] = []

    @property
    def room(self) -> int:
        return 0 if self.stopped or self.error else self.max_length - len(self.tokens)

    @property
    def has_begun(self) -> bool:
        """Whether the target has read all of its prompt."""
        return len(self.tokens) > self.prompt_length

    def extend(self, tokens: list[int]) -> list[int]:
        """Append up to and including the first stop, and return what was appended."""
        start = len(self.tokens)
        for token in tokens:
            if self.room:
                self.tokens.append(token)
                ends_text = self.ends_text is not None and self.ends_text(token)
                self.stopped = ends_text or token in self.stop_tokens
        return self.tokens[start:]
