"""The calls that take the short path, which takes small ops from Python straight to the kernels.

It is in csrc/short_path/, and steps aside for anything unusual: modes, functorch, tracing, other
subclasses. Results have the bits of the dispatched route, but for an einsum that multiplies a polar
operand by a plain one. Gradients may differ in rounding wherever an op has a plain or a real
operand, or converts, since one route runs our product kernels where the other runs torch's.

A *route* serves all that goes by one name: torch's function, the method, the operator and the op.
It is a list of the short path's functions, which are tried in turn.
"""

import collections
import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_polar import conversion_counts, primitives
from torch_polar._compat import private
from torch_polar.autograd.overrides import override
from torch_polar.dispatch.operations import OPERATIONS
from torch_polar.dispatch.stand_ins import ADDITIVE
from torch_polar.dispatch.terms import SYMBOLS
from torch_polar.tensors import PolarTensor, RealView, written_parts

# Methods and attributes that read no values, so the short path skips __torch_function__ for them.
_METADATA = """
    shape dtype device ndim requires_grad is_leaf grad_fn grad is_cuda is_cpu size dim numel stride
    storage_offset is_complex is_floating_point is_contiguous is_conj is_neg is_inference
    layout is_nested is_sparse is_meta is_quantized itemsize element_size
"""

# Their arguments are read by the schema of the op.
_VIEWS = """
    alias detach conj _conj real imag view_as_real view _unsafe_view _reshape_alias view_as reshape
    flatten unflatten squeeze unsqueeze expand expand_as broadcast_to t T mT H mH adjoint permute
    transpose swapaxes swapdims movedim moveaxis select slice narrow diagonal unfold unbind chunk
    split split_with_sizes
"""
_OP_BEHIND = {"T": "numpy_T", "H": "matrix_H"}

# The names that each general function serves; csrc/short_path/functions.h lists those. They call
# torch's own function, so they accept whatever arguments that does. One that converts must never
# write an operand, nor return one or a view of one.
FAMILIES = {
    "get_item": "__getitem__",
    "index_planes": "__getitem__",
    "move_planes": """
        clone reshape flatten cat concat concatenate stack flip roll repeat index_select gather take
        masked_select tile hstack vstack diag_embed contiguous fft_fftshift fft_ifftshift
    """,
    "convert_linear": """
        add sub subtract rsub sum mean cumsum diff trace eq ne equal isclose allclose
        fft_fft fft_ifft fft_fft2 fft_ifft2 fft_fftn fft_ifftn fft_irfft fft_irfft2 fft_irfftn
    """,
    "convert": """
        matmul mm bmm mv dot vdot addmm addmv baddbmm linear addcmul addcdiv
        lerp sin cos tan sinh cosh tanh sigmoid var std matrix_exp linalg_matmul linalg_matrix_exp
        tensordot linalg_multi_dot linalg_inv complex atan2 hypot mse_loss
        fft_rfft fft_rfft2 fft_rfftn
    """,
    "convert_real_views": "mul div pow square neg abs sqrt exp log clone cat concat stack",
    "write_in_place": "lerp_ _foreach_lerp_ _foreach_mul_",
    "add_step": "add_",
    "add_in_place": " ".join(ADDITIVE),
    "add_to_plain": "add_ sub_",
}

# The short path's functions that the package calls itself, through `primitives.shortcut`.
_SHORTCUTS = "polar exp to_polar cart modrelu from_planes serve serve_op"


def _functions_named(name: str) -> list[Callable[..., Any]]:
    module, _, rest = name.partition("_")
    if module in ("fft", "linalg"):
        return [getattr(getattr(torch, module), rest)]
    found = [vars(torch).get(name), getattr(Tensor, name, None)]
    return [*filter(callable, found if any(found) else [vars(torch.nn.functional).get(name)])]


