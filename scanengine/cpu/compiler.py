"""Finding the C compiler, learning what it makes of this processor, and running it."""

from __future__ import annotations

import functools
import os
import platform
import re
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from scanengine.cpu.loader import Library
from scanengine.toolchain.building import CompilerFailure, ask, run_compiler
from scanengine.toolchain.cache import Recipe, cached

# No -ffast-math: NaN and infinity must survive. Without traps and errno, conditionals and sqrt vectorise.
_FLAGS = "-std=gnu11 -O2 -fPIC -fwrapv -fno-math-errno -fno-trapping-math -fopenmp-simd -ffp-contract=fast -w"
_GCC_FLAGS = [
    # These three passes turn selections into branches, and a loop with branches is left scalar.
    "-fno-thread-jumps",
    "-fno-tree-pre",
    "-fno-tree-sink",
    # This one calls memmove for any copy within an array, even of a single vector.
    "-fno-tree-loop-distribute-patterns",
    # The search for the best addressing is cubic in a loop's arrays, and gains little with many.
    "--param=iv-max-considered-uses=32",
]
_TARGET_OPTION = re.compile(r"(?<!\S)(?:-m\S+|-(?:target-cpu|target-feature|tune-cpu) \S+)")
REMEDY = "install GCC or Clang (`apt install gcc`, `xcode-select --install`), or name one in the variable CC"


class NoCompilerError(RuntimeError):
    pass


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    macros: str
    """All that it predefines, which names its version and the processor's features."""
    target: str
    """The options that ``native`` stands for here. Some features of a processor have no macro."""

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros

    @property
    def vector_bytes(self) -> int:
        return 64 if self.defines("__AVX512F__") else 32 if self.defines("__AVX__") else 16

    @property
    def tile_rows(self) -> int:
        """Two vectors of sums for each row, and a few registers to spare."""
        return 8 if self.defines("__AVX512F__") or self.defines("__aarch64__") else 6

    def hurried(self) -> Compiler:
        """The same compiler, set to finish sooner and make slower code."""
        return replace(self, command=(*self.command, "-O1", "-fno-openmp-simd"))

    @property
    def tuned_command(self) -> list[str]:
        widest = ["-mprefer-vector-width=512"] if self.vector_bytes == 64 else []
        return [*self.command, *widest, *([] if self.defines("__clang__") else _GCC_FLAGS)]

    def load(self, source: str, cache_dir: str) -> Library:
        command = [*self.tuned_command, "-shared", "-pipe", "-x", "c", "-", "-lm", "-o"]

        def build(library: Path) -> None:
            file = library.with_suffix(".c")
            file.write_text(source, "utf-8")
            run_compiler([*command, library], file, library)

        return cached(cache_dir, Recipe(source, [self.macros, self.target, *command], ".so", build), Library)


def find_compiler() -> Compiler:
    """The compiler that ``CC`` names, flags included, or else the first that works of the usual ones."""
    return _find(os.environ.get("CC", ""), os.environ.get("PATH", ""))


@functools.cache
def _find(named: str, path: str) -> Compiler:
    reason = "none of cc, gcc and clang is on the PATH"
    try:
        candidates = [shlex.split(named)] if named.strip() else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        candidates, reason = [], f"CC is not a command: {error}"
    for program, *flags in candidates:
        found = shutil.which(program)
        if found is None:
            reason = f"CC names {program!r}, which was not found" if named.strip() else reason
            continue
        native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
        is_targeted = any(flag.startswith(("-march=", "-mcpu=")) for flag in flags)
        for tuning in ([],) if is_targeted else ([native], []):
            try:
                return _probed((found, *_FLAGS.split(), *tuning, *flags))
            except CompilerFailure as failure:
                reason = ": ".join([failure.summary, *failure.output.strip().splitlines()[:1]])
    raise NoCompilerError(f"there is no C compiler ({reason}); {REMEDY}")


def _probed(command: tuple[str, ...]) -> Compiler:
    preprocess = [*command, "-include", "string.h", "-E", "-x", "c", "-"]
    macros = sorted(line for line in ask([*preprocess, "-dM"]).splitlines() if line.startswith("#define "))
    if not any("__GNUC__" in line for line in macros):
        raise CompilerFailure(f"{command[0]} is not like GCC or Clang")
    options = _TARGET_OPTION.findall(ask([*preprocess, "-###"]).replace('"', ""))
    return Compiler(command, "\n".join(macros), " ".join(sorted(options)))
