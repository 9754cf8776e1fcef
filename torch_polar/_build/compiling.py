"""Builds a library with ninja.

torch.utils.cpp_extension would not do: it cannot compile one source once for each instruction set,
and a build that is killed leaves a lock file on which every later import waits.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from .recipe import SOURCES, BuildError, Library


def _ninja_file(library: Library) -> str:
    def command(words: Sequence[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    compiler = command(library.compiler)
    lines = [
        # Through a variable, since a build line gives a meaning to spaces, colons and bars.
        f"sources = {str(SOURCES).replace('$', '$$')}",
        "rule compile",
        f"  command = {compiler} {command(library.compile_flags)} $flags"
        " -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {compiler} $in {command(library.link_flags)} -o $out",
        f"build linked: link {' '.join(unit.object_name() for unit in library.units)}",
    ]
    for unit in library.units:
        source = os.path.relpath(unit.source, SOURCES)
        lines.append(f"build {unit.object_name()}: compile $sources/{source}")
        lines.append(f"  flags = {command(unit.flags)}")
    return "\n".join(lines) + "\n"


def _first_error(output: str) -> str:
    """What the first job that failed printed. Parallel jobs often repeat the same error."""
    # Ninja opens each report with a line for the target and a line for the command.
    reports = re.split(r"^FAILED: .*\n.*\n", output, flags=re.MULTILINE)
    return (reports[1] if len(reports) > 1 else output).split("ninja: build stopped")[0][:3000]


def build(library: Library, directory: Path) -> Path:
    """Compiles what has changed since the last build in `directory`, and returns the binary."""
    import ninja

    if not shutil.which(library.compiler[0]):
        raise BuildError(f"found no compiler named {library.compiler[0]}")
    print(
        f"torch_polar: compiling its {library.device} kernels for torch {torch.__version__}, "
        f"once, in {directory}",
        file=sys.stderr,
    )
    unfinished = directory / "unfinished"
    if unfinished.exists():
        # The last build was killed, and its compilers may still be writing: move it aside.
        with tempfile.TemporaryDirectory(dir=directory.parent, ignore_cleanup_errors=True) as trash:
            directory.rename(Path(trash, directory.name))
    directory.mkdir(parents=True, exist_ok=True)
    unfinished.touch()
    (directory / "build.ninja").write_bytes(os.fsencode(_ninja_file(library)))
    jobs = os.environ.get("MAX_JOBS", "")
    result = subprocess.run(
        [str(Path(ninja.BIN_DIR, "ninja")), "--quiet", *(["-j", jobs] if jobs.isdigit() else [])],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )
    if result.returncode >= 0:  # Ninja was not killed, so it has waited for its compilers.
        unfinished.unlink()
    if result.returncode != 0:
        raise BuildError(_first_error(result.stdout))
    print(result.stdout, end="", file=sys.stderr)
    for outdated in directory.glob(f"{library.name}-*"):
        outdated.unlink()
    return (directory / "linked").replace(directory / library.binary_name())
