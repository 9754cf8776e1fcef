"""What a binary is made of, with which flags, and under which name; and the CPU's binary.

There are two binaries: the extension module with the CPU kernels, and a library of CUDA kernels
(see cuda.py), so that either can do without the other.
"""

import hashlib
import os
import platform
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

_PACKAGE = Path(__file__).resolve().parents[1]
# An installed package carries the sources; a checkout has them beside it.
IS_INSTALLED = (_PACKAGE / "csrc").is_dir()
SOURCES = (_PACKAGE if IS_INSTALLED else _PACKAGE.parent) / "csrc"
_TORCH = Path(torch.__file__).parent

_IS_X86 = platform.machine() in ("x86_64", "amd64")
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
_INSTRUCTION_SETS: dict[str, list[str]] = {"DEFAULT": []}
if _IS_X86:
    _INSTRUCTION_SETS["AVX2"] = _AVX2
    _INSTRUCTION_SETS["AVX512"] = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
elif platform.machine() in ("aarch64", "arm64"):
    _INSTRUCTION_SETS["DEFAULT"] = [
        "-DAT_BUILD_ARM_VEC256_WITH_SLEEF",  # Or ATen's exp and log call libm for each lane.
        "-Wno-psabi",  # Or GCC prints pages on how its old versions passed a pair of vectors.
    ]

# Without OpenMP, at::parallel_for is serial. Its symbols must come from the copy that torch loaded.
if sys.platform == "darwin":
    _OPENMP_COMPILE, _OPENMP_LINK = ["-Xpreprocessor", "-fopenmp"], ["-undefined", "dynamic_lookup"]
else:
    _OPENMP_COMPILE = _OPENMP_LINK = ["-fopenmp"]


class BuildError(RuntimeError):
    pass


class Unit(NamedTuple):
    """One compilation. A source that is compiled several times has a `variant` for each."""

    source: Path
    variant: str = ""
    flags: Sequence[str] = ()

    def object_name(self) -> str:
        parts = self.source.relative_to(SOURCES).with_suffix("").parts
        return ".".join(filter(None, (*parts, self.variant, "o")))


class Library(NamedTuple):
    name: str
    device: str
    files: list[Path]  # Sources and headers.
    units: list[Unit]
    compiler: list[str]
    compile_flags: list[str]
    link_flags: list[str]
    compiler_id: str = ""  # Keeps the builds of different compilers apart in the cache.

    def binary_name(self) -> str:
        """Names the binary for these files and this torch, so that no other is ever loaded."""
        recipes = sorted(Path(__file__).parent.glob("*.py"))
        contents = (path.read_bytes() for path in (*recipes, *self.files))
        return f"{self.name}-{target()}-{digest(*contents)}.so"


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def words(variable: str, default: str = "") -> list[str]:
    """Splits an environment variable as a shell would, unless the whole of it names a program."""
    text = os.environ.get(variable, "").strip() or default
    if shutil.which(text):
        return [text]
    try:
        return shlex.split(text)
    except ValueError:  # A quote that is never closed belongs to a name, as in -I/home/o'neil.
        return text.split()


def _user_flags() -> list[str]:
    return words("TORCH_POLAR_CXXFLAGS")


def target() -> str:
    """Names all that a binary is tied to besides its sources."""
    abi = sysconfig.get_config_var("EXT_SUFFIX")
    return digest(f"{torch.__version__} {torch.version.git_version} {abi} {_user_flags()}".encode())


def source_files(*without: str) -> list[Path]:
    """All but those in the folders named."""
    depth = len(SOURCES.parts)  # Path.relative_to would add milliseconds to every import.
    return sorted(
        path
        for path in SOURCES.rglob("*.*")
        if path.suffix in (".h", ".cpp", ".cuh", ".cu") and path.parts[depth] not in without
    )


def common_flags() -> list[str]:
    """The flags that nvcc and the host compiler spell alike."""
    headers = _TORCH / "include"
    system = [headers, headers / "torch/csrc/api/include", sysconfig.get_path("include")]
    includes = (word for path in system for word in ("-isystem", str(path)))
    return ["-std=c++20", "-O3", "-DNDEBUG", f"-I{SOURCES}", *includes]


def host_flags() -> list[str]:
    return [
        "-fvisibility=hidden",
        # Only mad() and fma() may fuse: the same formula must round alike wherever it is inlined.
        "-ffp-contract=off",
        "-fno-math-errno",
        "-Wall",
        "-Wextra",
        # GCC 12 raises these inside its own intrinsics headers.
        *("-Wno-unknown-warning-option", "-Wno-uninitialized", "-Wno-maybe-uninitialized"),
        "-fPIC",
        *_OPENMP_COMPILE,
        *(["-DPOLAR_X86"] if _IS_X86 else []),
        *_user_flags(),
    ]


def torch_link_flags(library: str) -> list[str]:
    return ["-shared", f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", f"-l{library}"]


def cpu_library() -> Library:
    files = source_files("cuda")
    sources = [path for path in files if path.suffix == ".cpp"]
    loops = [path for path in sources if path.stem.endswith("_loops")]
    # The baseline comes first: the linker keeps the first copy that it sees of an inline function.
    units = [Unit(path) for path in sources if path not in loops] + [
        Unit(path, name, [*flags, f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}"])
        for name, flags in _INSTRUCTION_SETS.items()
        for path in loops
    ]
    return Library(
        "_C",
        "CPU",
        files,
        units,
        words("CXX", "c++"),
        [*common_flags(), *host_flags()],
        [*torch_link_flags("torch_python"), *_OPENMP_LINK, *_user_flags()],
    )
