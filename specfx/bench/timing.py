"""Time several things side by side."""

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter


def median_milliseconds(runs: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Each run's time after one untimed call. They take turns, to share the noise."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats + 1):
        for run, times in zip(runs, samples, strict=True):
            started = perf_counter()
            run()
            times.append(1000 * (perf_counter() - started))
    return [median(times[1:]) for times in samples]
