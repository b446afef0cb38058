import os
import shutil
import subprocess
import sys

import pytest

from scanengine._cli.main import main

PARTS = "compiler vectors BLAS threads cache cpu PyCUDA driver NVRTC cuBLAS cuda MPI"
MPI = """
import mpi4py
assert mpi4py.rc.initialize is False
Get_library_version = lambda: "Open MPI v9.9, package: Debian\\nand more"
"""


def doctor(**variables):
    """The exit code, and each part's line. Whatever is broken, nothing else is printed."""
    done = subprocess.run(
        [sys.executable, "-m", "scanengine", "doctor"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"} | variables,
        capture_output=True,
        text=True,
    )
    lines = {line.split()[1]: line for line in done.stdout.splitlines()[1:]}
    assert (" ".join(lines), done.stderr) == (PARTS, "")
    return done.returncode, lines


def install(folder, package, files):
    """Make a package that hides the real one, once `folder` is on the path."""
    for name, text in {"__init__.py": "", **files}.items():
        (path := folder / package / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (record := folder / f"{package}-1.2.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {package}\nVersion: 1.2\n")


def install_mpi(folder, source):
    install(folder, "mpi4py", {"__init__.py": "class rc: initialize = True", "MPI.py": source})


def test_it_reports_on_each_part(tmp_path):
    install_mpi(tmp_path, MPI)
    (mpirun := tmp_path / "mpirun").symlink_to(shutil.which("true"))
    code, lines = doctor(PYTHONPATH=str(tmp_path), PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert code == 0
    assert all(lines[name].startswith("ok") for name in ("compiler", "vectors", "BLAS", "cache", "cpu"))
    assert lines["MPI"] == f"ok       MPI       mpi4py 1.2, Open MPI v9.9, {mpirun}"


@pytest.mark.parametrize("compiler", ["", "no-such-compiler", "/usr/bin/false"])
def test_missing_programs_come_with_their_remedies(compiler, tmp_path):
    install_mpi(tmp_path, MPI)
    code, lines = doctor(CC=compiler, PATH=str(tmp_path), PYTHONPATH=str(tmp_path))
    assert code == 1
    assert all(lines[name].startswith("missing") for name in ("compiler", "vectors", "cpu", "MPI"))
    assert "install GCC" in lines["compiler"]
    assert "mpirun is not on the PATH; install" in lines["MPI"]


@pytest.mark.parametrize("files", [{}, {"lib/libscipy_openblas.so": "truncated"}], ids=["absent", "damaged"])
def test_a_blas_that_cannot_be_loaded_is_a_failure(files, tmp_path):
    install(tmp_path, "scipy_openblas32", files)
    code, lines = doctor(PYTHONPATH=str(tmp_path))
    assert code == 1
    assert lines["BLAS"].startswith("missing")
    assert lines["BLAS"].endswith(" scipy-openblas32`")


def test_broken_options_come_with_their_remedies_and_are_no_failure(tmp_path):
    install(tmp_path, "pycuda", {"driver.py": "raise SystemError('built for\\nanother NumPy')"})
    install_mpi(tmp_path, "raise RuntimeError('cannot load MPI library\\nlibmpi.so: no such file')")
    (cache := tmp_path / "cache").mkdir()
    cache.chmod(0o777)
    code, lines = doctor(
        PYTHONPATH=str(tmp_path), TMPDIR=str(tmp_path), SCANENGINE_FLAGS=f"cache_dir={cache}"
    )
    assert code == 0
    assert all(lines[name].startswith("missing") for name in ("cache", "PyCUDA", "MPI"))
    assert "`chmod go-w` would stop); set SCANENGINE_FLAGS=cache_dir=" in lines["cache"]
    assert "1.2 cannot be imported (built for another NumPy); uninstall it" in lines["PyCUDA"]
    assert "(cannot load MPI library); install the system's Open MPI or MPICH" in lines["MPI"]


def test_cublas_is_looked_for_in_the_toolkit(tmp_path):
    (library := tmp_path / "lib64" / "libcublas.so.11").parent.mkdir()
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", library], check=True)
    assert doctor(CUDA_HOME=str(tmp_path))[1]["cuBLAS"].startswith("ok")


@pytest.mark.cuda
def test_a_working_gpu_is_reported(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # this process's own is left as it is
    assert main(["doctor"]) == 0
    states = {line.split()[1]: line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert [states[name] for name in ("PyCUDA", "driver", "NVRTC", "cuda")] == ["ok"] * 4
