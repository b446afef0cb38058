"""Builds the executor. Everything else is declared in pyproject.toml."""

import runpy
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildBesideSource(build_ext):
    """Also leave the executor in the source folder, which in a clone hides the installed package."""

    def run(self) -> None:
        super().run()
        if not self.inplace:
            self.copy_extensions_to_source()


startup, package = runpy.run_path("scanengine/_startup.py"), Path("scanengine")
executor = Extension(
    "scanengine.perform",
    ["scanengine/perform.pyx"],
    include_dirs=["scanengine"],
    depends=list(map(str, startup["executor_sources"](package))),
    define_macros=[("SE_SOURCE_DIGEST", f'"{startup["source_digest"](package)}"')],
    extra_compile_args=["-O2", "-g0", "-pthread", "-fno-strict-aliasing"],
    extra_link_args=["-pthread"],
)

setup(ext_modules=cythonize([executor], build_dir="build"), cmdclass={"build_ext": BuildBesideSource})
