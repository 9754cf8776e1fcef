"""Ships the C++ sources, and compiles them now if this environment has torch.

pip's isolated build has not, and a binary suits one version of torch only. Then the first import
compiles them instead, by the same recipe.
"""

import importlib.util
import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class ShipSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "torch_polar", "csrc")
            shutil.rmtree(shipped, ignore_errors=True)
            shutil.copytree(ROOT / "csrc", shipped)


class Compile(build_ext):
    def run(self) -> None:
        if self.editable_mode:  # A checkout builds on import, and so follows its sources.
            return
        recipe = runpy.run_path(str(ROOT / "torch_polar/kernels/build.py"))
        binary = recipe["build"](Path(self.build_temp).resolve())
        destination = Path(self.build_lib, "torch_polar", "kernels")
        destination.mkdir(parents=True, exist_ok=True)
        for outdated in destination.glob("*.so"):
            outdated.unlink()
        shutil.copy2(binary, destination)


can_compile = all(map(importlib.util.find_spec, ("torch", "ninja")))
setup(
    ext_modules=[Extension("torch_polar.kernels._C", [])] if can_compile else [],
    cmdclass={"build_py": ShipSources, "build_ext": Compile},
)
