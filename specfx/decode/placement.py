"""Which of a Speculator's models are sharded, and over which ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from specfx.decode.drafters.head_files.checkpoint import HeadOutline
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.errors import ArgumentError
from specfx.ir.comm.groups import Group
from specfx.parallel.plans import CannotShard
from specfx.parallel.shares import check_heads, heads_divide


@dataclass(frozen=True)
class Placement:
    """The group that each model is sharded over. None stands for a whole copy on each rank."""

    target: Group | None = None
    draft: Group | None = None
    draft_must_shard: bool = False

    def load_drafter(self, load: Callable[[Group | None], Any]) -> Any:
        """Sharded if it can be, and otherwise whole, unless the user insisted."""
        try:
            return load(self.draft)
        except CannotShard:
            if self.draft_must_shard:
                raise
            return load(None)


def place(target: Checkpoint, draft: Any, group: Group | None, draft_tp: int | None) -> Placement:
    """Checked against the configurations alone, before any weights are fetched."""
    size = group.size if group else 1
    if draft_tp is not None and (type(draft_tp) is not int or draft_tp not in (1, size)):
        choices = f"1 or the mesh's size, {size}" if size > 1 else "1 without a mesh"
        raise ArgumentError(f"draft_tp must be {choices}, not {draft_tp!r}")
    draft_group = draft.sharded_over if isinstance(draft, Checkpoint) else None
    for role, theirs in (("target", target.sharded_over), ("drafter", draft_group)):
        if theirs and theirs != group:
            raise ArgumentError(f"the {role} is already sharded, over other ranks than the mesh's")
    if size == 1:
        return Placement()

    if not target.sharded_over:
        check_heads(target.config.get_text_config(), size, "the target")
    if not isinstance(draft, Checkpoint | HeadOutline):
        return Placement(group)
    if draft_group or (isinstance(draft, Checkpoint) and draft.is_same_object(target)):
        if draft_tp == 1:
            raise ArgumentError("draft_tp is 1, but the drafter is a model that is sharded")
        return Placement(group, group)
    config = draft.config.get_text_config()
    if draft_tp == size:
        check_heads(config, size, "the drafter")
    divides = hasattr(config, "num_attention_heads") and heads_divide(config, size)
    return Placement(group, group if divides and draft_tp != 1 else None, draft_tp == size)
