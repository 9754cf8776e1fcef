"""Times each op through the public API, beside the fastest torch or NumPy spelling of it."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import torch_polar as tp
from torch_polar._timing import seconds_per_call

Call = Callable[[], object]


class Case(NamedTuple):
    name: str
    floor: float  # The least speed-up expected in complex64.
    reals_moved: int  # Read and written, per element.
    ours: Call
    torch: Call
    numpy: Call


def cases(n: int, dtype: torch.dtype) -> list[Case]:
    a, b = torch.randn(2, n, dtype=dtype)
    r, t, p, q = a.abs(), 3 * torch.randn(n, dtype=dtype.to_real()), tp.to_polar(a), tp.to_polar(b)
    x, y, s, u = a.numpy(), b.numpy(), r.numpy(), t.numpy()

    def torch_polar() -> object:
        return torch.complex(r * t.cos(), r * t.sin())

    def numpy_polar() -> object:
        out = np.empty_like(x)
        np.multiply(s, np.cos(u), out=out.real)
        np.multiply(s, np.sin(u), out=out.imag)
        return out

    return [
        Case("polar", 8, 4, lambda: tp.polar(r, t), torch_polar, numpy_polar),
        Case("cart", 4, 4, lambda: tp.cart(p), torch_polar, numpy_polar),
        Case(
            "to_polar",
            5,
            4,
            lambda: tp.to_polar(a),
            lambda: (a.abs(), a.angle()),
            lambda: (np.abs(x), np.angle(x)),
        ),
        Case("mul", 0.9, 6, lambda: p * q, lambda: a * b, lambda: x * y),
        Case("div", 8, 6, lambda: p / q, lambda: a / b, lambda: x / y),
        Case("pow, real", 20, 4, lambda: p**0.3, lambda: a**0.3, lambda: x**0.3),
        Case("pow, complex", 15, 6, lambda: p**q, lambda: a**b, lambda: x**y),
        Case("sqrt", 50, 4, p.sqrt, a.sqrt, lambda: np.sqrt(x)),
        Case("rsqrt", 50, 4, p.rsqrt, a.rsqrt, lambda: 1 / np.sqrt(x)),
        Case("reciprocal", 5, 4, p.reciprocal, a.reciprocal, lambda: np.reciprocal(x)),
        Case("abs", 3, 2, p.abs, a.abs, lambda: np.abs(x)),
        Case("angle", 12, 3, p.angle, a.angle, lambda: np.angle(x)),
        Case("sgn", 6, 4, p.sgn, a.sgn, lambda: np.sign(x)),
        Case("exp", 15, 4, lambda: tp.exp(a), a.exp, lambda: np.exp(x)),
        Case("log", 25, 4, p.log, a.log, lambda: np.log(x)),
    ]


def report(n: int, dtype: torch.dtype, only: list[str]) -> None:
    print(f"\n{n:,} elements of {dtype}, ns per element\n")
    print("| op | ours | torch | NumPy | speed-up | floor | time / copy |\n|---|" + "--:|" * 6)
    for case in cases(n, dtype):
        if only and case.name not in only:
            continue
        source, target = torch.ones(2, n * case.reals_moved // 2, dtype=dtype.to_real())
        calls = [case.ours, case.torch, case.numpy, partial(target.copy_, source)]
        ours, *peers, copy = (1e9 * seconds / n for seconds in seconds_per_call(calls, batch=0.03))
        gain = min(peers) / ours
        floor = (
            f"{case.floor}x{' missed' * (gain < case.floor)}" if dtype == torch.complex64 else ""
        )
        print(
            f"| {case.name} | {ours:.2f} | {peers[0]:.2f} | {peers[1]:.2f} | {gain:.1f}x "
            f"| {floor} | {ours / copy:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="the ops to time (default: all)")
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dtypes", nargs="+", default=["complex64", "complex128"])
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(
        f"torch {torch.__version__}, NumPy {np.__version__}, {tp.cpu_capability()}, "
        f"{options.threads} thread(s)"
    )
    for dtype in options.dtypes:
        report(options.size, getattr(torch, dtype), options.ops)


if __name__ == "__main__":
    main()
