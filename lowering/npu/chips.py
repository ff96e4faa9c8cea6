"""What differs between the generations of Ascend chips, by the vendor's documentation."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class Mc2:
    """What the fused dispatch and combine take."""

    ranks: Container[int]
    features: range
    max_rows: int  # on each rank
    algorithm: str = ""
    sends_weights: bool = False
    max_held: int = 1024  # experts on each rank


@dataclass(frozen=True)
class Chip:
    name: str
    soc_versions: range
    mc2: Mc2 | None = None
    fused_ranks: Container[int] = ()  # for a matmul with its collective, in `fused_mode`
    fused_mode: str = "aiv"  # on an A2 or A3, "ai_cpu" is for training only
    has_all_kernels: bool = True


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("310P", range(200, 206), has_all_kernels=False),
        Chip(
            "A2",
            range(220, 226),
            # Its other algorithm takes no mask of the real tokens.
            Mc2((16, 32, 64, 128, 256), range(32, 7169, 32), 256, "fullmesh", max_held=24),
            (2, 4, 8),
        ),
        Chip("A3", range(250, 260), Mc2(range(2, 769), range(1024, 8193), 512), (2, 4, 8)),
        Chip(
            "A5",
            range(260, 270),
            Mc2(range(2, 1025), range(1024, 8193), 512, sends_weights=True),
            (2, 4, 8),
            "ai_cpu",
        ),
    )
}
ASSUMED = CHIPS["A3"]  # where there is none to ask
