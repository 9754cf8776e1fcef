"""Compiles and links the CUDA kernels, and checks all that can be checked of them without a GPU.

Needs nvcc and a CUDA build of torch. Fails on a warning, and on a primitive that has no CUDA
kernel. Fails on a kernel that spills registers, keeps its own data in local memory, has too much
shared memory, or computes in float64 although it is for single precision.
"""

import argparse
import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

os.environ["TORCH_POLAR_PORTABLE"] = "1"  # The ops must be declared, but need no CPU kernels.

import torch

from torch_polar._build import compiling, cuda
from torch_polar._build.architectures import Architecture
from torch_polar._build.recipe import Library

# CUDA's sin and cos reduce a huge angle in a local array, and with one product by this double.
# Ordinary angles touch neither.
SINE_STACK_BYTES = 40
SINE_CONSTANT = "0d3BF921FB54442D19"
# These are not primitives. Each is made of other ops, whose kernels it launches.
COMPOSITES = """
    recurrence lru_step lru_step_backward mul_plain_conj plain_div_conj gradients product_backward
"""


class Kernel(NamedTuple):
    name: str
    stack_bytes: int
    spilled_bytes: int
    registers: int
    fixed_shared_bytes: int
    float64_instructions: int

    def faults(self) -> list[str]:
        found = {
            "spills registers": self.spilled_bytes > 0,
            "uses local memory": self.stack_bytes > SINE_STACK_BYTES,
            # `launch` checks each grid's shared memory against the device's limit, and gives a
            # kernel leave to use all of that. Both would be wrong if the kernel had more besides.
            "has shared memory of a fixed size": self.fixed_shared_bytes > 0,
            "computes in float64": self.float64_instructions > 0 and "double" not in self.name,
        }
        return [f"{fault}: {self}" for fault, holds in found.items() if holds]


def count_float64(ptx: str) -> dict[str, int]:
    """The float64 arithmetic in each kernel. Reading or writing a float64 tensor does not count."""
    arithmetic = r"\b(?:add|sub|mul|fma|div|rcp|r?sqrt)[.\w]*\.f64\b.*"
    _, *pieces = re.split(r"\.entry (\w+)", ptx)
    return {
        name: sum(SINE_CONSTANT not in line for line in re.findall(arithmetic, body))
        for name, body in zip(pieces[::2], pieces[1::2], strict=True)
    }


def demangled(names: list[str]) -> list[str]:
    text = subprocess.check_output(["c++filt"], input="\n".join(names), text=True)
    return re.sub(r"(torch_polar|cuda|math|\(anonymous namespace\))::", "", text).splitlines()


def kernels_in(report: str, ptx: str) -> list[Kernel]:
    pattern = (
        r"Function properties for (\S+)\n\s*(\d+) bytes stack frame, (\d+) bytes spill stores.*\n"
        r".*Used (\d+) registers(?:.*?(\d+) bytes smem)?"
    )
    rows, float64 = re.findall(pattern, report), count_float64(ptx)
    # A symbol may come once from each file, as does an empty kernel that torch's headers bring in.
    is_whole = 0 < len(rows) == report.count("Compiling entry function")
    if not is_whole or {row[0] for row in rows} != float64.keys():
        sys.exit(f"Could not read the compiler's report:\n{report}")
    return [
        Kernel(name, int(stack), int(spilled), int(registers), int(shared or 0), float64[symbol])
        for name, (symbol, stack, spilled, registers, shared) in zip(
            demangled([row[0] for row in rows]), rows, strict=True
        )
    ]


def compile_in(directory: Path, library: Library) -> tuple[Path, list[Kernel]]:
    flags = [*library.compile_flags, "--Werror=all-warnings", "-Xptxas=--verbose", "--keep"]
    with contextlib.redirect_stderr(io.StringIO()) as report:
        binary = compiling.build(library._replace(compile_flags=flags), directory)
    ptx = "".join(path.read_text() for path in directory.glob("*.ptx"))
    return binary, kernels_in(report.getvalue(), ptx)


def ops_without_kernels(binary: Path) -> list[str]:
    torch.ops.load_library(binary)
    return [
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("torch_polar::")
        and name.split("::")[1] not in COMPOSITES.split()
        and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
    ]


def newest_architecture() -> Architecture:
    nvcc = cuda.with_compiler(cuda.library([])).compiler
    listed = subprocess.check_output([*nvcc, "--list-gpu-code"], text=True)
    return Architecture(*divmod(max(map(int, re.findall(r"sm_(\d+)", listed))), 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", type=Architecture.parse, help="default: 9.0")
    parser.add_argument("--all", action="store_true", help="8.0, 9.0 and nvcc's newest")
    options = parser.parse_args()
    if not torch.version.cuda:
        sys.exit(f"torch {torch.__version__} is not a CUDA build")
    architectures = options.architectures or [Architecture(9, 0)]
    if options.all:
        architectures = [Architecture(8, 0), Architecture(9, 0), newest_architecture()]

    faults = []
    for number, architecture in enumerate(architectures):
        library = cuda.with_compiler(cuda.library([architecture]))
        with tempfile.TemporaryDirectory() as directory:
            binary, kernels = compile_in(Path(directory), library)
            if number == 0:  # A process can register the kernels only once.
                faults += [f"{name} has no CUDA kernel" for name in ops_without_kernels(binary)]
        faults += [f"{architecture} {fault}" for kernel in kernels for fault in kernel.faults()]
        print(
            f"CUDA {architecture}, torch {torch.__version__}, {library.compiler[0]}: "
            f"{len(kernels)} kernels, at most {max(k.registers for k in kernels)} registers; "
            f"{sum(k.spilled_bytes > 0 for k in kernels)} spill, "
            f"{sum(k.float64_instructions > 0 for k in kernels)} compute in float64, and "
            f"{sum(k.stack_bytes > 0 for k in kernels)} have a stack frame, "
            f"of at most {max(k.stack_bytes for k in kernels)} bytes",
            flush=True,
        )
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
