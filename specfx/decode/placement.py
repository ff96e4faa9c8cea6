"""Which of a Speculator's models are sharded, over which ranks, and in which pipeline stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from specfx.decode.drafters.head_files.checkpoint import HeadCheckpoint, HeadOutline
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.decode.pipeline.plan import PipelineStage, plan_stage
from specfx.errors import ArgumentError
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import why_unshared
from specfx.parallel.meshes import Grid
from specfx.parallel.sharding.plans import CannotShard
from specfx.parallel.sharding.shares import check_heads, heads_divide


@dataclass(frozen=True)
class Placement:
    """The group that each model is sharded over. None stands for a whole copy on each rank."""

    target: Group | None = None
    draft: Group | None = None
    draft_must_shard: bool = False
    stage: PipelineStage | None = None

    def load_drafter(self, load: Callable[[Group | None], Any]) -> Any:
        """Sharded if it can be, and otherwise whole, unless the user insisted."""
        try:
            return load(self.draft)
        except CannotShard:
            if self.draft_must_shard:
                raise
            return load(None)


def place(
    target: Checkpoint, draft: Any, grid: Grid, draft_tp: int | None, is_on_cpu: bool
) -> Placement:
    """Checked against the configurations alone, before any weights are fetched."""
    placement = _over_ranks(target, draft, grid.tp, draft_tp, is_on_cpu)
    if grid.pp is None:
        return placement
    lends = isinstance(draft, HeadCheckpoint) and draft.lacks_embedding
    return replace(placement, stage=plan_stage(target.whole_outline(), grid.pp, lends))


def _over_ranks(
    target: Checkpoint, draft: Any, group: Group | None, draft_tp: int | None, is_on_cpu: bool
) -> Placement:
    size = group.size if group else 1
    if draft_tp is not None and (type(draft_tp) is not int or draft_tp not in (1, size)):
        choices = f"1 or the mesh's size, {size}" if size > 1 else "1 without a mesh"
        raise ArgumentError(f"draft_tp must be {choices}, not {draft_tp!r}")
    draft_group = draft.sharded_over if isinstance(draft, Checkpoint) else None
    for role, theirs in (("target", target.sharded_over), ("drafter", draft_group)):
        if theirs and theirs != group:
            raise ArgumentError(f"the {role} is already sharded, over other ranks than the mesh's")
    if group is None or size == 1:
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
    # Through shared memory, even slicing all but its attention pays.
    is_ours = isinstance(draft, Checkpoint) and not draft.was_given
    by_parts = is_ours and is_on_cpu and not why_unshared(group)
    pays = hasattr(config, "num_attention_heads") and (by_parts or heads_divide(config, size))
    return Placement(group, group if pays and draft_tp != 1 else None, draft_tp == size)
