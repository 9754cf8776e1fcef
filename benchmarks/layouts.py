"""Broadcast, strided and conjugated operands, products, and backward passes.

In each expression a and b are polar and 600 x 500, and x is plain. `row`, `column` and `one` are
polar and broadcast over those. c and d have a last dimension of 3, and `triple` is one such row.
`keys` is plain, with 8 heads of 32 pairs for each position, and `table` holds a polar rotation for
each position and pair. `tall`, `short`, `e` and `f` are polar, with rows of 16 or 32, and
`pole` is a polar column as long as `tall`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from harness import Case, expression, main, polar_and_plain, same

import torch_polar as tp

ROWS, COLUMNS = 600, 500

TARGETS = {
    **{f"a * {other}": 0.9 for other in ("row", "column", "one", "b.conj()", "wide.T")},
    **{f"a / {other}": 6 for other in ("row", "column", "one", "b.conj()")},
    **{f"x * {other}": 0.9 for other in ("row", "column", "one", "row.conj()")},
    "x * a": 0,
    "x / row": 6,
    "a / x[0]": 1.5,
    "keys * table[:, None]": 0.95,
    "keys[:1] * table[:, None]": 0.95,
    "keys.transpose(1, 2) * table": 0.95,
    "pole * short[0]": 0.9,
    "tall[:, :1] * short[0]": 0.9,
    "tall[:500, None] * short": 0.9,
    "e[:, None] * f[:, :, None]": 0.9,
    "a * 0.5": 0.9,
    "a * r": 0.9,
    "a.T * b.T": 0.9,
    "a[:, ::2] * b[:, ::2]": 0.9,
    "a[:, ::3] * b[:, ::3]": 0.9,
    "c * triple": 0.9,
    "c[:, :2] * triple[:2]": 0.9,
    "c * d[:, :1]": 0.9,
    "c / triple": 3,
    "c[:, :2] / triple[:2]": 3,
    "c / d[:, :1]": 3,
    "a / wide.T": 2,
    "a[:, ::2] ** 0.3": 15,
    **{f"u.cumprod({dim})": 1.5 for dim in (0, 1)},
    **{f"u.prod({dim})": 0.5 for dim in (0, 1, "")},
    "u.view(-1).cumprod(0)": 1.5,
    "u.view(-1, 3).cumprod(1)": 1.5,
    "u.view(-1, 3).cumprod(0)": 1.5,
    "u.view(-1, 3).prod(1)": 0.5,
    "u.view(-1, 3).prod(0)": 0.5,
    "a.real * r": 0,
    "a + x": 0,
    "a.add_(x)": 0.15,  # As it repeats, `a` grows, and the step becomes a short one.
    "b.add_(x).sub_(x)": 0.15,
}
WITH_BACKWARD = {
    "grad((a / b).abs(), (a, b), r)": 4,
    "grad((a ** 0.3).real, a, r)": 12,
    "grad(a * b, (a, b), x)": 0,
    "grad(keys * table.detach()[:, None], keys, keys)": 0.95,
    "grad(a.angle(), a, r)": 0,
    "grad(polar(m, t), (m, t), x)": 0,
    "grad(u.cumprod(1), u, x)": 0,
}


def _values(requires_grad: bool) -> dict[str, tuple[object, object]]:
    shapes = {
        **dict.fromkeys("ab", (ROWS, COLUMNS)),
        **dict.fromkeys("cd", (ROWS * COLUMNS // 3, 3)),
        "wide": (COLUMNS, ROWS),
        "row": (COLUMNS,),
        "column": (ROWS, 1),
        "one": (),
        "triple": (3,),
        "table": (ROWS, 32),
        "tall": (10_000, 32),
        "pole": (10_000, 1),
        "short": (20, 32),
        **dict.fromkeys("ef", (1200, 16)),
    }
    u = tp.cis(torch.randn(ROWS, COLUMNS))
    return {
        **{
            name: polar_and_plain(*shape, requires_grad=requires_grad)
            for name, shape in shapes.items()
        },
        "u": (u.clone().requires_grad_(requires_grad), tp.cart(u).requires_grad_(requires_grad)),
        "x": same(torch.randn(ROWS, COLUMNS, dtype=torch.complex64)),
        "keys": same(
            torch.randn(2, ROWS, 8, 32, dtype=torch.complex64, requires_grad=requires_grad)
        ),
        "r": same(torch.randn(ROWS, COLUMNS)),
        "m": same(torch.rand(ROWS, COLUMNS, requires_grad=requires_grad)),
        "t": same(torch.randn(ROWS, COLUMNS, requires_grad=requires_grad)),
        "polar": (tp.polar, torch.polar),
    }


def _step(name: str, target: float, optimiser: Callable[..., Any], count: int, *shape: int) -> Case:
    pairs = [polar_and_plain(*shape, requires_grad=True) for _ in range(count)]
    for ours, peer in pairs:
        ours.grad = peer.grad = torch.randn(shape, dtype=torch.complex64)
    steps = [optimiser(parameters).step for parameters in zip(*pairs, strict=True)]
    return Case(f"a step of {name}", target, steps[0], steps[1:])


def cases() -> Iterator[Case]:
    for targets, requires_grad in ((TARGETS, False), (WITH_BACKWARD, True)):
        values = _values(requires_grad)
        yield from (expression(source, target, "", **values) for source, target in targets.items())
    yield _step("Adam on `a`", 0.6, torch.optim.Adam, 1, ROWS, COLUMNS)
    yield _step("Adam on 20 small tensors", 0, torch.optim.Adam, 20, 64)
    yield _step(
        "foreach Adam on 20 small tensors", 0, partial(torch.optim.Adam, foreach=True), 20, 64
    )
    yield _step("SGD on `a`", 0, torch.optim.SGD, 1, ROWS, COLUMNS)


if __name__ == "__main__":
    main(__doc__, cases)
