"""`--tp` and `--pp`: start the ranks, or be one of those that torchrun started."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from specfx.cli import terminal
from specfx.cli.arguments import MAX_RANKS
from specfx.errors import ArgumentError
from specfx.parallel.launch import launch

Job = Callable[..., Any]  # takes `device`, `mesh` and `is_leader`


def run_on_ranks(job: Job, tp: int, device: str | None, timeout: float, pp: int = 1) -> Any:
    """This rank's result, or the first one's of those that it started."""
    asked = f"--tp is {tp}" if pp == 1 else f"--tp {tp} and --pp {pp} make {tp * pp} ranks"
    if (size := tp * pp) > MAX_RANKS:
        raise ArgumentError(f"{asked}, and {MAX_RANKS} is the most")
    if size == 1:
        return job(device=device)
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return launch(partial(_as_a_rank, job, device, tp, pp), size, timeout, device or "cpu")[0]
    if str(size) != (started := os.environ["WORLD_SIZE"]):
        raise ArgumentError(f"{asked}, but torchrun started {started} ranks")
    import torch.distributed as dist

    from specfx.parallel.joining import join

    join(device, timeout)
    result = _as_a_rank(job, device, tp, pp)
    dist.barrier()  # or the first to end could cut off another's last message
    dist.destroy_process_group()
    return result


def _as_a_rank(job: Job, device: str | None, tp: int, pp: int) -> Any:
    import torch.distributed as dist
    from transformers.utils import logging

    from specfx.parallel.joining import local_device
    from specfx.parallel.meshes import new_grid

    is_leader, own_device = dist.get_rank() == 0, local_device(device)
    if not is_leader:
        logging.disable_progress_bar()
    mesh = new_grid(tp, pp) if pp > 1 else dist.group.WORLD
    with terminal.warnings_as_lines("" if is_leader else f" on rank {dist.get_rank()}"):
        return job(device=own_device, mesh=mesh, is_leader=is_leader)
