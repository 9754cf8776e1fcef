"""What the first import does, in fresh interpreters. tools/check_install.py tries real installs.

The compiler here is a script that logs its calls, and links by copying the real binary.
"""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from common import ROOT

from torch_polar._build import recipe
from torch_polar.primitives import native

pytestmark = pytest.mark.skipif(not native, reason="needs the native kernels")

COMPILER = """#!/bin/sh
for output; do :; done
echo "$output" >> "$CALLS"
eval "$MISHAP"
case "$output" in
  *.o) echo "$output:" > "$output.d"; : > "$output" ;;
  *) cp "$BINARY" "$output" ;;
esac
"""
JOB = """
import torch, torch_polar as tp
r, t = torch.rand(2, 9)
torch.testing.assert_close(tp.cart(tp.polar(r, t) ** 2), torch.polar(r * r, 2 * t))
print("native" if tp.primitives.native else "twins")
"""
COMPILING, WARNING = "compiling its CPU kernels", "RuntimeWarning"


class Installation:
    """A copy of the package as a wheel without binaries has it, in an awkward path."""

    # Python loads no extension module from a path that is not UTF-8.
    def __init__(self, directory, is_utf8=True):
        self.directory = directory / os.fsdecode(b"a b$c'd|" + (b"" if is_utf8 else b"\xff"))
        self.package = self.directory / "torch_polar"
        shutil.copytree(ROOT / "torch_polar", self.package)
        shutil.copytree(ROOT / "csrc", self.package / "csrc")
        self.calls = directory / "calls"
        self.calls.touch()
        compiler = directory / "o'neil's compiler"
        compiler.write_text(COMPILER)
        compiler.chmod(0o755)
        self.environment = os.environ | {
            "CXX": str(compiler),
            "CALLS": str(self.calls),
            "BINARY": native.__file__,
            "TORCH_POLAR_CACHE": str(self.directory / "cache"),
            "MAX_JOBS": "2",
            "PYTHONPATH": str(self.directory),
        }

    def start(self, before="", **environment):
        return subprocess.Popen(
            [sys.executable, "-c", before + JOB],
            cwd=self.directory,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )

    def run(self, before="", **environment):
        return self.start(before, **environment).communicate()[0]

    def builds(self):
        return len(self.calls.read_text().split()) / (len(recipe.cpu_library().units) + 1)


@pytest.fixture
def installed(tmp_path):
    return Installation(tmp_path)


def test_processes_share_one_build_and_write_only_to_the_cache(installed):
    def sources():
        return {path for path in installed.package.rglob("*") if "__pycache__" not in path.parts}

    before = sources()
    outputs = [process.communicate()[0] for process in [installed.start() for _ in range(3)]]
    assert all(output.endswith("native\n") for output in outputs), outputs
    assert "".join(outputs).count(COMPILING) == installed.builds() == 1
    assert installed.run(CXX="missing") == "native\n"
    assert sources() == before


def test_a_killed_build_is_started_again(installed):
    # The compiler outlives the interpreter, and leaves half an object file.
    killed = installed.start(
        "import os; os.environ['VICTIM'] = str(os.getpid())\n",
        MISHAP='echo half > "$output"; kill -9 $VICTIM; sleep 2; exit',
    )
    assert killed.wait() == -signal.SIGKILL
    killed.stdout.close()
    assert installed.run().endswith("native\n")
    assert not any(path.read_bytes() for path in installed.directory.glob("cache/*/*.o"))


def test_another_torch_gets_another_build(installed):
    installed.run()
    output = installed.run("import torch; torch.version.git_version = 'another'\n")
    assert COMPILING in output and output.endswith("native\n")
    assert installed.builds() == 2


def test_other_sources_get_another_build_whatever_their_dates(installed):
    installed.run()
    source = installed.package / "csrc/ops.cpp"
    source.write_text(source.read_text() + "\n")
    os.utime(source, (1, 1))
    assert installed.run().endswith("native\n")
    assert installed.builds() == 2


@pytest.mark.parametrize(
    "environment, cause",
    [
        ({"CXX": "missing"}, "found no compiler named missing"),
        ({"MISHAP": "echo 'fatal error: Python.h'; exit 1"}, "fatal error: Python.h"),
        ({"BINARY": __file__}, "could not get its CPU kernels"),
        ({"TORCH_POLAR_CACHE": f"{__file__}/cache"}, "Not a directory"),
    ],
    ids=["no compiler", "failed build", "unloadable binary", "unwritable cache"],
)
def test_the_twins_run_after_one_warning(installed, environment, cause):
    output = installed.run(**environment)
    assert output.count(WARNING) == output.count(cause) == 1, output
    assert output.endswith("twins\n")


@pytest.mark.parametrize(
    "text, words",
    [
        ("ccache g++", ["ccache", "g++"]),
        ("'/a b/g++' -O1", ["/a b/g++", "-O1"]),
        ("ccache /opt/o'neil/g++", ["ccache", "/opt/o'neil/g++"]),
        (" ", ["c++"]),
    ],
)
def test_the_compiler_is_split_as_by_a_shell(monkeypatch, text, words):
    monkeypatch.setenv("CXX", text)
    assert recipe.cpu_library().compiler == words


HOMELESS = """
import os, pwd, torch
for name in "HOME", "XDG_CACHE_HOME", "TORCH_POLAR_CACHE":
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
"""


def test_without_a_home_nothing_is_written(installed):
    output = installed.run(HOMELESS)
    assert output.count(WARNING) == 1 and "home directory" in output and output.endswith("twins\n")
    assert list(installed.directory.iterdir()) == [installed.package]


def test_a_shipped_binary_needs_no_compiler_and_no_home(installed):
    shutil.copy(native.__file__, installed.package / "_build")
    assert installed.run(HOMELESS, CXX='"', MAX_JOBS="'") == "native\n"


def test_sources_in_a_path_that_is_not_utf8(tmp_path):
    output = Installation(tmp_path, is_utf8=False).run(TORCH_POLAR_CACHE=str(tmp_path / "cache"))
    assert output.endswith("native\n"), output


def test_odd_settings_still_build(installed):
    output = installed.run(TORCH_POLAR_CXXFLAGS="-I/o'neil/\udcff", MAX_JOBS="many")
    assert output.endswith("native\n"), output


def test_the_twins_can_be_chosen(installed):
    assert installed.run(TORCH_POLAR_PORTABLE="1") == "twins\n"
    assert installed.builds() == 0


def test_windows_gets_the_twins_at_once(installed):
    """torch is imported first: it needs the true platform, and seems to have CUDA."""
    windows = "import sys, torch; sys.platform, torch.version.cuda = 'win32', '13.0'\n"
    ask_for_cuda = """
from torch_polar._build import loader
torch.cuda.is_available = lambda: True
assert not loader.has_cuda_kernels()
"""
    output = installed.run(windows + ask_for_cuda)
    assert output.count(WARNING) == output.count("no kernels for Windows") == 1, output
    assert output.endswith("twins\n") and installed.builds() == 0
    assert installed.run(windows, TORCH_POLAR_PORTABLE="1") == "twins\n"


def test_loading_needs_nothing_that_only_a_build_does(installed):
    shutil.copy(native.__file__, installed.package / "_build")
    forbid = "import sys, torch; sys.modules.update(filelock=None, ninja=None)\n"
    assert installed.run(forbid) == "native\n"


def test_an_old_torch_is_refused(installed):
    output = installed.run("import torch; torch.__version__ = type(torch.__version__)('2.9.1')\n")
    assert "ImportError: torch_polar needs torch 2.11 or newer, but this is 2.9.1" in output
