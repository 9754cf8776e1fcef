"""Timing, for `python -m torch_polar` and the benchmarks."""

import timeit
from collections.abc import Callable, Sequence


def seconds_per_call(
    calls: Sequence[Callable[[], object]], rounds: int = 9, batch: float = 0.01
) -> list[float]:
    """The best of `rounds` batches, each about `batch` seconds long.

    The calls take turns, so that a busy spell on the machine slows them all alike.
    """
    timers = [timeit.Timer(call) for call in calls]
    counts = [max(1, int(batch / min(timer.repeat(2, 1)))) for timer in timers]
    samples = [
        [timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True)]
        for _ in range(rounds)
    ]
    return [min(column) for column in zip(*samples, strict=True)]
