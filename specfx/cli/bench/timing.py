"""Time several things side by side."""

from collections.abc import Callable, Sequence
from time import perf_counter

from specfx.cli.estimates import Estimate


def milliseconds(runs: Sequence[Callable[[], object]], repeats: int) -> list[Estimate]:
    """Each run's median time after one untimed call. They take turns, to share the noise."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats + 1):
        for run, times in zip(runs, samples, strict=True):
            started = perf_counter()
            run()
            times.append(1000 * (perf_counter() - started))
    return [Estimate.median_of(times[1:]) for times in samples]


def median_milliseconds(runs: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    return [each.value for each in milliseconds(runs, repeats)]
