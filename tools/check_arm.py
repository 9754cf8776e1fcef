"""Builds the CPU kernels for 64-bit Arm, checks that they use NEON, and tests them under emulation.

Needs x86-64 Debian, with g++-aarch64-linux-gnu, qemu-user, ninja-build and python3-pip, but not
root. The first run unpacks Debian's Python and torch's wheel, both for Arm, into a folder of 6 GB.
That Python then imports the package as a user's would, with the cross-compiler as CXX.

Arguments that are not listed here go to pytest, in place of the usual tests.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COMPILER, OBJDUMP, EMULATOR = "aarch64-linux-gnu-g++", "aarch64-linux-gnu-objdump", "qemu-aarch64"
TESTS = [
    "test/primitives/test_accuracy.py",
    "test/primitives/test_bias.py",
    "test/primitives/test_edge_cases.py",
    "test/primitives/test_primitives.py",
    "test/recurrent/test_kernels.py",
    "test/recurrent/test_recurrence.py::test_any_list_of_stages",
    "test/recurrent/test_recurrence.py::test_each_precision_and_device",
    "test/recurrent/test_recurrence.py::test_states_are_real_if_all_is",
    "test/recurrent/test_scan.py",
]
# The names of each kind's functions, and the least share of vector instructions in the arithmetic
# of each. A product along a line also has scalar code: for its lanes' total, and beyond the range.
LOOPS = {
    "pointwise": (r"dense_loop<", 0.9),
    "products across lines": (r"across_lines<", 0.9),
    "prod along a line": (r"reduce_share<", 0.1),
    "cumprod along a line": (r"scan_lines<\d", 0.1),
    "stages": (r"FormulaStage<.*>::(for|back)ward\(", 0.9),
    "Fourier transform": (r"(radix|prime|slots)_pass<", 0.9),
    "activations": (r"activate(_backward)?<", 0.9),
    "matrix products": (r"multiply_patches<", 0.9),
    "linear scan": (r"scan_(lines|block)<torch_polar", 0.9),
}


def unpack_python(system: Path) -> None:
    """From Debian's stable release, whichever this machine runs: Debian 12's Python is too old.

    apt gets a state of its own, so that nothing is installed on this machine.
    """
    query = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.check_output(query, text=True).split()
    if not mirrors:
        sys.exit("apt knows no Debian mirror. Run `apt-get update` first.")
    state = system / "apt"
    for folder in state / "lists/partial", state / "archives/partial":
        folder.mkdir(parents=True)
    (state / "status").touch()
    keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (state / "sources.list").write_text(f"deb [signed-by={keys}] {mirrors[0]} stable main\n")
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    subprocess.check_call([*apt, "update", "--error-on=any"])
    packages = "python3", "libpython3-dev", "libstdc++6"
    subprocess.check_call([*apt, "install", "-d", "--no-install-recommends", *packages])
    for package in state.glob("archives/*.deb"):
        subprocess.check_call(["dpkg-deb", "--extract", package, system])
    (system / "lib").symlink_to("usr/lib")
    shutil.rmtree(state)


def unpack_wheels(system: Path, torch: str) -> None:
    version = (system / "usr/bin/python3").resolve().name.removeprefix("python")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    platforms = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 37))]
    subprocess.check_call(
        [
            *(sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--only-binary=:all:"),
            f"--target={system}/usr/lib/python3/dist-packages",
            f"--python-version={version}",
            *(f"--platform={platform}_aarch64" for platform in platforms),
            *(torch, *project["dependencies"], "hypothesis", "pytest"),
        ]
    )


def describe_processor(system: Path) -> None:
    """As an Arm one: torch crashes on the host's. qemu looks for each file in `system` first."""
    neoverse_n1 = (
        "Features\t: fp asimd fphp asimdhp atomics asimdrdm asimddp\nCPU implementer\t: 0x41\n"
        "CPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0c\nCPU revision\t: 1\n"
    )
    cores = range(os.cpu_count() or 1)
    files = {
        "proc/cpuinfo": "".join(f"processor\t: {core}\n{neoverse_n1}\n" for core in cores),
        "sys/devices/system/cpu/cpu0/regs/identification/midr_el1": "0x00000000414fd0c1\n",
    }
    for name, text in files.items():
        (system / name).parent.mkdir(parents=True, exist_ok=True)
        (system / name).write_text(text)


