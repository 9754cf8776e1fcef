"""Tensors of 256 elements, where the cost of a call is all that counts.

In each expression a, b and u are polar (u on the unit circle), x and g plain complex, r and t real.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness import Call, Case, expression, main, polar_and_plain, same

import torch_polar as tp

SHAPE = (16, 16)
HOT, SPELLED, VIEW, CONVERTS = 1 / 1.5, 0.7, 0.7, 0.6

DIFFERENTIABLE = {
    **dict.fromkeys(("a * b", "a / b", "x * a", "x / a", "a * r", "a * 2.0", "1j * a"), HOT),
    **dict.fromkeys(("1 / a", "a.conj()", "a * b.conj()", "a.angle()", "-a", "a.sqrt()"), HOT),
    **dict.fromkeys(("polar(r, t)", "cis(t)", "exp(x)"), HOT),
    "a.abs()": 1,
    "a ** 0.3": 4,
    "a ** b": 4,
    "a ** 2": HOT,
    **dict.fromkeys(("torch.mul(a, b)", "torch.div(a, b)", "torch.abs(a)"), SPELLED),
    **dict.fromkeys(("torch.angle(a)", "torch.conj(a)", "torch.pow(a, 0.3)"), SPELLED),
    **dict.fromkeys(("a[3]", "a[:, 2:9]", "a.view(-1)", "a.T", "a.unsqueeze(0)"), VIEW),
    **dict.fromkeys(("a.real", "torch.view_as_real(a)", "torch.transpose(a, 0, 1)"), VIEW),
    **dict.fromkeys(
        ("a.transpose(dim0=0, dim1=1)", "a.expand_as(b)", "a.unflatten(1, (4, 4))"), VIEW
    ),
    **dict.fromkeys(
        ("a + b", "x + a", "torch.add(a, b)", "a.sum()", "a @ x", "torch.fft.fft(a)"), CONVERTS
    ),
    **dict.fromkeys(("a.real * r", "a.clone()", "torch.cat((a, b))", "a[:, order]"), CONVERTS),
    "torch.einsum('ij,jk->ik', a, x)": CONVERTS,
}
IN_PLACE = {
    **dict.fromkeys(("a.mul_(u)", "a.div_(u)", "x.mul_(u)", "u.pow_(1)"), HOT),
    "x.add_(u)": CONVERTS,
    "a.add_(u)": CONVERTS,
}


def _values(requires_grad: bool) -> dict[str, tuple[object, object]]:
    t = torch.randn(SHAPE, requires_grad=requires_grad)
    u, one = tp.cis(t.detach()), torch.ones(())
    return {
        "a": polar_and_plain(*SHAPE, requires_grad=requires_grad),
        "b": polar_and_plain(*SHAPE, requires_grad=requires_grad),
        "u": (u, tp.cart(u)),
        "x": same(torch.randn(SHAPE, dtype=torch.complex64, requires_grad=requires_grad)),
        "r": same(torch.rand(SHAPE, requires_grad=requires_grad)),
        "t": same(t),
        "order": same(torch.randperm(SHAPE[1])),
        "polar": (tp.polar, torch.polar),
        "cis": (tp.cis, lambda angle: torch.polar(one, angle)),
        "exp": (tp.exp, torch.exp),
    }


def _with_backward(case: Case) -> Case:
    def trained(forward: Callable[[], Any]) -> Call:
        result = forward()
        gradient = torch.randn(result.shape, dtype=result.dtype)
        return lambda: forward().backward(gradient)

    return case._replace(ours=trained(case.ours), peers=list(map(trained, case.peers)))


def _under_default_device(case: Case) -> Case:
    def repeated(call: Call) -> Call:
        def run() -> None:
            with torch.device("cpu"):  # Entering it costs as much as several calls.
                for _ in range(100):
                    call()

        return run

    return case._replace(ours=repeated(case.ours), peers=list(map(repeated, case.peers)))


def cases() -> Iterator[Case]:
    for source, target in (DIFFERENTIABLE | IN_PLACE).items():
        yield expression(source, target, "", **_values(False))
    for source in ("a * b", "a[3]", "a @ x"):
        label = "100 times under a default device"
        yield _under_default_device(expression(source, CONVERTS, label, **_values(False)))
    for source, target in DIFFERENTIABLE.items():
        # The engine's own time is most of a small backward pass, and no op can be 4x faster.
        case = expression(source, min(target, HOT), "with backward", **_values(True))
        yield _with_backward(case)
    for source in ("(a * 1).mul_(b)", "(a * 1).div_(b)", "(x * 1).mul_(b)", "(a * 1).pow_(0.3)"):
        yield _with_backward(expression(source, HOT, "with backward", **_values(True)))


if __name__ == "__main__":
    main(__doc__, cases)
