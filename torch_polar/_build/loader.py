"""Finds each binary, builds it if need be, or does without it."""

import contextlib
import importlib.util
import os
import sys
import threading
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import platformdirs
import torch

from torch_polar._build import architectures, compiling, cuda, recipe
from torch_polar._compat import private

_SHIPPED = Path(__file__).parent


def _cache(library: recipe.Library) -> Path:
    """The directory in which `library` is built."""
    root = os.environ.get("TORCH_POLAR_CACHE") or platformdirs.user_cache_dir("torch_polar")
    if recipe.IS_INSTALLED:
        # Ninja goes by dates, and an installer may replace a source with one that looks older.
        name = Path(library.binary_name()).stem
    else:  # A checkout keeps one directory, so that rebuilds are incremental.
        name = f"{library.name}-{recipe.target()}-{zlib.crc32(bytes(recipe.SOURCES)):08x}"
    name = "-".join(filter(None, (name, library.compiler_id)))
    return Path(root, name).expanduser().absolute()


def binary(library: recipe.Library) -> Path:
    """The binary that came with the package, or else the one in the cache, built if need be."""
    name = library.binary_name()
    if (_SHIPPED / name).exists():
        return _SHIPPED / name
    directory = _cache(library)
    path = directory / name
    if path.exists():
        return path
    from filelock import FileLock  # Slow to import.

    directory.parent.mkdir(parents=True, exist_ok=True)
    # The OS releases this lock when its holder dies.
    with FileLock(f"{directory}.lock"):
        return path if path.exists() else compiling.build(library, directory)


@contextlib.contextmanager
def _warning_on_failure(device: str, needs: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever the cause, the twins can run.
        warnings.warn(
            f"torch_polar could not get its {device} kernels for torch {torch.__version__}:\n"
            f"{str(error).strip()}\n"
            f"Results will be right, but slow. Building the kernels takes {needs}, and a writable "
            "cache (TORCH_POLAR_CACHE). TORCH_POLAR_PORTABLE=1 skips the attempt.",
            RuntimeWarning,
            stacklevel=3,
        )


def load_cpu() -> ModuleType | None:
    with _warning_on_failure("CPU", "a C++20 compiler (CXX), the Python headers"):
        path = binary(recipe.cpu_library())
        spec = importlib.util.spec_from_file_location("torch_polar._build._C", path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    return None


def _cuda_library() -> recipe.Library:
    """A shipped library that runs on every visible GPU, or else the one to build."""
    gpus = architectures.visible_gpus()
    for shipped in cuda.prebuilt_architectures(_SHIPPED):
        library = cuda.library(shipped)
        serves_all = all(any(each.runs_on(gpu) for each in shipped) for gpu in gpus)
        if serves_all and (_SHIPPED / library.binary_name()).exists():
            return library
    return cuda.with_compiler(cuda.library(architectures.needed_by(gpus)))


def load_cuda() -> bool:
    """Builds the CUDA kernels if need be, and registers them. Returns whether it could."""
    if torch.version.hip:
        warnings.warn(
            "torch_polar has no kernels for ROCm. Results on this GPU will be right, but slow. "
            "TORCH_POLAR_PORTABLE=1 silences this, and does without the CPU kernels too.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    needs = (
        f"the nvcc of CUDA {torch.version.cuda}, which for CUDA 13 or later "
        '`pip install "torch_polar[cuda]"` brings (in a clone, `pip install ".[cuda]"`)'
    )
    with _warning_on_failure("CUDA", needs):
        torch.ops.load_library(binary(_cuda_library()))
        return True
    return False


@private.constant_under_dynamo
def has_cuda_kernels() -> bool:
    """Whether the CUDA kernels are registered. The first call loads them, or warns.

    Call it only for a tensor on a GPU: it may start CUDA, and take minutes to compile.
    """
    global cuda_is_untried, _has_cuda_kernels
    with _cuda_lock:
        if cuda_is_untried:
            # A fake CUDA tensor, as in export, needs no GPU.
            _has_cuda_kernels = torch.cuda.is_available() and load_cuda()
            cuda_is_untried = False
    return _has_cuda_kernels


_is_wanted = os.environ.get("TORCH_POLAR_PORTABLE") != "1"
if _is_wanted and sys.platform == "win32":
    _is_wanted = False
    warnings.warn(
        "torch_polar has no kernels for Windows, for the CPU or a GPU. Results will be right, but "
        "slow. For the kernels, use Linux, as under WSL 2. TORCH_POLAR_PORTABLE=1 silences this.",
        RuntimeWarning,
        stacklevel=1,
    )
native = load_cpu() if _is_wanted else None

cuda_is_untried = _is_wanted and bool(torch.version.cuda or torch.version.hip)
_has_cuda_kernels = False
_cuda_lock = threading.Lock()
