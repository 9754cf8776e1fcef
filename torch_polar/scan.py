"""linear_scan."""

import torch
from torch import Tensor

from torch_polar.functions import cart
from torch_polar.kernels.scan import scan
from torch_polar.tensors import PlanarTensor

_DOUBLE = (torch.float64, torch.complex128)


def linear_scan(a: Tensor, b: Tensor, dim: int, initial: Tensor | None = None) -> Tensor:
    """All the states of `h[t] = a[t] * h[t - 1] + b[t]`, where t runs along `dim`.

    `a` and `b` broadcast, and `dim` counts in their joint shape. `initial` is the state before the
    first, 0 by default; it broadcasts to that shape without `dim`. Each may be polar, plain or
    real. The result is plain: complex128 if any of them is in double precision, else complex64.

    >>> linear_scan(torch.tensor(1j), torch.ones(4), dim=0)
    tensor([1.+0.j, 1.+1.j, 0.+1.j, 0.+0.j])
    """
    given = {"a": a, "b": b} if initial is None else {"a": a, "b": b, "initial": initial}
    for name, x in given.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"linear_scan(): {name} must be a tensor, but got {type(x).__name__}")
    device = b.device if b.dim() else a.device
    for name, x in given.items():
        if x.device != device and (x.dim() or not x.is_cpu):
            raise RuntimeError(f"linear_scan(): {name} is on {x.device}, but b is on {b.device}")
    rank = max(a.dim(), b.dim())
    if not -rank <= dim < rank:
        raise IndexError(f"linear_scan(): a and b have {rank} dimensions, so no dimension {dim}")
    dim %= rank
    is_double = any(x.dtype in _DOUBLE for x in given.values())
    dtype = torch.complex128 if is_double else torch.complex64

    def prepared(x: Tensor, rank: int) -> Tensor:
        x = (cart(x) if isinstance(x, PlanarTensor) else x).to(device, dtype)
        return x if x.dim() == rank else x.view(*[1] * (rank - x.dim()), *x.shape)

    a, b = prepared(a, rank), prepared(b, rank)
    if not _broadcasts(a.shape, b.shape):
        b = torch.broadcast_tensors(a, b)[1]
    if initial is None:
        initial = b.new_zeros([1] * rank)
    elif _broadcasts(initial.shape, state := b.shape[:dim] + b.shape[dim + 1 :]):
        initial = prepared(initial, rank - 1).unsqueeze(dim)
    else:
        raise RuntimeError(
            f"linear_scan(): initial has shape {tuple(initial.shape)}, "
            f"which does not broadcast to that of one state, {tuple(state)}"
        )
    return scan(a, b, initial, dim) if b.shape[dim] else a * initial + b


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size == 1 or size == full for size, full in pairs)
