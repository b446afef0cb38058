import os
import shutil
import subprocess
import sys
from pathlib import Path

import scanengine as se

PACKAGE = Path(se.__file__).parent


def failure(folder, *arguments, **variables):
    command = [sys.executable, "-S", *arguments]  # with no hook, an editable install cannot step in
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr.splitlines()


def test_bad_flags_get_one_line_from_a_command():
    [line] = failure(PACKAGE.parent, "-m", "scanengine", "doctor", SCANENGINE_FLAGS="devise=cpu")
    assert line.startswith("error: SCANENGINE_FLAGS: there is no setting 'devise'")


def test_a_clone_that_is_not_built_says_what_to_do(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "scanengine", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    [line] = failure(tmp_path, "-m", "scanengine", "doctor")
    assert "run `pip install .` there" in line
    assert failure(tmp_path, "-c", "import scanengine")[-1] == line.replace("error", "ImportError", 1)


def test_an_executor_built_from_other_sources_is_refused(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "scanengine", ignore=shutil.ignore_patterns("__pycache__"))
    source = tmp_path / "scanengine" / "executor" / "instructions.pxi"
    source.write_text(source.read_text().replace("    MIN\n    MAX\n", "    MAX\n    MIN\n"))
    [line] = failure(tmp_path, "-m", "scanengine", "doctor")
    assert "its executor was built from other sources than are there now; run `pip install .`" in line
