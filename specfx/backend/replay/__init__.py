"""Replay a step's kernels as one CUDA or NPU graph: launching them takes longer than they do."""

from specfx.backend.replay.graphs import inputs_in_place, replayed
from specfx.backend.replay.obstacles import obstacle_to_replay, plan_replay
from specfx.backend.replay.recordings import Recordings

__all__ = ["Recordings", "inputs_in_place", "obstacle_to_replay", "plan_replay", "replayed"]
