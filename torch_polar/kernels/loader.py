"""Finds the extension module, builds it if need be, or does without it."""

import importlib.util
import os
import sys
import warnings
import zlib
from pathlib import Path
from types import ModuleType

from torch_polar.kernels import build


def _cache() -> Path:
    """One directory for each installation and torch, so that rebuilds are incremental."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_polar")
    root = Path(os.environ.get("TORCH_POLAR_CACHE") or default).absolute()
    return root / f"{build.target()}_{zlib.crc32(bytes(build.SOURCES)):08x}"


def _binary() -> Path:
    name = build.binary_name()
    if (shipped := Path(__file__).with_name(name)).exists():
        return shipped
    cached = _cache() / name
    if not cached.exists():
        from filelock import FileLock

        cached.parent.mkdir(parents=True, exist_ok=True)
        # The OS releases this lock when its holder dies.
        with FileLock(cached.with_name("lock")):
            if not cached.exists():
                print(
                    f"torch_polar: compiling its kernels, once, in {cached.parent}", file=sys.stderr
                )
                for outdated in cached.parent.glob("_C_*.so"):
                    outdated.unlink()
                build.build(cached.parent)
    return cached


def _load() -> ModuleType | None:
    if os.environ.get("TORCH_POLAR_PORTABLE") == "1":
        return None
    try:
        spec = importlib.util.spec_from_file_location("torch_polar.kernels._C", _binary())
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except (build.BuildError, OSError, ImportError) as error:
        warnings.warn(
            f"torch_polar could not get its native kernels:\n{str(error)[-3000:]}\n"
            "Results will be right, but slow. For the kernels, install a C++20 compiler and the "
            "Python headers, then import again. TORCH_POLAR_PORTABLE=1 skips the attempt.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


native = _load()
