"""Times layers, scans, kernels, ops and whole programs on a GPU, beside their peers.

Where the peer is a copy of as many bytes, the speed-up is the share of the device's bandwidth that
is reached. accelerated-scan is a peer too, if it is installed.
"""

import argparse
import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import recurrent_plain
import torch
from harness import Call, Case, Meter, Result, expression, measure, same, start, table
from programs import PROGRAMS
from torch import Tensor

import torch_polar as tp
from torch_polar._timing import seconds_per_call
from torch_polar.primitives import pointwise
from torch_polar.primitives.primitive import Parts, Planes, Primitive
from torch_polar.recurrent import activation

QUEUED = 8  # Calls between two waits for the device, so that it seldom waits for the host.
SLOW = Meter("s", partial(seconds_per_call, rounds=3))  # For calls of thousands of launches.
TARGETS = {
    "a * b": 0.9,
    "a * plain": 0.9,
    "a * r": 0.9,
    "a / b": 0.9,
    "a ** 0.3": 2,
    "a ** b": 2,
    "a.abs()": 2,
    **{f"a.{name}()": 0.9 for name in ("angle", "exp", "log", "reciprocal", "sgn", "sqrt")},
    "polar(r, r)": 0.9,
    "a.prod()": 0,
    "a.cumprod(0)": 0,
    "a.view(4096, -1).prod(1)": 0,
    "a.view(4096, -1).cumprod(1)": 0,
    "a.view(-1, 4096).cumprod(0)": 0,
    "a.mul_(b)": 0.9,  # Last, since it changes `a`.
}


def kernels(plain: Tensor) -> Iterator[Case]:
    def operand(kind: type) -> list[Tensor]:
        if kind is Parts:
            return [torch.randn_like(plain)]
        return [torch.rand_like(plain.real) for _ in range(2 if kind is Planes else 1)]

    for name, primitive in (vars(pointwise) | vars(activation)).items():
        if isinstance(primitive, Primitive):
            inputs = [tensor for kind in primitive.operands.values() for tensor in operand(kind)]
            call = partial(primitive.op, *inputs, torch.float32)
            outputs = result if isinstance(result := call(), tuple) else (result,)
            moved = sum(tensor.nbytes for tensor in (*inputs, *outputs))
            source, target = plain.new_ones((2, moved // 16))
            yield Case(f"kernel {name}", 0.85, call, [partial(target.copy_, source)])


def ops(plain: Tensor) -> Iterator[Case]:
    a, b = ((tp.to_polar(z), z) for z in (torch.randn_like(plain), torch.randn_like(plain)))
    r, polar = same(plain.abs()), (tp.polar, torch.polar)
    for source, target in TARGETS.items():
        yield expression(source, target, a=a, b=b, plain=same(plain), r=r, polar=polar)
    unit = torch.randn_like(plain).sgn().view(4096, -1)
    leaves = tp.to_polar(unit).requires_grad_(), unit.requires_grad_()
    ours, peer = (training_step(partial(torch.cumprod, z, 1), [z]) for z in leaves)
    yield Case("`a.view(4096, -1).cumprod(1)` and its gradient", 0, ours, [peer])


def training_step(function: Callable[[], Tensor], leaves: Iterable[Tensor]) -> Call:
    leaves, gradient = [*leaves], torch.randn_like(tp.cart(function().detach()))
    return lambda: torch.autograd.grad(function(), leaves, gradient)


def as_graph(call: Call) -> Call:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()  # Libraries must have made their plans and workspaces before the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        call()
    return graph.replay


def output_of(layer: torch.nn.Module, x: Tensor) -> Tensor:
    return layer(x)[0]


def layers(device: torch.device, small: bool) -> Iterator[Case]:
    """Forward plus backward. The peer is the faster of two forms: factor by factor, or dense."""
    length, sizes = (3, [(2, 8)]) if small else (120, [(20, 128), (128, 128), (50, 512)])
    for kind, (batch, units) in itertools.product((tp.nn.UnitaryRNN, tp.nn.EUNN), sizes):
        layer, x = kind(10, units).to(device), torch.randn(length, batch, 10, device=device)
        forms = recurrent_plain.structured, recurrent_plain.multiplied_out
        functions = [partial(recurrent_plain.layer, layer, x, form) for form in forms]
        ours = training_step(partial(output_of, layer, x), layer.parameters())
        peers = [training_step(function, layer.parameters()) for function in functions]
        name = f"{kind.__name__} {batch, units}"
        yield Case(f"{name}, torch", 20, ours, peers, meter=SLOW)
        if device.type == "cuda":
            yield Case(f"{name}, torch as a CUDA graph", 4, ours, [*map(as_graph, peers)])


def scans(device: torch.device, small: bool) -> Iterator[Case]:
    """Forward plus backward, with a factor for each step: 5 tensors are read, and 3 written."""
    batch, states, length = (2, 4, 64) if small else (8, 256, 16384)
    for dim, shape in (1, (batch, length, states)), (2, (batch, states, length)):
        a, b = torch.randn(2, *shape, dtype=torch.complex64, device=device)
        leaves = (0.99 * a.sgn()).requires_grad_(), b.requires_grad_()
        ours = training_step(partial(tp.linear_scan, *leaves, dim), leaves)
        source, target = a.new_ones((2, 4 * a.numel()))
        yield Case(f"scan {shape} along {dim}, a copy", 0.6, ours, [partial(target.copy_, source)])
    if device.type == "cuda" and importlib.util.find_spec("accelerated_scan"):
        rival = importlib.import_module("accelerated_scan.complex").scan
        peer = training_step(partial(rival, *leaves), leaves)
        yield Case(f"scan {shape} along {dim}, accelerated-scan", 1, ours, [peer])


def programs(device: torch.device, small: bool) -> Iterator[Case]:
    """With only `polar` swapped. The device stays the default one while the caller times a case."""
    with device:
        for name, build in PROGRAMS.items():
            ours, peer = (build(polar, small).written for polar in (tp.polar, torch.polar))
            yield Case(f"{name}, swapped", 0.95, ours, [peer], meter=SLOW)


def measure_on(device: torch.device, case: Case) -> Result:
    queued = 1 if case.meter is SLOW else QUEUED

    def finish(call: Call) -> None:
        for _ in range(queued):
            call()
        torch.get_device_module(device).synchronize()

    peers = [partial(finish, peer) for peer in case.peers]
    result = measure(case._replace(ours=partial(finish, case.ours), peers=peers))
    return result._replace(ours=result.ours / queued, peer=result.peer / queued)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="of layers, scans, kernels, ops and programs")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script")
    options = parser.parse_args()
    device, small = options.device, options.small
    start()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    plain = torch.randn(2 ** (12 if small else 26), dtype=torch.complex64, device=device)
    print(f"{name}; pointwise cases have {len(plain):,} elements of complex64\n")
    parts = {
        "layers": layers(device, small),
        "scans": scans(device, small),
        "kernels": kernels(plain),
        "ops": ops(plain),
        "programs": programs(device, small),
    }
    results: list[Result] = []

    def measured() -> Iterator[Result]:
        for case in itertools.chain(*(parts[part] for part in options.parts or parts)):
            results.append(measure_on(device, case))
            yield results[-1]

    table(measured())  # Row by row, so that a time limit loses only the rest.
    missed = sum(result.speedup < result.target for result in results)
    print(f"\n{missed} of {sum(result.target > 0 for result in results)} targets missed")


if __name__ == "__main__":
    main()
