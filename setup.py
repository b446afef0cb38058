"""Builds the executor. Everything else is declared in pyproject.toml."""

from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildBesideSource(build_ext):
    """Also leave the executor in the source folder, which in a clone hides the installed package."""

    def run(self) -> None:
        super().run()
        if not self.inplace:
            self.copy_extensions_to_source()


executor = Extension(
    "scanengine.perform",
    ["scanengine/perform.pyx"],
    include_dirs=["scanengine"],
    depends=[*glob("scanengine/**/*.pxi", recursive=True), "scanengine/cpu/pool.h"],
    extra_compile_args=["-O2", "-g0", "-pthread", "-fno-strict-aliasing"],
    extra_link_args=["-pthread"],
)

setup(ext_modules=cythonize([executor], build_dir="build"), cmdclass={"build_ext": BuildBesideSource})
