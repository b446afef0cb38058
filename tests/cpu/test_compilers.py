"""The generated code under each compiler and vector width, and what happens with no compiler."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.cpu.compiler import Compiler, find_compiler
from tests.cells import assert_all_close, lstm_arrays, lstm_training

ARRAYS = lstm_arrays(4, 19, 7, 37)
ARM = "aarch64-linux-gnu-gcc"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 targets")


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


COMPILERS = [pytest.param(name, marks=needs(name)) for name in ("gcc", "clang")]


@pytest.fixture
def sources(monkeypatch):
    """The C that is compiled during the test."""
    seen, load = [], Compiler.load
    monkeypatch.setattr(
        Compiler, "load", lambda self, source, **k: seen.append(source) or load(self, source, **k)
    )
    return seen


def assert_trains_like_the_reference():
    assert_all_close(lstm_training(ARRAYS)(*ARRAYS), lstm_training(ARRAYS, device="reference")(*ARRAYS))


@on_x86
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("target", "width", "macro"), [("x86-64", 16, "__SSE2__"), ("haswell", 32, "__AVX2__")]
)
def test_each_width_that_this_processor_has(monkeypatch, compiler, target, width, macro):
    if not find_compiler().defines(macro):
        pytest.skip(f"this processor lacks {macro}")
    monkeypatch.setenv("CC", f"{compiler} -march={target}")
    assert find_compiler().vector_bytes == width
    assert_trains_like_the_reference()


@on_x86
@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_code_for_avx512_runs_on_narrower_vectors_and_compiles_for_its_own(
    monkeypatch, sources, compiler
):
    monkeypatch.setenv("CC", f"{compiler} -march=skylake-avx512")
    wide = find_compiler()
    monkeypatch.setenv("CC", compiler)
    command = wide.tuned_command
    monkeypatch.setattr(Compiler, "vector_bytes", wide.vector_bytes)
    monkeypatch.setattr(Compiler, "tile_rows", wide.tile_rows)
    assert_trains_like_the_reference()
    for source in [source for source in sources if "se_tile" in source or "se_sigmoid_f32(v" in source]:
        done = subprocess.run(
            [*command, "-S", "-xc", "-", "-o", "-"], input=source, capture_output=True, text=True
        )
        assert "%zmm" in done.stdout, done.stderr


@needs(ARM, "qemu-aarch64")
def test_the_products_and_functions_run_with_neon_under_an_emulator(monkeypatch, sources, tmp_path):
    lstm_training(ARRAYS)(*ARRAYS)
    monkeypatch.setenv("CC", f"{ARM} -march=armv8-a")
    arm, package = find_compiler(), Path(se.__file__).parent
    for source in sources:
        subprocess.run([*arm.tuned_command, "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)
    sizes = [f"-DSE_VECTOR_BYTES={arm.vector_bytes}", f"-DSE_TILE_ROWS={arm.tile_rows}"]
    check = Path(__file__).with_name("check_headers.c")
    subprocess.run(
        [*arm.tuned_command, *sizes, f"-I{package}", check, "-static", "-lm", "-o", tmp_path / "a"],
        check=True,
    )
    assert (
        subprocess.run(["qemu-aarch64", tmp_path / "a"], capture_output=True, text=True).stdout == "0 wrong\n"
    )


@needs("gcc")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_gcc_vectorises_every_loop_that_is_marked_for_it(monkeypatch, sources, dtype):
    monkeypatch.setenv("CC", "gcc")
    if find_compiler().vector_bytes < 32:
        pytest.skip("before AVX there are no vector comparisons of 64 bits")
    x = T.tensor("x", shape=(32, 128), dtype=dtype)
    y = T.where(x > 0, T.softplus(x), T.maximum(T.tanh(x), T.sigmoid(x))) * T.log1p(T.sqrt(abs(x)))
    y = T.softmax(y) + T.logsumexp(y, axis=0) + T.clip(y, -1, 1).std(axis=1, keepdims=True)
    se.function([x], [y, se.grad(y.sum(), x)])(np.ones((32, 128), dtype))
    for source in sources:
        command = [
            *find_compiler().tuned_command,
            "-fopt-info-vec-missed",
            "-S",
            "-xc",
            "-",
            "-o",
            os.devnull,
        ]
        report = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stderr
        lines = source.splitlines()
        missed = [int(number) - 1 for number in re.findall(r":(\d+):\d+: missed: couldn't vectorize", report)]
        # A marked loop is reported at its first statement; an outer one at its head, and the
        # combining of a reduction's lanes at the pragma.
        assert [lines[at] for at in missed if "for (" not in lines[at] and "#pragma" not in lines[at]] == []


def test_no_name_that_a_user_chose_reaches_the_source(sources):
    name = '*/ "); evil(); \n#error ☃'
    x = T.vector(name)
    totals, _ = se.scan(lambda x_t, total: total + x_t * se.shared(2.0, name), [x], [0.0], name=name)
    assert se.function([x], totals, name=name)([1, 2]).tolist() == [2, 6]
    assert sources and not any("evil" in source for source in sources)


def test_with_no_compiler_there_is_one_warning_and_the_right_answer(tmp_path):
    code = """
import warnings, scanengine as se, scanengine.tensor as T
warnings.simplefilter("always")
x = T.vector()
for device in ("cpu", "cpu"):
    f = se.function([x], x.sum(), device=device)
    print(f.device, f([1, 2]))
"""
    environment = {name: value for name, value in os.environ.items() if name != "CC"} | {
        "PATH": str(tmp_path)
    }
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout == "reference 3.0\n" * 2
    assert done.stderr.count("Warning") == 1
    assert "install GCC or Clang" in done.stderr
