"""Random programs of views and writes, run step for step on a polar tensor and on a plain one."""

import contextlib

import pytest
import torch
from common import assert_close, bits, pair
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


def noise(like, shape=None):
    return torch.randn(like.shape if shape is None else shape, dtype=like.dtype)


def indices(a, n):
    return torch.randperm(len(a))[: 1 + n]


def trimmed(b, a):
    """As much of `b` as makes it likely to broadcast to `a`."""
    while b.dim() > a.dim():
        b = b[0]
    sizes = zip(b.shape, a.shape[a.dim() - b.dim() :], strict=True)
    return b[tuple(slice(theirs if mine >= theirs else 1) for mine, theirs in sizes)]


# Each step takes two tensors of the program, and a number from 0 to 3.
READS = {
    "real": lambda a, b, n: a.real,
    "imag": lambda a, b, n: a.imag,
    "conj": lambda a, b, n: a.conj(),
    "view_as_real": lambda a, b, n: torch.view_as_real(a),
    "view_as_complex": lambda a, b, n: torch.view_as_complex(a),
    "pairs": lambda a, b, n: torch.view_as_complex(a.unflatten(-1, (-1, 2))),
    "flat_parts": lambda a, b, n: torch.view_as_real(a).flatten(-2),
    "select": lambda a, b, n: a[n - 1],
    "select_last": lambda a, b, n: a[..., n % 2],
    "slice": lambda a, b, n: a[n:],
    "slice_last": lambda a, b, n: a[..., n % 2 :: 1 + n // 2],
    "transpose": lambda a, b, n: a.transpose(n % 2, -1),
    "adjoint": lambda a, b, n: a.mH,
    "view": lambda a, b, n: a.view(-1, 1 + n),
    "reshape": lambda a, b, n: a.reshape(-1, 1 + n),
    "unsqueeze": lambda a, b, n: a[None],
    "expand": lambda a, b, n: a.expand(2, *a.shape),
    "diagonal": lambda a, b, n: a.diagonal(n - 1),
    "unfold": lambda a, b, n: a.unfold(-1, 2, 1 + n),
    "chunk": lambda a, b, n: a.chunk(2)[n % 2],
    "as_strided": lambda a, b, n: a.as_strided((2, 2), (3 + n, 1), n),
    "detach": lambda a, b, n: a.detach(),
    "data": lambda a, b, n: a.data,
    "resolve": lambda a, b, n: a.resolve_conj().resolve_neg(),
    "contiguous": lambda a, b, n: a.contiguous(),
    "clone": lambda a, b, n: a.clone(),
    "index": lambda a, b, n: a[indices(a, n)],
    "mul": lambda a, b, n: a * trimmed(b, a),
    "add": lambda a, b, n: a + trimmed(b, a),
    "scale": lambda a, b, n: a / 2,
    "square": lambda a, b, n: a**2,
    "transpose_": lambda a, b, n: a.transpose_(0, -1),
    "unsqueeze_": lambda a, b, n: a.unsqueeze_(0),
}
# These write to the first tensor.
WRITES = {
    "mul_": lambda a, b, n: a.mul_(b),
    "add_": lambda a, b, n: a.add_(b, alpha=n),
    "copy_": lambda a, b, n: a.copy_(b),
    "assign": lambda a, b, n: a.__setitem__(..., b),
    "mul_out": lambda a, b, n: torch.mul(b, noise(a), out=a),
    "neg_out": lambda a, b, n: torch.neg(b.expand_as(a), out=a),
    "sub_out": lambda a, b, n: torch.sub(noise(a), b, out=a),
    "mul_plain_": lambda a, b, n: a.mul_(noise(a)),
    "mul_number_": lambda a, b, n: a.mul_((2, -1, 0.5j, 1 - 1j)[n]),
    "div_": lambda a, b, n: a.div_(3 + noise(a).abs()),
    "pow_": lambda a, b, n: a.pow_(2),
    "neg_": lambda a, b, n: a.neg_(),
    "conj_": lambda a, b, n: a.conj_physical_(),
    "zero_": lambda a, b, n: a.zero_(),
    "fill_": lambda a, b, n: a.fill_(n - 1.5),
    "normal_": lambda a, b, n: a.normal_(),
    "copy_plain_": lambda a, b, n: a.copy_(noise(a)),
    "set_real": lambda a, b, n: setattr(a, "real", noise(a.real)),
    "set_masked": lambda a, b, n: a.__setitem__(torch.rand(a.shape) < 0.5, n),
    "set_rows": lambda a, b, n: a.__setitem__(indices(a, n), b.clone()[:1]),
    "index_add_": lambda a, b, n: a.index_add_(
        0, torch.tensor([0, 0]), noise(a, (2, *a.shape[1:]))
    ),
    "tril_": lambda a, b, n: a.tril_(),
    "foreach": lambda a, b, n: torch._foreach_add_([a], [noise(a)]),
}
# Torch's own gradients are wrong for as_strided beyond a view, and for a restrided real view.
NOT_DIFFERENTIATED = {"as_strided", "transpose_", "unsqueeze_"}
READS_SECOND = {"mul_", "add_", "copy_", "assign", "mul_out", "neg_out", "sub_out"}

recent, small = st.integers(0, 5), st.integers(0, 3)
names = st.sampled_from([*READS, *WRITES, *list(READS)[:7]])
programs = st.lists(st.tuples(names, recent, recent, small, small), min_size=6, max_size=24)


def addresses(tensor):
    """Of the real and imaginary parts that a plain tensor covers, in order."""
    tensor = tensor.detach()
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    found = torch.arange(size).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return torch.stack((2 * found, 2 * found + 1), -1) if tensor.is_complex() else found[..., None]


def is_defined(name, target, source):
    """Torch misses some overlaps, and its result then depends on the order of its loop."""
    written = addresses(target)
    if written.unique().numel() < written.numel():
        return False
    if name not in READS_SECOND or not torch._C._is_alias_of(target, source):
        return True
    read = addresses(source)
    return torch.equal(read, written) or set(read.flatten().tolist()).isdisjoint(
        written.flatten().tolist()
    )


def attempt(function, *args):
    try:
        return function(*args), None
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        return None, error


def run_step(name, pool, i, j, n, seed, grad_mode):
    torch.manual_seed(seed)
    with torch.set_grad_enabled(grad_mode):
        a, b = pool[-1 - i % len(pool)], pool[-1 - j % len(pool)]
        return READS[name](a, b, n) if name in READS else WRITES[name](a, trimmed(b, a), n)


def assert_alike(polar, plain):
    scale = max(t.detach().abs().max().item() for t in plain if t.numel())
    for a, b in zip(polar, plain, strict=True):
        assert_close(a.detach(), b.detach(), rtol=0, atol=1e-11 * max(scale, 1))
        assert (a.is_conj(), a.is_neg()) == (b.is_conj(), b.is_neg())


def weighted_sum(pool):
    torch.manual_seed(0)
    return sum((t * noise(t)).sum().real for t in pool)


@pytest.mark.parametrize("mode", ["no_grad", "grad", "inference"])
@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(program=programs)
def test_random_programs(route, mode, program):
    torch.manual_seed(0)
    leaves = pair(3, 4, dtype=torch.complex128, requires_grad=mode == "grad")
    polar, plain = ([leaf.clone()] for leaf in leaves)
    stored, reference = polar[0].detach().view(-1), plain[0].detach()
    with torch.inference_mode() if mode == "inference" else contextlib.nullcontext():
        for seed, (name, i, j, n, quiet) in enumerate(program):
            if mode == "grad" and name in NOT_DIFFERENTIATED:
                continue
            before = bits(stored)
            grad_mode = mode == "grad" and (name in READS or quiet > 0)
            expected, error = attempt(run_step, name, plain, i, j, n, seed, grad_mode)
            a, b = (plain[-1 - k % len(plain)] for k in (i, j))
            if name in WRITES and not error:
                b = trimmed(b.detach(), a) if name in READS_SECOND else b
                if not is_defined(name, a, b):
                    return
            actual, our_error = attempt(run_step, name, polar, i, j, n, seed, grad_mode)
            assert type(our_error) is type(error), (name, our_error, error)
            if name in READS and not error:
                polar.append(actual)
                plain.append(expected)
            assert_alike(polar, plain)
            untouched = torch.ones(12, dtype=torch.bool)
            if name in WRITES and torch._C._is_alias_of(a, reference):
                untouched[addresses(a).flatten() // 2] = False
            assert torch.equal(bits(stored)[untouched], before[untouched])
    if mode == "grad":
        (_, our_error), (_, error) = (
            attempt(lambda pool: weighted_sum(pool).backward(), pool) for pool in (polar, plain)
        )
        assert type(our_error) is type(error), (our_error, error)
        if not error:
            assert type(leaves[0].grad) is torch.Tensor
            assert_alike([leaves[0].grad], [leaves[1].grad])
