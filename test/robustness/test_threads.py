"""Ops from several Python threads at once, on tensors that they share."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from common import assert_close, assert_same_bits, random_polar

import torch_polar as tp

THREADS = 4


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(THREADS) as executor:
        yield executor
    sys.setswitchinterval(interval)


# Large ops release the GIL, and small ones do not.
@pytest.mark.parametrize("size, rounds", [(16, 200), (40_000, 24)])
def test_threads_get_the_bits_of_one(size, rounds, route, pool):
    shared = random_polar(size, requires_grad=True)
    angles = torch.randn(rounds, size)

    def work(i):
        z = tp.cis(angles[i])
        z *= 1.5
        z.real[::2] += 1
        if i % 2:
            with torch.inference_mode():
                return (z / shared).cumprod(0).clone()
        loss = ((z * shared.conj()) ** 0.5 + shared[i % size]).abs().sum()
        return torch.autograd.grad(loss, shared)[0]

    together = list(pool.map(work, range(rounds)))
    for i, result in enumerate(together):
        assert_same_bits(result, work(i))


def test_threads_go_backward_through_one_graph(route, pool):
    z = random_polar(40_000, dtype=torch.complex128, requires_grad=True)
    loss = (z.sqrt() * z / 3).angle().sum()
    (expected,) = torch.autograd.grad(loss, z, retain_graph=True)
    list(pool.map(lambda _: loss.backward(retain_graph=True), range(16)))
    assert_close(z.grad, 16 * expected)


def test_threads_write_their_own_rows(route, pool):
    z = random_polar(THREADS, 40_000)
    expected = z * 2.0**20

    def work(row):
        for _ in range(20):
            z[row].mul_(2)

    list(pool.map(work, range(THREADS)))
    assert_same_bits(z, expected)
