"""The few numbers from which specfx predicts a step's time. They are nominal, not measured."""

from dataclasses import dataclass, replace

OVERLAP_ROWS = 64  # the fewest rows of a shard that are worth a round of their own


@dataclass(frozen=True)
class Machine:
    """One rank's device, and its link to the others. Times are in seconds."""

    bandwidth: float  # of its memory, in bytes per second
    flops: float  # per second
    launch: float  # what any kernel costs
    link_bandwidth: float  # that one rank sends, in bytes per second
    latency: float  # of one round of messages
    # Whether ranks send to each other directly. Otherwise a library runs rings and trees.
    is_direct: bool = True
    sends_once: bool = False  # whether all ranks can read the same message
    hidden: float = 0.0  # the share of a long shard's transfer that its matmul hides

    @property
    def offer(self) -> float:
        """The hosts' agreement on a sequence-parallel call, which runs in Python."""
        return 5e-5 + self.latency


ONE_HOST = Machine(2e10, 2e11, 1e-6, 5e9, 2e-6, sends_once=True)
OVER_GLOO = replace(ONE_HOST, link_bandwidth=1e9, latency=3e-4, sends_once=False)
SEVERAL_HOSTS = replace(OVER_GLOO, link_bandwidth=1.25e8, latency=1e-3, hidden=0.75)
H100 = Machine(3.35e12, 9.9e14, 2e-6, 4.5e11, 1e-5, is_direct=False)
ASCEND_A2 = Machine(1.6e12, 3.2e14, 5e-6, 2e11, 3e-5, is_direct=False)
