"""Replay a step's kernels as one CUDA or NPU graph: launching them takes longer than they do."""

from specfx.replay.graphs import replayed
from specfx.replay.obstacles import obstacle_to_replay, plan_replay
from specfx.replay.recordings import Recordings

__all__ = ["Recordings", "obstacle_to_replay", "plan_replay", "replayed"]
