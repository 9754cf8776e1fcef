"""What the benchmarks share: a case, its measurement, and a table of results."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

import torch_polar
from torch_polar._timing import seconds_per_call

Call = Callable[[], object]


class Case(NamedTuple):
    name: str
    target: float  # The least speed-up wanted; 0 if there is none.
    ours: Call
    peers: Sequence[Call]  # The fastest of them counts.


class Result(NamedTuple):
    name: str
    target: float
    ours: float  # Seconds.
    peer: float

    @property
    def speedup(self) -> float:
        return self.peer / self.ours


def measure(case: Case, rounds: int = 7) -> Result:
    ours, *peers = seconds_per_call([case.ours, *case.peers], rounds)
    return Result(case.name, case.target, ours, min(peers))


def table(results: Iterable[Result]) -> None:
    print("| case | ours, µs | peer, µs | speed-up | target |\n|---|--:|--:|--:|--:|")
    for result in results:
        missed = " missed" * (result.speedup < result.target)
        target = f"{result.target:.3g}x{missed}" if result.target else ""
        print(
            f"| {result.name} | {result.ours * 1e6:,.1f} | {result.peer * 1e6:,.1f} "
            f"| {result.speedup:.2f}x | {target} |",
            flush=True,
        )


def start(threads: int = 1) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    print(
        f"torch {torch.__version__}, NumPy {np.__version__}, {torch_polar.cpu_capability()}, "
        f"{threads} thread(s)\n"
    )


def main(description: str | None, cases: Callable[[], Iterable[Case]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "words", nargs="*", help="time only the cases whose names hold one of these"
    )
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    start(options.threads)
    words = options.words or [""]
    table(measure(case) for case in cases() if any(word in case.name for word in words))


def expression(source: str, target: float, label: str = "", **pairs: tuple[object, object]) -> Case:
    """Times one expression twice: with the first of each pair of values, and with the second."""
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
