"""The one recipe that turns csrc/ into the extension module, for setup.py and for first import.

setup.py loads this file by path, so it imports nothing from the package.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

_PACKAGE = Path(__file__).resolve().parents[1]
# An installed package carries the sources; a checkout has them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
_INSTRUCTION_SETS: dict[str, list[str]] = {"DEFAULT": []}
if _IS_X86:
    _INSTRUCTION_SETS["AVX2"] = _AVX2
    _INSTRUCTION_SETS["AVX512"] = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]


class BuildError(RuntimeError):
    pass


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _user_flags() -> list[str]:
    return shlex.split(os.environ.get("TORCH_POLAR_CXXFLAGS", ""))


def target() -> str:
    """Names all that a binary is tied to besides its sources."""
    abi = sysconfig.get_config_var("SOABI")
    return _digest(
        f"{torch.__version__} {torch.version.git_version} {abi} {_user_flags()}".encode()
    )


def binary_name() -> str:
    """Names the binary for these sources and this torch, so that no other is ever loaded."""
    files = sorted(path for path in SOURCES.rglob("*.*") if path.suffix in (".h", ".cpp"))
    contents = (path.read_bytes() for path in (Path(__file__), *files))
    return f"_C_{target()}_{_digest(*contents)}.so"


def _compile_flags() -> list[str]:
    headers = Path(torch.__file__).parent / "include"
    system = [headers, headers / "torch/csrc/api/include", sysconfig.get_path("include")]
    return [
        "-std=c++20",
        "-O3",
        "-DNDEBUG",
        "-fPIC",
        "-fvisibility=hidden",
        # Only mad() and fma() may fuse: the same formula must round alike wherever it is inlined.
        "-ffp-contract=off",
        "-fno-math-errno",
        "-Wall",
        "-Wextra",
        # GCC 12 raises these inside its own intrinsics headers.
        *("-Wno-unknown-warning-option", "-Wno-uninitialized", "-Wno-maybe-uninitialized"),
        # Without it at::parallel_for is serial. Its symbols come from the OpenMP that torch loaded.
        *(["-Xpreprocessor"] if sys.platform == "darwin" else []),
        "-fopenmp",
        *(["-DPOLAR_X86"] if _IS_X86 else []),
        f"-I{SOURCES}",
        *(f"-isystem{path}" for path in system),
        *_user_flags(),
    ]


def _link_flags() -> list[str]:
    return [
        "-shared",
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-fopenmp"]),
        f"-L{Path(torch.__file__).parent / 'lib'}",
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        *_user_flags(),
    ]


def _units() -> list[tuple[Path, str, list[str]]]:
    """Each compilation, as its source, its object file and its own flags.

    The baseline comes first: the linker keeps the first copy that it sees of an inline function.
    """
    sources = sorted(SOURCES.rglob("*.cpp"))
    loops = [path for path in sources if path.stem.endswith("_loops")]

    def unit(path: Path, suffix: str, flags: list[str]) -> tuple[Path, str, list[str]]:
        return path, ".".join((*path.relative_to(SOURCES).with_suffix("").parts, suffix)), flags

    return [unit(path, "o", []) for path in sources if path not in loops] + [
        unit(path, f"{name}.o", [*flags, f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}"])
        for name, flags in _INSTRUCTION_SETS.items()
        for path in loops
    ]


def _ninja_file() -> str:
    def command(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    def path(source: Path) -> str:
        return str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    compiler = shlex.split(os.environ.get("CXX", "c++"))
    units = _units()
    lines = [
        "rule compile",
        f"  command = {command(compiler + _compile_flags())} $flags -MMD -MF $out.d -c $in -o $out",
        "  description = $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {command(compiler)} $in {command(_link_flags())} -o $out",
        "  description = $out",
        f"build _C.so: link {' '.join(name for _, name, _ in units)}",
    ]
    for source, name, flags in units:
        lines += [f"build {name}: compile {path(source)}", f"  flags = {command(flags)}"]
    return "\n".join(lines) + "\n"


def build(directory: Path) -> Path:
    """Compiles what has changed since the last build in `directory`, and returns the binary."""
    import ninja

    directory.mkdir(parents=True, exist_ok=True)
    (directory / "build.ninja").write_text(_ninja_file())
    jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
    result = subprocess.run(
        [str(Path(ninja.BIN_DIR, "ninja")), "--quiet", "-j", jobs],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        raise BuildError(result.stdout)
    sys.stderr.write(result.stdout)
    return (directory / "_C.so").replace(directory / binary_name())
