"""What a backward pass keeps in memory, and what the import costs.

In each expression a and b are polar, x is plain complex, and r and t are real.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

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


def _seconds_to_import(module: str) -> float:
    script = f"from time import time; start = time(); import {module}; print(time() - start)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def _least_reported(calls: Sequence[Callable[[], Any]]) -> list[float]:
    rounds = [[call() for call in calls] for _ in range(4)]
    return [min(column) for column in zip(*rounds, strict=True)]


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
    ours, peer = (partial(_seconds_to_import, name) for name in ("torch_polar", "torch"))
    yield Case("import, with torch's own", 1 / 1.2, ours, [peer], meter=Meter("s", _least_reported))


if __name__ == "__main__":
    main(__doc__, cases)
