"""Operation: what both routes need to know of a pointwise op.

Note [One statement of an op]
An op is stated once, as its primitives and the gradient in each of its operands:

    mul = Operation(pointwise.mul, pointwise.mul_real, pointwise.mul_plain, ...,
                    gradients=[grad * b.conj(), grad * a.conj()])

The annotations of a primitive's twin give the kinds of its operands and of its result. From them
comes a table of the primitive to run for each combination of kinds. Promotion is torch's.

On the dispatched route the Operation itself is the rule, and functions.py can make an autograd
Function of its gradients. The short path copies the table and the gradients at import (see
csrc/short_path/operation.h), and has no code of its own for the op.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_polar._compat import private
from torch_polar._compat.private import Op
from torch_polar.dispatch.operands import Operand, as_planes, as_tensor, plane_dtype, result_dtype
from torch_polar.dispatch.registry import rule
from torch_polar.dispatch.terms import SYMBOLS, Term, grad
from torch_polar.primitives import pointwise
from torch_polar.primitives.devices import may_use_complex
from torch_polar.primitives.primitive import Parts, Planes, Primitive
from torch_polar.tensors import PolarTensor, RealView

OPERATIONS: dict[str, "Operation"] = {}

# The kinds of operand. csrc/short_path/operation.h relies on these values.
REAL, PLAIN, POLAR, REAL_NUMBER, COMPLEX_NUMBER = range(5)


def _kind_of(x: Operand) -> int:
    if isinstance(x, Tensor):
        return POLAR if isinstance(x, PolarTensor) else PLAIN if x.dtype.is_complex else REAL
    return COMPLEX_NUMBER if isinstance(x, complex) else REAL_NUMBER


def _kinds_taken(primitive: Primitive, splits_numbers: bool) -> list[tuple[int, ...]]:
    """Each combination of kinds of operand for which the primitive can be run."""
    if primitive is pointwise.abs:  # It is given only the magnitude of its operand.
        return [(POLAR,)]
    takes = {Tensor: [REAL, REAL_NUMBER], Parts: [PLAIN], Planes: [POLAR]}
    takes[Planes if splits_numbers else Parts].append(COMPLEX_NUMBER)
    forms = primitive.operands.values()
    # Numbers alone do not count, and nor does `plain * 2j`, which would otherwise suit mul_plain.
    needed = {POLAR} if Planes in forms else {REAL, PLAIN}
    return [
        kinds for kinds in itertools.product(*map(takes.__getitem__, forms)) if needed & {*kinds}
    ]


class Operation:
    """A pointwise op, named after its first primitive. See Note [One statement of an op].

    rule_for: The ATen ops for which it is the rule.
    gradients: One for each operand. A term that yields a pair serves both. Without any, a call
        that needs a gradient takes the dispatched route.
    commutes: Whether the operands may change places to suit a primitive.
    splits_numbers: Whether a complex number counts as polar, and not as plain.
    is_backward: Whether it is part of a backward pass: see `fused`.
    """

    def __init__(
        self,
        *primitives: Primitive,
        rule_for: Sequence[Op] = (),
        gradients: Sequence[Term] = (),
        commutes: bool = False,
        splits_numbers: bool = False,
        is_backward: bool = False,
    ) -> None:
        self.name, self.gradients, self.is_backward = primitives[0].name, gradients, is_backward
        # For each combination of kinds: the primitive, and whether the operands change places.
        self.kernels: dict[tuple[int, ...], tuple[Primitive, bool]] = {}
        for primitive in primitives:
            for kinds in _kinds_taken(primitive, splits_numbers):
                if commutes:
                    self.kernels.setdefault(kinds[::-1], (primitive, True))
                self.kernels[kinds] = primitive, False
        read = (symbol for gradient in gradients for symbol in gradient.symbols())
        self.saved = [symbol for symbol in dict.fromkeys(read) if symbol is not grad]
        OPERATIONS[self.name] = self
        rule(*rule_for)(self)

    def __call__(self, *operands: Any) -> Any:
        """Runs the primitive for these operands. Autograd records nothing."""
        primitive, swaps = self.kernels[tuple(map(_kind_of, operands))]
        if self.is_backward:
            dtype = torch.promote_types(plane_dtype(operands[0].dtype), torch.float32)
        else:
            dtype = result_dtype(operands[0], operands[-1])
        conjugated = primitive.conjugated
        if conjugated and not any(map(_is_conjugate, operands)):
            conjugated = None
        tensors: list[Tensor] = []
        forms = primitive.operands.values()
        for x, form in zip(operands[::-1] if swaps else operands, forms, strict=True):
            if form is Planes:
                tensors += x._stored() if conjugated else as_planes(x, dtype)
            else:
                tensors.append(x._magnitude if isinstance(x, PolarTensor) else as_tensor(x))
        result: Any = (
            conjugated(*tensors, dtype) if conjugated else primitive(*tensors, dtype=dtype)
        )
        return PolarTensor._from_planes(result) if primitive.result is Planes else result

    def backward(self, wanted: Sequence[bool], *values: Any) -> tuple[Tensor | None, ...]:
        """The gradients that are wanted, given the values of `grad`, `a`, `b` and `result`."""
        known = dict(zip(SYMBOLS, values, strict=True))
        found = [x.evaluate(known) if wanted[k] else None for k, x in enumerate(self.gradients)]
        return tuple(x[k] if isinstance(x, tuple) else x for k, x in enumerate(found))


def _is_conjugate(x: Operand) -> bool:
    """Whether a kernel may conjugate it as it reads. An exported graph has no kernels."""
    is_lazy = isinstance(x, PolarTensor) and x.is_conj() and not x.is_neg()
    return is_lazy and not torch.compiler.is_exporting()


def fused(
    *primitives: Primitive, commutes: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Term]]:
    """Decorates a differentiable formula for a gradient, which a primitive computes in one pass.

    The result takes terms. A primitive runs if the operands suit it and nothing will differentiate
    or batch the gradient; otherwise the formula does. The gradient has the precision of the first
    operand, and at least single, since autograd may yet sum it over broadcast dimensions.
    """
    operation = Operation(*primitives, commutes=commutes, is_backward=True)

    def suits(*operands: Any) -> bool:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        return (
            not torch.is_grad_enabled()
            and not private.is_transforming()
            and tuple(map(_kind_of, operands)) in operation.kernels
            and not any(isinstance(x, RealView) or private.is_batched(x) for x in tensors)
            and may_use_complex(operands[0].device)
        )

    def decorate(formula: Callable[..., Any]) -> Callable[..., Term]:
        def either(*operands: Tensor) -> Any:
            return (operation if suits(*operands) else formula)(*operands)

        return lambda *operands: Term(either, *operands, name=operation.name)

    return decorate
