"""Times the recurrences, forward plus backward, beside the fastest way to write each in torch."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_polar as tp
from torch_polar._timing import seconds_per_call

Call = Callable[[], object]
Map = Callable[[Tensor], Tensor]
Layer = tp.nn.UnitaryRNN | tp.nn.EUNN
INPUTS, LENGTH = 10, 120


class Case(NamedTuple):
    name: str
    target: float
    build: Callable[[], dict[str, Call]]  # Ours first.


def training_step(function: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Call:
    grad = torch.randn_like(function())
    return lambda: torch.autograd.grad(function(), leaves, grad)


def plain_modrelu(z: Tensor, bias: Tensor) -> Tensor:
    modulus = z.abs()
    return z * (F.relu(modulus + bias) / (modulus + 1e-5))


def structured(layer: Any) -> Map:
    """h -> W h, factor by factor."""
    if isinstance(layer, tp.nn.EUNN):
        return tp.kernels.transitions.rotations(layer.theta, layer.phi, layer.omega)
    d1, d2, d3 = torch.complex(layer.angles.cos(), layer.angles.sin())
    v1, v2 = F.normalize(torch.view_as_complex(layer.reflections), dim=-1)
    u1, u2 = 2 * v1.conj(), 2 * v2.conj()

    def apply(h: Tensor) -> Tensor:
        h = torch.fft.fft(d1 * h, norm="ortho")
        h = torch.addr(h, h @ u1, v1, alpha=-1).index_select(1, layer.permutation)
        h = torch.fft.ifft(d2 * h, norm="ortho")
        return d3 * torch.addr(h, h @ u2, v2, alpha=-1)

    return apply


def plain_step(apply: Map, h: Tensor, drive: Tensor, bias: Tensor) -> Tensor:
    return plain_modrelu(apply(h) + drive, bias)


def plain_layer(layer: Layer, x: Tensor, dense: bool, step: Any = plain_step) -> Tensor:
    apply = structured(layer)
    if dense:
        apply = partial(torch.mm, mat2=apply(torch.eye(layer.hidden_size, dtype=torch.complex64)))
    drives = torch.view_as_complex((x @ layer.input_weight.flatten(1)).unflatten(-1, (-1, 2)))
    h = torch.zeros_like(drives[0])
    return torch.stack([h := step(apply, h, drive, layer.bias) for drive in drives])


def problem(kind: Callable[..., Any], batch: int, hidden: int) -> tuple[Any, Tensor]:
    return kind(INPUTS, hidden), torch.randn(LENGTH, batch, INPUTS)


def against_plain(layer: Any, x: Tensor, **others: Callable[[], Tensor]) -> dict[str, Call]:
    forms: dict[str, Callable[[], Tensor]] = {
        "ours": lambda: layer(x)[0],
        "structured": partial(plain_layer, layer, x, dense=False),
        "dense": partial(plain_layer, layer, x, dense=True),
    }
    if others:
        forms = {"ours": forms["ours"], **others}
    return {name: training_step(form, [*layer.parameters()]) for name, form in forms.items()}


def layers(kind: Callable[..., Any], batch: int, hidden: int) -> dict[str, Call]:
    return against_plain(*problem(kind, batch, hidden))


def deep(capacity: int, batch: int, hidden: int) -> dict[str, Call]:
    """The structured loop keeps every layer at every step: gigabytes, and several times slower."""
    layer, x = problem(partial(tp.nn.EUNN, capacity=capacity), batch, hidden)
    return against_plain(layer, x, dense=partial(plain_layer, layer, x, dense=True))


def longer(kind: Callable[..., Any], length: int) -> dict[str, Call]:
    """Beside as many steps in sequences of 100: linear time makes the ratio 1."""
    layer, x = kind(INPUTS, 128), torch.randn(length, 20, INPUTS)
    short = training_step(lambda: layer(x[:100])[0], [*layer.parameters()])
    return {
        "ours": training_step(lambda: layer(x)[0], [*layer.parameters()]),
        "in pieces": lambda: [short() for _ in range(length // 100)],
    }


def compiled(kind: Callable[..., Any], batch: int, hidden: int) -> dict[str, Call]:
    layer, x = problem(kind, batch, hidden)
    torch.compiler.reset()
    step = torch.compile(plain_step, fullgraph=True, dynamic=False)
    return against_plain(
        layer,
        x,
        structured=partial(plain_layer, layer, x, False, step),
        dense=partial(plain_layer, layer, x, True, step),
    )


def complextorch(batch: int, hidden: int) -> dict[str, Call]:
    """Its W is dense, the Cayley transform of a skew-Hermitian parameter."""
    from complextorch.nn import UnitaryRNN  # type: ignore[import-not-found]

    (ours, x), theirs = problem(tp.nn.UnitaryRNN, batch, hidden), UnitaryRNN(INPUTS, hidden)
    z = x.to(torch.complex64)
    return {
        "ours": training_step(lambda: ours(x)[0], [*ours.parameters()]),
        "complextorch": training_step(lambda: theirs(z)[0], [*theirs.parameters()]),
    }


def cells(kind: Any, cell_kind: Any, batch: int, hidden: int) -> dict[str, Call]:
    (layer, x), cell = problem(kind, batch, hidden), cell_kind(INPUTS, hidden)

    def loop() -> Tensor:
        h = None
        return torch.stack([h := cell(step, h) for step in x])

    return against_plain(layer, x) | {"ours": training_step(loop, [*cell.parameters()])}


def scans(shape: tuple[int, ...], dim: int, width: int) -> dict[str, Call]:
    """`a` is constant in time, as the FFT needs, and has an entry for each index along `width`."""
    sizes = [size if d == width else 1 for d, size in enumerate(shape)]
    a = torch.polar(torch.tensor(0.99), torch.rand(sizes)).requires_grad_()
    b, length = torch.randn(shape, dtype=torch.complex64, requires_grad=True), shape[dim]

    def loop() -> Tensor:
        h, factor = torch.zeros(()), a.squeeze(dim)
        return torch.stack([h := torch.addcmul(term, factor, h) for term in b.unbind(dim)], dim)

    def convolution() -> Tensor:
        times = torch.arange(length).view([-1 if d == dim else 1 for d in range(b.dim())])
        modulus, angle = (a.abs().log() * times).exp(), a.angle() * times
        kernel = torch.complex(modulus * angle.cos(), modulus * angle.sin())
        spectrum = torch.fft.fft(kernel, 2 * length, dim) * torch.fft.fft(b, 2 * length, dim)
        return torch.fft.ifft(spectrum, dim=dim).narrow(dim, 0, length)

    forms = {"ours": lambda: tp.linear_scan(a, b, dim), "loop": loop, "FFT": convolution}
    return {name: training_step(form, (a, b)) for name, form in forms.items()}


def modrelu() -> dict[str, Call]:
    z = torch.randn(128, 128, dtype=torch.complex64, requires_grad=True)
    bias = torch.randn(128, requires_grad=True)
    forms = {"ours": tp.nn.functional.modrelu, "plain": plain_modrelu}
    return {name: training_step(partial(f, z, bias), (z, bias)) for name, f in forms.items()}


def cases() -> Iterator[Case]:
    main = [(20, 128), (128, 128), (50, 512)]
    uneven = [(20, 100), (128, 100), (128, 127), (50, 200), (50, 500), (50, 509)]
    small = [(1, 8), (1, 128), (1, 512), (1000, 5), (1000, 16)]
    for kind, cell in ((tp.nn.UnitaryRNN, tp.nn.UnitaryRNNCell), (tp.nn.EUNN, tp.nn.EUNNCell)):
        for target, sizes in ((5, main), (3, uneven), (1, small)):
            for size in sizes:
                yield Case(f"{kind.__name__} {size}", target, partial(layers, kind, *size))
        for size in main:
            yield Case(f"{cell.__name__} {size}", 1, partial(cells, kind, cell, *size))
        for size in main:
            yield Case(f"compiled, {kind.__name__} {size}", 1, partial(compiled, kind, *size))
    for capacity, batch in ((8, 128), (32, 128), (128, 20), (128, 128), (128, 512)):
        name = f"capacity {capacity}, EUNN {batch, 128}"
        yield Case(name, 1, partial(deep, capacity, batch, 128))
    for layer in (tp.nn.UnitaryRNN, tp.nn.EUNN, tp.nn.LRU):
        for length in (1000, 10_000):
            yield Case(f"length {length}, {layer.__name__}", 0, partial(longer, layer, length))
    for size in main:
        yield Case(f"complextorch {size}", 1, partial(complextorch, *size))
    for shape, dim, width in [
        ((1024, 4, 128), 0, 2),
        ((1024, 32, 256), 0, 2),
        ((16384, 1, 64), 0, 2),
        ((8, 1024, 64), 1, 2),
        ((8, 64, 1024), 2, 1),
        ((1, 1024), 1, 0),
        ((1, 65536), 1, 0),
    ]:
        yield Case(f"linear_scan {shape}, dim {dim}", 5, partial(scans, shape, dim, width))
    yield Case("modrelu (128, 128)", 3, modrelu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=["UnitaryRNN", "EUNN", "capacity", "length", "linear_scan", "modrelu"],
        help="time the cases whose names start so; 'compiled' and 'complextorch' run only if named",
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {tp.cpu_capability()}, {options.threads} thread(s)\n")
    print("| case | ours, ms | peers, ms | speed-up | target |\n|---|--:|---|--:|--:|")
    for case in cases():
        if not case.name.startswith(tuple(options.names)):
            continue
        forms = case.build()
        ours, *peers = seconds_per_call([*forms.values()], options.rounds)
        gain = min(peers) / ours
        times = ", ".join(f"{n} {1e3 * s:.4g}" for n, s in zip([*forms][1:], peers, strict=True))
        target = f"{case.target}x" + " missed" * (gain < case.target) if case.target else ""
        print(f"| {case.name} | {1e3 * ours:.3g} | {times} | {gain:.1f}x | {target} |", flush=True)


if __name__ == "__main__":
    main()
