"""Deal a host's cores out to its ranks, so that each rank stays on one memory node.

Linux places a page on the node of the core that first writes it. A rank that is pinned before it
loads its weights therefore has them in its own node's memory.
"""

from collections.abc import Collection
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")


def shares_of(allowed: Collection[int], ranks: int) -> list[list[int]] | None:
    """Each rank's logical CPUs, or None if there are more ranks than cores.

    The threads of a core stay together. Where the ranks divide over the nodes, no rank spans two.
    """
    nodes: dict[str, dict[str, list[int]]] = {}
    for cpu in sorted(allowed):
        node, core = _place_of(cpu)
        nodes.setdefault(node, {}).setdefault(core, []).append(cpu)
    pools = [list(cores.values()) for cores in nodes.values()]
    if ranks % len(pools) or any(len(pool) < ranks // len(pools) for pool in pools):
        pools = [[core for pool in pools for core in pool]]
    if len(pools[0]) < (each := ranks // len(pools)):
        return None
    return [
        [
            cpu
            for core in pool[len(pool) * at // each : len(pool) * (at + 1) // each]
            for cpu in core
        ]
        for pool in pools
        for at in range(each)
    ]


def _place_of(cpu: int) -> tuple[str, str]:
    """Names for its node and its core. A container may hide both."""
    folder = CPUS / f"cpu{cpu}"
    siblings = folder / "topology/thread_siblings_list"
    node = next((each.name for each in folder.glob("node*")), "")
    return node, siblings.read_text() if siblings.is_file() else str(cpu)
