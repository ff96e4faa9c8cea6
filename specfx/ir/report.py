"""What the compiler did to a graph, what it left, and why."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from specfx.ir.context import ForwardContext

# What is declined when a graph fails to compile, and when the ranks' graphs differ.
COMPILING, SHARDING_TOKENS = "compiling", "sharding tokens"
INT8_SUFFIX = "_int8"  # of a kernel that reads a rounded copy of its weights


@dataclass(frozen=True)
class Declined:
    """Something left alone. `source` is the user's "file:line", where one is known."""

    what: str
    reason: str
    source: str | None = None

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}" + (f" ({self.source})" if self.source else "")


@dataclass
class PassRecord:
    """One pass's account of itself. `warnings` repeats what a user should not have to look up.

    Compiling runs no collectives, so `joint_check` holds what only the ranks together can find out.
    It is due when a sequence-parallel variant first runs.
    `fusions` describes the kernels that communicate, which every rank must run alike.
    """

    name: str
    changed: Counter[str] = field(default_factory=Counter)
    declined: list[Declined] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    joint_check: Callable[[], Declined | None] | None = None
    fusions: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        changes = ", ".join(f"{count} {name}" for name, count in self.changed.items())
        return (changes or "no change") + f"; {len(self.declined)} declined" * bool(self.declined)

    def decline_loudly(self, declined: Declined) -> None:
        self.declined.append(declined)
        self.warnings.append(f"{declined.what}: {declined.reason}")

    def include(self, other: "PassRecord") -> None:
        """What the same pass did to another variant of the graph, and not to this one."""
        self.changed.update({op: n for op, n in other.changed.items() if op not in self.changed})
        self.declined += [each for each in other.declined if each not in self.declined]
        self.warnings += [each for each in other.warnings if each not in self.warnings]
        self.fusions += other.fusions
        self.joint_check = self.joint_check or other.joint_check


@dataclass(frozen=True)
class Report:
    """One compiled graph. `lowering` is "eager" where the graph runs without specfx's rewrites."""

    role: str
    lowering: str
    recognised: Mapping[str, int] = field(default_factory=dict)
    kernels: Mapping[str, int] = field(default_factory=dict)
    aten_ops: Mapping[str, int] = field(default_factory=dict)
    declined: tuple[Declined, ...] = ()
    collectives: Mapping[str, int] = field(default_factory=dict)
    sp_min_tokens: int | None = None  # None: the graph has no sequence-parallel variant
    sp_rows: str | None = None
    calls: dict[str, int] = field(default_factory=dict, compare=False)  # grows as it runs
    is_moe: bool = False
    moe_comm: Mapping[str, int] = field(default_factory=dict)  # each from a token count up
    forward_context: ForwardContext | None = field(default=None, compare=False)  # the last call's
    replays: dict[str, int] = field(default_factory=dict, compare=False)  # empty: never replayed
    code: Mapping[str, str] = field(default_factory=dict, repr=False)  # of each lowered variant

    @property
    def reads_int8_copies(self) -> bool:
        return any(name.endswith(INT8_SUFFIX) for name in self.kernels)

    def note_call(self, context: ForwardContext) -> None:
        object.__setattr__(self, "forward_context", context)
        if self.calls:
            self.calls["sequence_parallel" if context.sequence_parallel else "plain"] += 1

    def decline(self, declined: Declined) -> None:
        """What shows only once the graph has run."""
        object.__setattr__(self, "declined", (*self.declined, declined))

    def __str__(self) -> str:
        counts = {
            "collectives": self.collectives,
            "calls": self.calls,
            "replays": self.replays,
            "kernels": self.kernels,
            "left to ATen": self.aten_ops,
        }
        lines = [
            f"{self.role} graph, lowering {self.lowering}, {'MoE' if self.is_moe else 'dense'}"
        ]
        if self.forward_context:
            lines.append(f"  last call: {self.forward_context}")
        if self.sp_min_tokens is not None:
            when = f"from {self.sp_min_tokens} tokens up" if self.sp_min_tokens > 1 else "always"
            lines.append(f"  sequence parallel {when}: {self.sp_rows}")
        if self.moe_comm:
            methods = (m + f" from {n} tokens up" * (n > 1) for m, n in self.moe_comm.items())
            lines.append(f"  experts by {', '.join(methods)}")
        for title, ops in counts.items():
            if ops:
                lines.append(f"  {title}: " + ", ".join(f"{n} {op}" for op, n in ops.items()))
        for declined, times in Counter(self.declined).items():
            lines.append(f"  declined {declined}" + (f", {times} times" if times > 1 else ""))
        return "\n".join(lines)
