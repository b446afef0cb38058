"""From CUDA C to a cubin: by NVRTC, or by nvcc where there is no NVRTC."""

from __future__ import annotations

import ctypes
import functools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from scanengine.gpu.libraries import installed, toolkit, wheel_of
from scanengine.toolchain.building import CompilerFailure, ask, run_compiler, side_by_side
from scanengine.toolchain.cache import Recipe, cached, contents


class CudaCompiler(Protocol):
    version: str
    major: int

    def architectures(self) -> list[str]:
        """Those that it compiles for, such as ``sm_90``."""

    def build(self, source: str, options: list[str], cubin: Path) -> str:
        """Returns the compiler's log, or raises `CompilerFailure`."""


class _Nvrtc:
    def __init__(self, path: Path) -> None:
        # NVRTC opens its builtins by bare name, and finds them only if they are loaded already.
        self._builtins = [
            ctypes.CDLL(str(each)) for each in sorted(path.parent.glob("libnvrtc-builtins.so.*"))[:1]
        ]
        self._library = ctypes.CDLL(str(path))
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version, self.major = f"NVRTC {major.value}.{minor.value}", major.value

    def architectures(self) -> list[str]:
        count = ctypes.c_int()
        self._library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self._library.nvrtcGetSupportedArchs(numbers)
        return [f"sm_{number}" for number in numbers]

    def build(self, source: str, options: list[str], cubin: Path) -> str:
        library, program = self._library, ctypes.c_void_p()
        if status := library.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None
        ):
            raise RuntimeError(f"{self.version} could not start a compilation (error {status})")
        try:
            encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
            status = library.nvrtcCompileProgram(program, len(options), encoded)
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompilerFailure(f"{self.version} failed", log)
            cubin.write_bytes(self._fetch(program, "CUBIN"))
            return log
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        self._library[f"nvrtcGet{what}"](program, data)
        return data.raw


class _Nvcc:
    def __init__(self, path: str) -> None:
        self._path = path
        banner = ask([path, "--version"])
        release = re.search(r"release (\d+)", banner)
        self.version = "nvcc " + banner.strip().rpartition("\n")[2]
        self.major = int(release[1]) if release else 0

    def architectures(self) -> list[str]:
        return re.findall(r"sm_\d+\b", ask([self._path, "--list-gpu-code"]))

    def build(self, source: str, options: list[str], cubin: Path) -> str:
        file = cubin.with_suffix(".cu")
        file.write_text(source, "utf-8")
        return run_compiler([self._path, "-cubin", *options, file, "-o", cubin], file, cubin)


_nvrtc, _nvcc = functools.cache(_Nvrtc), functools.cache(_Nvcc)
_wheel = functools.partial(wheel_of, "cuda-nvrtc")


def _candidates(driver_major: int) -> Iterator[CudaCompiler]:
    """A driver runs the cubins of any compiler of its own major version or an earlier one."""
    found = installed("nvrtc")
    yield from (_nvrtc(found[major]) for major in sorted(found, reverse=True) if major <= driver_major)
    nvcc = shutil.which("nvcc") or shutil.which(toolkit() / "bin" / "nvcc")
    if nvcc and _nvcc(str(nvcc)).major <= driver_major:
        yield _nvcc(str(nvcc))


def find_compiler(driver_major: int, architecture: str | None = None) -> CudaCompiler:
    """The first that suits the driver, and knows `architecture` if that is given."""
    unfit = []
    for compiler in _candidates(driver_major):
        if architecture is None or architecture in compiler.architectures():
            return compiler
        unfit.append(compiler)
    if architecture and unfit:
        best = unfit[0]
        is_old = _number(architecture) < min(map(_number, best.architectures()), default=0)
        advice = _wheel(best.major - 1) if is_old else f"--upgrade {_wheel(driver_major)}"
        raise RuntimeError(f"{best.version} cannot compile for {architecture}; run `pip install {advice}`")
    if found := installed("nvrtc"):
        raise RuntimeError(
            f"the driver supports CUDA {driver_major}, which is too old for NVRTC {min(found)}; "
            f"update the driver, or run `pip install {_wheel(driver_major)}`"
        )
    raise RuntimeError(
        f"there is neither NVRTC nor a suitable nvcc; run `pip install {_wheel(driver_major)}`"
    )


def _number(architecture: str) -> int:
    return int(architecture.removeprefix("sm_"))


def cubin_for(compiler: CudaCompiler, source: str, architecture: str, cache_dir: str) -> bytes:
    # Line information leaves the machine code as it is, and lets a sanitizer name the line of a fault.
    options = [f"-arch={architecture}", "-std=c++17", "-lineinfo", "-w"]

    def build(cubin: Path) -> None:
        # On another thread, so that Ctrl-C does not wait for NVRTC.
        side_by_side([lambda: compiler.build(source, options, cubin)], threads=1)

    return cached(cache_dir, Recipe(source, [compiler.version, *options], ".cubin", build), contents)
