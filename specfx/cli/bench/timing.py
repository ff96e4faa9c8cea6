"""Time several things side by side."""

from collections.abc import Callable, Sequence
from time import perf_counter

from specfx.cli.estimates import Estimate


def in_turns(runs: Sequence[Callable[[], object]], repeats: int) -> list[list[float]]:
    """Each run's times in ms, after one untimed call. They take turns, to share the noise."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats + 1):
        for run, times in zip(runs, samples, strict=True):
            started = perf_counter()
            run()
            times.append(1000 * (perf_counter() - started))
    return [times[1:] for times in samples]


def milliseconds(runs: Sequence[Callable[[], object]], repeats: int) -> list[Estimate]:
    return [*map(Estimate.median_of, in_turns(runs, repeats))]
