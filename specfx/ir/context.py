"""What one call of one model is like."""

from dataclasses import dataclass
from typing import Any

from specfx.ir.comm.groups import Group


@dataclass(frozen=True)
class ForwardContext:
    """`moe_comm` is how tokens reach experts on other ranks, or None if no experts are there."""

    role: str
    is_moe: bool
    num_tokens: int
    num_padded_tokens: int  # on all ranks together, the real ones included
    sequence_parallel: bool = False
    moe_comm: str | None = None
    group_name: str | None = None

    @property
    def group(self) -> Any:
        """The process group that the model is sharded over, if it is."""
        return None if self.group_name is None else Group(self.group_name).handle

    def __str__(self) -> str:
        tokens = "1 token" if self.num_tokens == 1 else f"{self.num_tokens} tokens"
        parts = [self.role, "MoE" if self.is_moe else "dense", tokens]
        if self.sequence_parallel:
            parts[-1] += f" padded to {self.num_padded_tokens}"
        parts.append(f"sequence parallel {'on' if self.sequence_parallel else 'off'}")
        return ", ".join(parts + ([f"experts by {self.moe_comm}"] if self.moe_comm else []))
