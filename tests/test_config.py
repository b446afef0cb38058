import os
import subprocess
import sys

import numpy as np
import pytest

import scanengine as se


def with_flags(flags, code):
    command = [sys.executable, "-c", f"import scanengine as se; {code}"]
    return subprocess.run(
        command, env=os.environ | {"SCANENGINE_FLAGS": flags}, capture_output=True, text=True
    )


def test_flags_come_from_the_environment():
    done = with_flags(
        " device=reference, threads=3,check_finite=True,optimizer=None,",
        "c = se.config; print(c.device, c.threads + 1, c.check_finite, repr(c.optimizer))",
    )
    assert done.stdout.split() == ["reference", "4", "True", "'None'"]


@pytest.mark.parametrize(("flags", "told"), [("devise=cpu", "floatX, device"), ("cpu", "name=value")])
def test_bad_flags_are_explained(flags, told):
    last_line = with_flags(flags, "pass").stderr.splitlines()[-1]
    assert "SCANENGINE_FLAGS" in last_line
    assert told in last_line


@pytest.mark.parametrize(
    ("name", "value", "choice"),
    [
        ("floatX", "int8", "float64"),
        ("device", "gpu", "cuda"),
        ("threads", -1, "positive"),
        ("typo", 1, "profile"),
    ],
)
def test_an_unknown_name_or_value_lists_the_choices(name, value, choice):
    with pytest.raises(ValueError, match=choice):
        setattr(se.config, name, value)


def test_change_is_undone_after_an_error_and_applies_all_or_nothing():
    with pytest.raises(KeyError), se.config.change(floatX=np.float64):
        assert se.config.floatX == "float64"
        raise KeyError
    with pytest.raises(ValueError, match="choices"), se.config.change(floatX="float16", device="abacus"):
        pass
    assert se.config.floatX == "float32"


def test_a_user_with_no_home_has_a_cache_among_the_temporary_files(tmp_path):
    code = "import pwd; pwd.getpwuid = {}.__getitem__; import scanengine as se; print(se.config.cache_dir)"
    unset = ("HOME", "XDG_CACHE_HOME", "SCANENGINE_FLAGS")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=environment | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == f"{tmp_path}/scanengine-{os.geteuid()}\n", done.stderr