def emulated_python(system: Path, torch: str) -> Path:
    """A script that runs Python for Arm. It is also sys.executable there, for tests that use it."""
    script = system / "usr/bin/emulated-python"
    if not script.exists():  # It is written last.
        shutil.rmtree(system, ignore_errors=True)
        unpack_python(system)
        unpack_wheels(system, torch)
        describe_processor(system)
        root = shlex.quote(str(system))
        script.write_text(
            f'#!/bin/sh\nexec {EMULATOR} -L {root} -0 "$0" {root}/usr/bin/python3 "$@"\n'
        )
        script.chmod(0o755)
    return script


class Function(NamedTuple):
    """A function of the binary, and how many instructions of floating-point arithmetic it has."""

    name: str
    vector: int
    scalar: int
    calls_libm: bool


def functions_in(binary: str) -> list[Function]:
    """Those that are compiled once for each instruction set, ATen's vector functions included."""
    command = [OBJDUMP, "--disassemble", "--demangle", "--no-show-raw-insn", binary]
    text = subprocess.check_output(command, text=True)
    _, *pieces = re.split(r"^\w+ <(.*)>:$", text, flags=re.MULTILINE)
    arithmetic = r"\t(?:fadd|fsub|fn?mul|fdiv|fsqrt|fml[as]|fn?m(?:add|sub)|frint.|fabs|fneg)\t"
    return [
        Function(
            name.replace("(anonymous namespace)::", ""),
            len(re.findall(arithmetic + r"v\d+\.(?:4s|2d)", body)),
            len(re.findall(arithmetic + r"[sd]\d", body)),
            bool(re.search(r"<(?:exp|log|sin|cos|sincos)f?@plt>", body)),
        )
        for name, body in zip(pieces[::2], pieces[1::2], strict=True)
        if "::DEFAULT::" in name
    ]


def check_vectors(binary: str) -> None:
    """Prints how much of each kind of loop is NEON, and exits if that is too little."""
    functions = functions_in(binary)
    faults = [f"calls libm for each lane: {each.name}" for each in functions if each.calls_libm]
    print(f"{'Loops':24}{'functions':>10}{'vector':>8}{'scalar':>8}")
    for kind, (pattern, share) in LOOPS.items():
        loops = [each for each in functions if re.search(f"::{pattern}", each.name)]
        vector, scalar = sum(each.vector for each in loops), sum(each.scalar for each in loops)
        print(f"{kind:24}{len(loops):10}{vector:8}{scalar:8}", flush=True)
        if vector == 0:
            faults.append(f"no vector instruction in any loop for {kind}")
        faults += [
            f"{each.vector} vector and {each.scalar} scalar instructions: {each.name}"
            for each in loops
            if each.vector < share * (each.vector + each.scalar)
        ]
    if faults:
        sys.exit("\n".join(faults))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--torch", default="2.16.0", help="its version; default: %(default)s")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/arm", help="kept for reuse")
    parser.add_argument("--no-tests", action="store_true", help="only build and disassemble")
    options, tests = parser.parse_known_args()
    # The emulated Python cannot start a program for Arm, so it builds with this machine's ninja.
    if missing := [name for name in (COMPILER, EMULATOR, "ninja") if not shutil.which(name)]:
        sys.exit(f"Found no {', '.join(missing)}.\n\n{__doc__}")

    system = options.folder.resolve() / f"torch-{options.torch}"
    python = str(emulated_python(system, f"torch=={options.torch}"))
    # Debian's pyconfig.h includes the one for the architecture, from the second folder.
    flags = ["-Werror", "-idirafter", str(system / "usr/include")]
    # A Graviton 2, with NEON alone. QEMU_CPU=max,sve256=on adds SVE, and is far slower.
    environment = {"QEMU_CPU": "neoverse-n1", **os.environ} | {
        "CXX": COMPILER,
        "PYTHONPATH": str(ROOT),
        "PYTHONNOUSERSITE": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # Under emulation, compiling torch's modules takes minutes.
        "TORCH_POLAR_PORTABLE": "0",
        "TORCH_POLAR_CACHE": str(system / "cache"),
        "TORCH_POLAR_CXXFLAGS": shlex.join(flags),
    }
    load = "import torch_polar; print(torch_polar.primitives.native.__file__)"
    command = [python, "-W", "error::RuntimeWarning", "-c", load]  # A failed build only warns.
    check_vectors(subprocess.check_output(command, cwd=ROOT, env=environment, text=True).strip())
    if not options.no_tests:
        command = [python, "-m", "pytest", *(tests or TESTS)]
        sys.exit(subprocess.call(command, cwd=ROOT, env=environment))


if __name__ == "__main__":
    main()
