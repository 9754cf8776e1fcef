"""Each op on a million elements, beside the fastest of torch, NumPy and, if installed, JAX."""

import importlib.util
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from harness import Call, Case, main

import torch_polar as tp

SIZE = 1_000_000


def _in_jax(*operands: torch.Tensor) -> dict[str, Call]:
    if not importlib.util.find_spec("jax"):
        print("JAX is not installed, so it is not among the peers.", file=sys.stderr)
        return {}
    import ops_jax

    return ops_jax.peers(*operands)


def cases_in(dtype: torch.dtype) -> Iterator[Case]:
    a, b = torch.randn(2, SIZE, dtype=dtype)
    p, q = tp.to_polar(a), tp.to_polar(b)
    r, t = a.abs(), 3 * torch.randn(SIZE, dtype=dtype.to_real())
    # Copies, or NumPy alone would find its operands left in the cache by the call before.
    x, y, s, u = (tensor.numpy().copy() for tensor in (a, b, r, t))

    def torch_polar() -> object:
        return torch.complex(r * t.cos(), r * t.sin())

    def numpy_polar() -> object:
        out = np.empty_like(x)
        np.multiply(s, np.cos(u), out=out.real)
        np.multiply(s, np.sin(u), out=out.imag)
        return out

    # The least speed-up in complex64, the reals read and written per element, ours, torch, NumPy.
    ops: dict[str, tuple[float, int, Call, Call, Call]] = {
        "polar": (8, 4, lambda: tp.polar(r, t), torch_polar, numpy_polar),
        "cart": (4, 4, lambda: tp.cart(p), torch_polar, numpy_polar),
        "to_polar": (
            5,
            4,
            lambda: tp.to_polar(a),
            lambda: (a.abs(), a.angle()),
            lambda: (np.abs(x), np.angle(x)),
        ),
        "mul": (0.9, 6, lambda: p * q, lambda: a * b, lambda: x * y),
        "div": (8, 6, lambda: p / q, lambda: a / b, lambda: x / y),
        "real pow": (20, 4, lambda: p**0.3, lambda: a**0.3, lambda: x**0.3),
        "complex pow": (15, 6, lambda: p**q, lambda: a**b, lambda: x**y),
        "sqrt": (50, 4, p.sqrt, a.sqrt, lambda: np.sqrt(x)),
        "rsqrt": (50, 4, p.rsqrt, a.rsqrt, lambda: 1 / np.sqrt(x)),
        "reciprocal": (5, 4, p.reciprocal, a.reciprocal, lambda: np.reciprocal(x)),
        "abs": (3, 2, p.abs, a.abs, lambda: np.abs(x)),
        "angle": (12, 3, p.angle, a.angle, lambda: np.angle(x)),
        "sgn": (6, 4, p.sgn, a.sgn, lambda: np.sign(x)),
        "exp": (15, 4, lambda: tp.exp(a), a.exp, lambda: np.exp(x)),
        "log": (25, 4, p.log, a.log, lambda: np.log(x)),
    }
    in_jax = _in_jax(a, b, r, t)
    for name, (floor, reals, ours, *peers) in ops.items():
        if in_jax:
            peers.append(in_jax[name])
        source, target = torch.ones(2, SIZE * reals // 2, dtype=dtype.to_real())
        yield Case(
            f"{name}, {str(dtype).removeprefix('torch.')}",
            floor if dtype == torch.complex64 else 0,
            ours,
            peers,
            partial(target.copy_, source),
        )


def cases() -> Iterator[Case]:
    yield from cases_in(torch.complex64)
    yield from cases_in(torch.complex128)


if __name__ == "__main__":
    main(__doc__, cases)
