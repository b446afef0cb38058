"""From CUDA C to a cubin: by NVRTC, or by nvcc where there is no NVRTC."""

from __future__ import annotations

import ctypes
import functools
import shutil
from pathlib import Path
from typing import Protocol

from scanengine.gpu.libraries import installed, toolkit
from scanengine.lowering.building import CompilerFailure, ask, run_compiler, side_by_side
from scanengine.lowering.cache import Recipe, cached, contents


class CudaCompiler(Protocol):
    version: str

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
        self.version = f"NVRTC {major.value}.{minor.value}"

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
        self.version = "nvcc " + ask([path, "--version"]).strip().rpartition("\n")[2]

    def build(self, source: str, options: list[str], cubin: Path) -> str:
        file = cubin.with_suffix(".cu")
        file.write_text(source, "utf-8")
        return run_compiler([self._path, "-cubin", *options, file, "-o", cubin], file, cubin)


@functools.cache
def find_compiler(driver_major: int) -> CudaCompiler:
    """A driver runs the cubins of any compiler of its own major version or an earlier one."""
    found = installed("nvrtc")
    if usable := [major for major in found if major <= driver_major]:
        return _Nvrtc(found[max(usable)])
    if found:
        raise RuntimeError(
            f"the driver supports CUDA {driver_major}, which is too old for NVRTC {min(found)}; "
            f"update the driver, or run `pip install nvidia-cuda-nvrtc-cu{driver_major}`"
        )
    if nvcc := shutil.which("nvcc") or shutil.which(toolkit() / "bin" / "nvcc"):
        return _Nvcc(str(nvcc))
    raise RuntimeError("there is neither NVRTC nor nvcc; run `pip install nvidia-cuda-nvrtc`")


def cubin_for(compiler: CudaCompiler, source: str, architecture: str, cache_dir: str) -> bytes:
    # Line information leaves the machine code as it is, and lets a sanitizer name the line of a fault.
    options = [f"-arch={architecture}", "-std=c++17", "-lineinfo", "-w"]

    def build(cubin: Path) -> None:
        # On another thread, so that Ctrl-C does not wait for NVRTC.
        side_by_side([lambda: compiler.build(source, options, cubin)], threads=1)

    return cached(cache_dir, Recipe(source, [compiler.version, *options], ".cubin", build), contents)
