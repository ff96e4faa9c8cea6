"""What generation returns."""

from dataclasses import dataclass, field

Logprobs = dict[int, float]  # by token id, from the likeliest down


@dataclass
class Stats:
    """Counts over all prompts of one call. A draft is one sequence's proposal in one round."""

    num_new_tokens: int = 0
    num_rounds: int = 0
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_by_position: list[int] = field(default_factory=list)
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    num_reused_tokens: int = 0  # of the prompts, which the target did not have to read

    @property
    def num_accepted_tokens(self) -> int:
        return sum(self.num_accepted_by_position)

    @property
    def mean_acceptance_length(self) -> float:
        """Tokens gained per draft, the target's own included."""
        return 1 + self.num_accepted_tokens / max(self.num_drafts, 1)

    @property
    def acceptance_by_position(self) -> list[float]:
        """The share of all drafts whose first, second, ... token was accepted."""
        return [count / self.num_drafts for count in self.num_accepted_by_position]

    @property
    def tokens_per_second(self) -> float:
        """New tokens over the time of prefill and decoding together."""
        seconds = self.prefill_seconds + self.decode_seconds
        return self.num_new_tokens / seconds if seconds else 0.0


@dataclass(frozen=True)
class Chunk:
    """New tokens of prompt number `index`. The texts of its chunks add up to its whole text."""

    index: int
    tokens: list[int]
    text: str | None
    finish_reason: str | None
    seed: int | None = None
    logprobs: list[Logprobs] | None = None


@dataclass(frozen=True)
class Generation:
    """The answers, with one entry per prompt in each list. `texts` is None without a tokenizer.

    `seeds` has the seed that each prompt was given or drew, or None for a greedy one without.
    `logprobs` is None unless a prompt asked for them.
    """

    tokens: list[list[int]]
    texts: list[str] | None
    finish_reasons: list[str]
    stats: Stats
    seeds: list[int | None]
    logprobs: list[list[Logprobs] | None] | None = None
