"""Ships the C++ sources, and compiles them now if this environment has torch.

pip's isolated build has not, and a binary suits one version of torch only. Then the first import
compiles them instead, by the same recipe.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class ShipSources(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return super().run()
        # What an earlier build left here would end up in the wheel.
        package = Path(self.build_lib, "torch_polar")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        shutil.copytree(ROOT / "csrc", package / "csrc")


class Compile(build_ext):
    def run(self) -> None:
        if self.editable_mode:  # A checkout builds on import, and so follows its sources.
            return
        import torch

        # Importing torch_polar itself would compile into the user's cache.
        sys.path.append(str(ROOT / "torch_polar"))
        architectures, compiling, cuda, recipe = (
            importlib.import_module(f"_build.{name}")
            for name in ("architectures", "compiling", "cuda", "recipe")
        )

        def ship(library: object, directory: str) -> None:
            binary = compiling.build(library, Path(self.build_temp, directory).resolve())
            shutil.copy2(binary, Path(self.build_lib, "torch_polar", "_build"))

        try:
            ship(recipe.cpu_library(), f"cpu-{recipe.target()}")
            if torch.version.cuda and (requested := architectures.requested()):
                ship(cuda.with_compiler(cuda.library(requested)), f"cuda-{recipe.target()}")
        except recipe.BuildError as error:
            self.warn(f"leaving kernels to be compiled on first use: {error}")


# There are no kernels for Windows.
can_compile = sys.platform != "win32" and all(map(importlib.util.find_spec, ("torch", "ninja")))
setup(
    ext_modules=[Extension("torch_polar._build._C", [])] if can_compile else [],
    cmdclass={"build_py": ShipSources, "build_ext": Compile},
)
