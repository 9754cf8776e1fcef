"""Compiled polar programs, beside plain torch (eager or compiled) and beside their eager form."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from harness import Case, main, polar_and_plain
from torch import Tensor

import torch_polar as tp

SIZE = 2_000_000
Program = Callable[..., Tensor]


def chain(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b * c.conj() * a * b


# a, b and c are polar, x is plain, r is real.
PROGRAMS: dict[str, Program] = {
    "a * b": lambda a, b, c, x, r: a * b,
    "(a / b).sqrt() * r": lambda a, b, c, x, r: (a / b).sqrt() * r,
    "(a * b).angle()": lambda a, b, c, x, r: (a * b).angle(),
    "-a.sgn()": lambda a, b, c, x, r: -a.sgn(),
    "a**0.3 * cis(r)": lambda a, b, c, x, r: a**0.3 * tp.cis(r),
    "x * a": lambda a, b, c, x, r: x * a,
    "(a + b).abs()": lambda a, b, c, x, r: (a + b).abs(),
    "a.real * r": lambda a, b, c, x, r: a.real * r,
    "(a / b).abs()": lambda a, b, c, x, r: (a / b).abs(),
}


def with_backward(program: Program, grad: Tensor, *values: Tensor) -> Callable[[], Any]:
    return lambda: torch.autograd.grad(program(*values), values, grad, allow_unused=True)


def cases() -> Iterator[Case]:
    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
    compile = partial(torch.compile, fullgraph=True, dynamic=False)
    ours, plain = zip(*(polar_and_plain(SIZE) for _ in range(3)), strict=True)
    yield Case(
        "compiled `a * b * c.conj() * a * b`, against plain",
        2.5,
        partial(compile(chain), *ours),
        [partial(chain, *plain), partial(compile(chain), *plain)],
    )
    values = [*ours, plain[0], torch.randn(SIZE)]
    leaves = [value.detach().requires_grad_() for value in values]
    for source, program in PROGRAMS.items():
        name = f"compiled `{source}`, against polar eager"
        yield Case(name, 1, partial(compile(program), *values), [partial(program, *values)])
        grad = torch.randn_like(program(*values))
        yield Case(
            f"{name}, with backward",
            1,
            with_backward(compile(program), grad, *leaves),
            [with_backward(program, grad, *leaves)],
        )


if __name__ == "__main__":
    main(__doc__, cases)
