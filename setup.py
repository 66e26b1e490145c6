"""Builds the native files into turbofan/_native. Everything else is in pyproject.toml."""

import importlib.util
import shutil
import sys
import types
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

# The package's build helpers are needed before its __init__, which loads native code, can run.
sys.modules["turbofan"] = types.ModuleType("turbofan")
sys.modules["turbofan"].__path__ = [str(ROOT / "python" / "turbofan")]

from tools.build_library import OBJECTS, BuildError, build_library  # noqa: E402


def build_native(packages: Path, incremental: bool) -> None:
    native = packages / "turbofan" / "_native"
    library = native / "libturbofan.so"
    build_library(library)
    for folder in ("include", "torch"):
        shutil.rmtree(native / folder, ignore_errors=True)
        shutil.copytree(ROOT / "csrc" / folder, native / folder)
    for outdated in native.glob("binding-*.so"):
        outdated.unlink()
    if importlib.util.find_spec("torch") is not None:
        binding = importlib.import_module("turbofan._binding")
        objects = OBJECTS / f"torch-{binding.torch.__version__}"
        target = native / binding.binding_name(native)
        binding.build(ROOT / "csrc", library, objects, target, incremental=incremental)


class BuildNative(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        packages = ROOT / "python" if in_place else Path(self.build_lib).resolve()
        try:
            build_native(packages, incremental=bool(self.inplace and not self.editable_mode))
        except BuildError as error:
            raise CompileError(str(error)) from None


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """Nothing native uses Python's API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=NativeDistribution,
    ext_modules=[],
    cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel},
)
