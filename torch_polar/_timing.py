"""Timing, for `python -m torch_polar` and the benchmarks."""

import timeit
from collections.abc import Callable, Sequence

import numpy as np


def seconds_per_call(
    calls: Sequence[Callable[[], object]], rounds: int = 9, batch: float = 0.01
) -> list[float]:
    """The calls take turns for `rounds` rounds, each for about `batch` seconds at a time.

    A shared machine's speed can halve from one second to the next, so the calls are compared only
    within a round. The result is the median of those comparisons, at the best round's speed.
    """
    timers = [timeit.Timer(call) for call in calls]
    counts = [max(1, int(batch / min(timer.repeat(2, 1)))) for timer in timers]
    logs = np.log(
        [
            [timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True)]
            for _ in range(rounds)
        ]
    )
    slowness = logs.mean(1, keepdims=True)
    return [*map(float, np.exp(np.median(logs - slowness, 0) + slowness.min()))]
