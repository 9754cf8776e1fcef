"""Tensors that outgrow the caches, and a second thread. It needs 3 GB of memory."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from harness import Call, Case, main

import torch_polar as tp

MILLION = 1_000_000


def _on_threads(threads: int, call: Call) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    call()
    torch.set_num_threads(before)


def _repeat(times: int, call: Call) -> None:
    for _ in range(times):
        call()


def _products() -> Iterator[Case]:
    a, b = torch.randn(2, 8 * MILLION, dtype=torch.complex64)
    p, q, x, y = tp.to_polar(a), tp.to_polar(b), a.numpy(), b.numpy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ComplexHalf support is experimental")
        h, k = p.chalf(), q.chalf()
    yield Case("mul of 8M, against NumPy", 0.95, lambda: p * q, [lambda: x * y])
    yield Case("mul of 8M, against torch", 0, lambda: p * q, [lambda: a * b])
    yield Case("mul of 8M, complex32 against complex64", 1.5, lambda: h * k, [lambda: p * q])


def _threads() -> Iterator[Case]:
    a = torch.randn(2 * MILLION, dtype=torch.complex64)
    p = tp.to_polar(a)
    for name, target, call in (
        ("real pow", 1.7, lambda: p**0.3),
        ("complex pow", 1.7, lambda: p**p),
        ("log", 1.7, p.log),
        ("to_polar", 0, lambda: tp.to_polar(a)),
        ("cart", 0, lambda: tp.cart(p)),
    ):
        two, one = (partial(_on_threads, threads, call) for threads in (2, 1))
        yield Case(f"{name} of 2M, two threads against one", target, two, [one])


def _scaling() -> Iterator[Case]:
    p = tp.cis(torch.randn(MILLION)).repeat(100)
    tenth = p[: 10 * MILLION]
    for name, op in (("mul", lambda z: z * z), ("cart", tp.cart)):
        parts = partial(_repeat, 10, partial(op, tenth))
        yield Case(f"{name} of 100M, against ten of 10M", 0.9, partial(op, p), [parts])


def cases() -> Iterator[Case]:
    yield from _products()
    yield from _threads()
    yield from _scaling()


if __name__ == "__main__":
    main(__doc__, cases, default_malloc=True)  # Each result is then fresh memory, on both sides.
