"""What the verifier can find, and what it tells the user to do about it."""

from dataclasses import dataclass
from enum import Enum

_GATHER = "call specfx.gather_tokens first"


class Problem(Enum):
    SUMS_REPLICATED = (
        "sums a replicated value over the ranks, which multiplies it by their number",
        "to give each rank its own tokens, use specfx.split_tokens, which does not communicate",
    )
    ADDS_TO_PARTIAL = (
        "adds a replicated value to a partial one, which is not whole until it has been summed",
        "sum first, with an all-reduce or a reduce-scatter, and add afterwards",
    )
    PARTIAL_AS_WHOLE = (
        "uses a partial value as whole: each rank holds only one term of a sum",
        "sum it first, with an all-reduce or a reduce-scatter",
    )
    RETURNS_PARTIAL = (
        "gives a partial value, which is returned as if it were whole",
        "sum it first, with an all-reduce or a reduce-scatter",
    )
    MIXES_TOKENS = ("mixes tokens on a shard, which holds only this rank's", _GATHER)
    NO_RULE = ("runs on a shard, and may mix tokens for all that specfx knows", _GATHER)
    WHOLE_MEETS_SHARD = (
        "combines a shard with a value that holds other tokens",
        "pass that value through specfx.split_tokens too",
    )
    PER_RANK_WEIGHT = (
        "runs a shard through a value that differs between ranks, so tokens are treated unequally",
        _GATHER,
    )
    UNDECLARED = (
        "relies on a value that is not known to be equal on every rank",
        "if it is, declare it as replicated",
    )
    SPLITS_VARYING = (
        "splits a value that differs between ranks",
        "split only what is replicated, and reduce-scatter what is partial",
    )
    GATHERS_WHOLE = (
        "gathers a value that is not a shard with its tokens in the first dimension",
        "gather only what specfx.split_tokens or a reduce-scatter gave",
    )
    WRONG_COUNT = (
        "gathers another number of tokens than were split",
        "give specfx.gather_tokens the count from before the split",
    )
    PADDING_ESCAPES = (
        "takes in padding, so that it reaches an output, a cache or other tokens",
        "use specfx.gather_tokens with the real token count, which drops the padding",
    )
    DISPATCHES_WHOLE = (
        "sends something other than this rank's own tokens to the experts",
        "dispatch only shards of the tokens, their weights and their ids",
    )
    PADDING_REACHES_EXPERT = (
        "counts other tokens than were split, so that padding reaches an expert or tokens do not",
        "give it the count from before the split",
    )
    COMBINES_OTHERS = (
        "takes back something other than what this rank's experts made of the dispatched tokens",
        'compile with moe_comm="all_gather"',
    )
    SPLIT_ALIASES = (
        "makes a split that aliases its input, so a write to either changes both",
        "use specfx.split_tokens, which copies and pads with zeros",
    )
    OVERWRITES_INPUT = (
        "writes this rank's part into a replicated input: a split that aliases its input",
        "use specfx.split_tokens, which leaves its input as it is",
    )
    CHANGES_RESULT = (
        "has another layout or shape than the model gave it",
        "compile with sequence_parallel=False",
    )


@dataclass(frozen=True)
class Fault:
    """One that is not `certain` could be right, for reasons that the graph does not show."""

    problem: Problem
    what: str
    source: str | None
    certain: bool
    unknowns: frozenset[str] = frozenset()

    @property
    def explanation(self) -> str:
        problem, remedy = self.problem.value
        names = f": replicated={sorted(self.unknowns)}" if self.unknowns else ""
        return f"{self.what} {problem}; {remedy}{names}"

    def __str__(self) -> str:
        return f"{self.source}: {self.explanation}" if self.source else self.explanation
