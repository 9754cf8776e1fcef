"""What the benchmarks share: a case, its measurement, and a table of results."""

import argparse
import ctypes
import json
import platform
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import torch_polar
from torch_polar._timing import seconds_per_call

Call = Callable[[], object]


class Meter(NamedTuple):
    unit: str
    read: Callable[[Sequence[Call]], list[float]]  # What each call costs.


TIME = Meter("s", seconds_per_call)


class Case(NamedTuple):
    name: str
    target: float  # The least ratio wanted; 0 if there is none.
    ours: Call
    peers: Sequence[Call]  # The best of them counts.
    copy: Call | None = None  # Moves as many bytes as ours must, and computes nothing.
    meter: Meter = TIME


class Result(NamedTuple):
    name: str
    target: float
    ours: float
    peer: float
    copy: float | None = None
    unit: str = TIME.unit

    @property
    def speedup(self) -> float:
        return self.peer / self.ours


def measure(case: Case) -> Result:
    ours, *others = case.meter.read([case.ours, *case.peers, *filter(None, [case.copy])])
    copy = others.pop() if case.copy else None
    return Result(case.name, case.target, ours, min(others), copy, case.meter.unit)


def _amount(value: float, unit: str) -> str:
    prefixes = ((1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "µ"))
    scale, prefix = next((pair for pair in prefixes if value >= 0.9995 * pair[0]), prefixes[-1])
    return f"{value / scale:.3g} {prefix}{unit}"


def table(results: Iterable[Result]) -> None:
    print("| case | ours | peer | peer / ours | target | ours / copy |\n|---|" + "--:|" * 5)
    for result in results:
        missed = " missed" * (result.speedup < result.target)
        target = f"{result.target:.3g}x{missed}" if result.target else ""
        copies = f"{result.ours / result.copy:.1f}" if result.copy else ""
        ours, peer = (_amount(value, result.unit) for value in (result.ours, result.peer))
        print(f"| {result.name} | {ours} | {peer} | {result.speedup:.2f}x | {target} | {copies} |")


def setting(threads: int) -> str:
    return (
        f"torch {torch.__version__}, NumPy {np.__version__}, {torch_polar.cpu_capability()}, "
        f"{threads} thread{'s' * (threads > 1)}"
    )


def start(threads: int = 1) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    print(setting(threads), end="\n\n")


def _keep_freed_memory() -> None:
    """By default glibc hands freed memory back or keeps it, as the order of past allocations
    happens to fall, and the page faults then change either side's time by up to a half."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)  # The most that it would reach by itself.


def main(
    description: str | None,
    cases: Callable[[], Iterable[Case]],
    summarise: Callable[[list[Result]], Iterable[Result]] = lambda results: (),
    default_malloc: bool = False,
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "words", nargs="*", default=[""], help="run only the cases whose names hold one of these"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--default-malloc",
        action="store_true",
        default=default_malloc,
        help="let glibc hand freed memory back to the system",
    )
    parser.add_argument("--json", type=Path, help="write the results here, not to the screen")
    options = parser.parse_args()
    if platform.libc_ver()[0] == "glibc" and not options.default_malloc:
        _keep_freed_memory()
    start(options.threads)
    results = [measure(c) for c in cases() if any(word in c.name for word in options.words)]
    results += summarise(results)
    if options.json:
        options.json.write_text(json.dumps(results))
    else:
        table(results)


def expression(source: str, target: float, label: str = "", **pairs: tuple[object, object]) -> Case:
    """Runs one expression twice: with the first of each pair of values, and with the second."""
    calls = [
        eval(
            f"lambda: {source}",
            {"torch": torch, "F": torch.nn.functional, "grad": torch.autograd.grad}
            | {name: pair[side] for name, pair in pairs.items()},
        )
        for side in (0, 1)
    ]
    return Case(f"`{source}`" + (f", {label}" if label else ""), target, calls[0], calls[1:])


def polar_and_plain(*shape: int, requires_grad: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    z = torch.randn(shape, dtype=torch.complex64)
    return torch_polar.to_polar(z).requires_grad_(requires_grad), z.requires_grad_(requires_grad)


def same(value: object) -> tuple[object, object]:
    return value, value
