"""Formulas for derivatives, kept as data so that both Python and C++ can evaluate them.

    term = grad * b.conj()                  # Computes nothing yet.
    term.evaluate({grad: x, b: z})          # x * z.conj()

`grad` stands for the gradient of an op's result, `a` and `b` for its operands, and `result` for
its result. For anything that the operators here cannot say, use `Term(function, *operands)`.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor


class Term:
    """Stands for `function(*operands)`, where each operand is a term or a number.

    If `name` is that of an Operation, the short path runs its kernels in place of `function`.
    """

    def __init__(self, function: Any, *operands: "Term | float", name: str = "") -> None:
        self.function, self.name = function, name
        self.operands: list[Term] = [
            x if isinstance(x, Term) else Term(lambda x=x: x) for x in operands
        ]

    def evaluate(self, known: dict["Term", Any]) -> Any:
        """`known` has the values of the symbols, and gains those of the terms on the way."""
        if self not in known:
            known[self] = self.function(*[x.evaluate(known) for x in self.operands])
        return known[self]

    def walk(self) -> Iterator["Term"]:
        for operand in self.operands:
            yield from operand.walk()
        yield self

    def symbols(self) -> list["Term"]:
        """Those that it reads, from left to right."""
        return [term for term in self.walk() if term in SYMBOLS]

    def __mul__(self, other: "Term | float") -> "Term":
        return Term(operator.mul, self, other, name="mul")

    def __truediv__(self, other: "Term | float") -> "Term":
        return Term(operator.truediv, self, other, name="div")

    def __pow__(self, other: "Term | float") -> "Term":
        return Term(operator.pow, self, other, name="pow")

    def __sub__(self, other: "Term | float") -> "Term":
        return Term(operator.sub, self, other)

    def __neg__(self) -> "Term":
        return Term(operator.neg, self, name="neg")

    def abs(self) -> "Term":
        return Term(Tensor.abs, self, name="abs")

    def log(self) -> "Term":
        return Term(Tensor.log, self, name="log")

    def conj(self) -> "Term":
        return Term(
            lambda z: z.conj() if isinstance(z, Tensor) else z.conjugate(), self, name="conj"
        )


SYMBOLS = grad, a, b, result = Term(None), Term(None), Term(None), Term(None)
