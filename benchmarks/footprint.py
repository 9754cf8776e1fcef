"""What a backward pass keeps in memory, and what the import costs.

In each expression a and b are polar, x is plain complex, and r and t are real.
"""

import subprocess
import sys
from collections.abc import Iterator, Sequence

import torch
from harness import Call, Case, Meter, expression, main, polar_and_plain, same

import torch_polar as tp

SIZE = 300_000
EXPRESSIONS = (
    *("a * b", "a / b", "x * a", "x / a", "a * r", "a ** 0.3", "a ** b", "a.sqrt()", "a.exp()"),
    *("a.log()", "a.abs()", "a.angle()", "a.sgn()", "a.cumprod(0)", "a.prod()", "a @ x"),
    *("polar(r, t)", "exp(x)", "(a / b).abs()", "(a ** 0.3).real", "a.real * r"),
)


def _bytes_saved(call: Call) -> float:
    """A polar tensor's own storage has the size of its two planes, and is shared by its views."""
    storages = {}

    def record(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() > 1:
            storage = tensor.untyped_storage()
            storages[id(storage)] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        call()
    return sum(storage.nbytes() for storage in storages.values())


def _seconds_to_import(modules: Sequence[Call]) -> list[float]:
    """From the start of one interpreter's imports, which come in the opposite order."""
    steps = (f"import {module()}; print(time() - start)" for module in reversed(modules))
    script = "; ".join(("from time import time; start = time()", *steps))
    runs = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(3)]
    return min([*map(float, reversed(run))] for run in runs)


def cases() -> Iterator[Case]:
    values = {
        **{name: polar_and_plain(SIZE, requires_grad=True) for name in "ab"},
        **{name: same(torch.rand(SIZE, requires_grad=True)) for name in "rt"},
        "x": same(torch.randn(SIZE, dtype=torch.complex64, requires_grad=True)),
        "polar": (tp.polar, torch.polar),
        "exp": (tp.exp, torch.exp),
    }
    saved = Meter("B", lambda calls: list(map(_bytes_saved, calls)))
    for source in EXPRESSIONS:
        yield expression(source, 1, "saved for backward", **values)._replace(meter=saved)
    meter = Meter("s", _seconds_to_import)
    name = "import of torch and torch_polar, against torch alone"
    yield Case(name, 1 / 1.2, lambda: "torch_polar", [lambda: "torch"], meter=meter)


if __name__ == "__main__":
    main(__doc__, cases)