def _routes() -> list[tuple[str, list[str], list[Any]]]:
    """For each route: its name, its functions, and the keys that lead to it."""
    routes = collections.defaultdict[str, list[str]](list, {name: [] for name in _METADATA.split()})
    for name, operation in OPERATIONS.items():
        if hasattr(Tensor, name):
            routes[name].append(name)
            if len(operation.gradients) == 2:
                routes[f"{name}_"].append(f"{name}_")
    for name in _VIEWS.split():
        routes[name] += private.overloads_of(f"aten::{_OP_BEHIND.get(name, name)}")
    for family, names in FAMILIES.items():
        for name in names.split():
            routes[name].append(family)
    return [
        *((name, functions, [name, *_functions_named(name)]) for name, functions in routes.items()),
        *((name, [name], [name]) for name in ("convert", "write_back", "add_back")),
    ]


@functools.lru_cache(1024)
def _has_sum(equation: str) -> bool:
    """Whether an einsum sums over some letter. If not, its result may be polar, or a view."""
    operands, arrow, result = equation.partition("->")
    letters = [x for x in operands if x in string.ascii_letters]
    return not {*result}.issuperset(letters) if arrow else len({*letters}) < len(letters)


@override(torch.einsum)
def einsum(equation: Any, *operands: Any) -> Any:
    """Converts if the result is sure to be plain."""
    is_mixed = any(type(x) is Tensor and x.is_complex() for x in operands)
    if not isinstance(equation, str) or not (is_mixed or _has_sum(equation)):
        return NotImplemented
    if len(operands) == 2:  # Torch's Python wrapper has no order of contraction to choose.
        return primitives.shortcut(
            "serve", "convert", private.native_einsum, (equation, operands), {}
        )
    return primitives.shortcut("serve", "convert", torch.einsum, (equation, *operands), {})


# Torch builds the next three from views and a pointwise op, each of which would be dispatched.
@override(torch.kron, Tensor.kron)
def kron(*operands: Any, **kwargs: Any) -> Any:
    if kwargs or not all(type(x) in (Tensor, PolarTensor) and x.is_contiguous() for x in operands):
        return NotImplemented
    a, b = operands
    if a.dim() != b.dim() or a.dim() == 0:
        return NotImplemented
    rows = a.view([size for n in a.shape for size in (n, 1)])
    product = rows * b.view([size for n in b.shape for size in (1, n)])
    sizes = [m * n for m, n in zip(a.shape, b.shape, strict=True)]
    result = primitives.shortcut("serve", "_unsafe_view", None, (product, sizes), {})
    return private.untracked_view(product, sizes) if result is NotImplemented else result


@override(torch.outer, Tensor.outer)
def outer(*operands: Any, **kwargs: Any) -> Any:
    if kwargs or not all(type(x) in (Tensor, PolarTensor) and x.dim() == 1 for x in operands):
        return NotImplemented
    return operands[0][:, None] * operands[1]


@override(torch.square, Tensor.square)
def square(*operands: Any, **kwargs: Any) -> Any:
    return NotImplemented if kwargs else operands[0].pow(2)


def _trace_backward(
    compiler: Any, name: str, wanted: Sequence[bool], is_real: Sequence[bool], tensors: list[Any]
) -> Sequence[Tensor]:
    """Adds a node of the short path to the graph that compiled autograd is tracing."""

    def backward(tensors: list[Any]) -> list[Tensor | None]:
        if tensors[0] is None:
            return [None] * len(wanted)
        found = OPERATIONS[name].backward(wanted, *tensors)
        return [x.real if x is not None and is_real[k] else x for k, x in enumerate(found)]

    return private.call_in_compiled_autograd(compiler, name, backward, tensors, len(wanted))


private.never_compile_alone(_trace_backward)


def install(native: Any) -> None:
    """Puts the short path in front of the tensor types. Every Operation must exist by now."""
    primitives.SHORTCUTS |= native.install(
        polar_type=PolarTensor,
        real_view_type=RealView,
        device_mode_type=private.DeviceMode,
        routes=_routes(),
        shortcuts=_SHORTCUTS.split(),
        trackers=conversion_counts.trackers,
        kept_parts=written_parts.KEPT,
        operations=OPERATIONS,
        symbols=SYMBOLS,
        trace_backward=_trace_backward,
        torch_function=PolarTensor.__torch_function__,
    )
