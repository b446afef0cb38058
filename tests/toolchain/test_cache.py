import contextlib
import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import pytest

from scanengine.toolchain import cache
from scanengine.toolchain.building import CompilerFailure

pytestmark = pytest.mark.filterwarnings("error")

CODE = b"code" * 100


class Builder:
    """Stands in for a compiler, and counts its builds."""

    def __init__(self):
        self.count = 0

    def __call__(self, path):
        self.count += 1
        path.write_bytes(CODE)


def fetch(folder, key="a", build=None, load=lambda path: path):
    return cache.cached(str(folder), cache.Recipe(key, [], ".so", build or Builder()), load)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def spare(tmp_path, monkeypatch):
    """The folder that stands in for a cache that cannot be used."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"scanengine-{os.geteuid()}"


def test_a_file_is_built_once_for_each_source_and_settings(folder):
    build = Builder()
    recipes = [
        cache.Recipe(*key, ".so", build) for key in (("a", []), ("a", []), ("a", ["\udcff"]), ("b", []))
    ]
    assert [cache.cached(str(folder), recipe, cache.contents) for recipe in recipes] == [CODE] * 4
    assert build.count == len(os.listdir(folder)) == 3


def test_folders_and_files_are_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        path = fetch(folder / "below")
    finally:
        os.umask(before)
    assert [mode(folder), mode(path.parent), mode(path)] == [0o700, 0o700, 0o600]


def test_a_link_to_a_private_folder_is_followed(folder, tmp_path):
    path = fetch(folder)
    (tmp_path / "link").symlink_to(folder)
    assert fetch(tmp_path / "link") == path


DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:50]),
    "emptied": lambda path: path.write_bytes(b""),
    "changed": lambda path: path.write_bytes(b"C" + path.read_bytes()[1:]),
    "another key's": lambda path: shutil.copy(fetch(path.parent, "b"), path),
    "open to others": lambda path: path.chmod(0o666),
    "a link": lambda path: path.symlink_to(path.rename(path.with_name("elsewhere"))),
    "a pipe": lambda path: path.unlink() or os.mkfifo(path, 0o600),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_that_cannot_be_trusted_is_built_again_before_it_is_loaded(folder, damage):
    build, loaded = Builder(), []
    DAMAGE[damage](fetch(folder, build=build))
    fetch(folder, build=build, load=lambda path: loaded.append(cache.contents(path)))
    assert (build.count, loaded) == (2, [CODE])


def test_a_file_that_is_trimmed_between_the_check_and_the_load_is_built_again(folder):
    build = Builder()

    def load(path):
        if build.count == 1:
            path.unlink()
            raise OSError("cannot open shared object file")  # as dlopen says it, with no number
        return cache.contents(path)

    fetch(folder, build=build)
    assert fetch(folder, build=build, load=load) == CODE


def test_the_folder_may_be_deleted_under_a_compiler(folder):
    rest = iter([lambda path: shutil.rmtree(folder), Builder()])

    def build(path):
        next(rest)(path)
        if not path.exists():
            raise CompilerFailure("cc failed", "cannot open output file")

    assert fetch(folder, build=build, load=cache.contents) == CODE


def test_the_loser_of_a_race_leaves_the_winners_file_in_place(folder):
    inodes = []

    def build(path):
        inodes.append(fetch(folder).stat().st_ino)
        path.write_bytes(CODE)

    assert [fetch(folder, build=build).stat().st_ino] == inodes


def test_an_interrupted_build_leaves_nothing(folder):
    def build(path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(folder, build=build)
    assert os.listdir(folder) == []


@pytest.mark.parametrize("last_step", ["write_bytes", "chmod", "replace"])
def test_a_killed_build_does_no_harm_and_is_swept_up_once_it_is_old(folder, last_step):
    code = f"""
import os, pathlib
from scanengine.toolchain import cache
step = pathlib.Path.{last_step}
pathlib.Path.{last_step} = lambda *arguments: (step(*arguments), os.kill(os.getpid(), 9))
cache.cached({str(folder)!r}, cache.Recipe("a", [], ".so", lambda path: path.write_bytes({CODE})), print)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == -signal.SIGKILL
    [build_directory] = folder.glob("build-*")
    (own := folder / "build-release").mkdir()
    assert fetch(folder, load=cache.contents) == CODE
    assert build_directory.exists()  # for all that anyone can tell, it is still in use
    for each in (build_directory, own):
        os.utime(each, (time.time() - 7200,) * 2)
    fetch(folder, "b")
    assert list(folder.glob("build-*")) == [own]


def test_the_bound_holds_after_every_build_and_spares_what_is_in_use_or_not_ours(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 16_000)
    build = Builder()
    favourite = fetch(folder, build=build)
    (photo := folder / f"{favourite.stem}.jpg").write_bytes(bytes(99_999))
    os.utime(photo, (0, 0))
    for number in range(120):
        os.utime(fetch(folder, str(number)), (number, number))
        assert sum(path.stat().st_size for path in folder.glob("*.so")) <= cache.MAX_BYTES
    fetch(folder, build=build)
    assert build.count == 1
    assert photo.exists()
    assert len(os.listdir(folder)) > 30


def test_a_use_makes_a_file_recent(folder):
    os.utime(fetch(folder), (0, 0))
    assert fetch(folder).stat().st_mtime > 0


def test_a_file_larger_than_the_bound_is_still_loaded(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    assert fetch(folder, load=cache.contents) == CODE


def give_away(folder, monkeypatch):
    folder.mkdir(0o755)
    lstat = type(folder).lstat

    def as_anothers(path):
        status = list(lstat(path))
        status[stat.ST_UID] += 1
        return os.stat_result(status) if path == folder else lstat(path)

    monkeypatch.setattr(type(folder), "lstat", as_anothers)


def make_read_only(folder, monkeypatch):
    """Modes would not stop root."""
    mkdir = os.mkdir

    def refuse(path, *arguments):
        if str(path).startswith(str(folder)):
            raise OSError(errno.EROFS, "Read-only file system")
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", refuse)


UNUSABLE = {
    "not a folder": lambda folder, _: folder.touch(),
    "other users can write": lambda folder, _: fetch(folder).parent.chmod(0o757),
    "belongs to another user": give_away,
    "Read-only": make_read_only,
}


@pytest.mark.parametrize("reason", UNUSABLE)
def test_a_folder_that_cannot_be_used_gives_one_warning_and_a_private_stand_in(
    folder, spare, monkeypatch, reason
):
    UNUSABLE[reason](folder, monkeypatch)
    build = Builder()
    with pytest.warns(RuntimeWarning, match=f"{reason}.*cache_dir") as caught:
        paths = [fetch(folder, key, build) for key in "aba"]
    assert (len(caught), build.count, mode(spare)) == (1, 2, 0o700)
    assert [(path.parent, cache.contents(path)) for path in paths] == [(spare, CODE)] * 3


def test_a_read_only_folder_still_gives_what_it_has(folder, monkeypatch):
    path = fetch(folder)
    make_read_only(folder, monkeypatch)
    assert fetch(folder) == path


def test_a_folder_that_may_not_hold_programs_has_a_stand_in(folder, spare):
    def load(path):
        if path.parent == folder:
            raise OSError("failed to map segment from shared object")
        return path

    with pytest.warns(RuntimeWarning, match="failed to map"):
        assert fetch(folder, load=load).parent == spare


@pytest.mark.parametrize("plant", [lambda spare: spare.symlink_to(spare.parent), os.mkfifo])
def test_a_stand_in_that_someone_has_planted_is_refused(folder, spare, plant):
    folder.touch()
    plant(spare)
    with pytest.raises(RuntimeError, match=f"{folder} .* or in {spare} .*cache_dir"):
        fetch(folder)


def test_processes_can_fill_one_cache_at_once(folder):
    code = "import scanengine.tensor as T; x = T.vector(); print(T.tanh(x).sum().eval({x: [0, 50]}))"
    environment = os.environ | {"SCANENGINE_FLAGS": f"device=cpu,cache_dir={folder}"}
    children = [
        subprocess.Popen([sys.executable, "-Werror", "-c", code], env=environment, stdout=subprocess.PIPE)
        for _ in range(4)
    ]
    assert [child.communicate(timeout=120)[0] for child in children] == [b"1.0\n"] * 4
    assert [path.suffix for path in folder.iterdir()] == [".so"]


@pytest.mark.parametrize(
    ("name", "members", "is_own"), [("me", [], True), ("me", ["me", "you"], False), ("staff", [], False)]
)
def test_a_group_may_write_only_if_it_is_the_user_alone(tmp_path, monkeypatch, name, members, is_own):
    tmp_path.chmod(0o775)
    user = SimpleNamespace(pw_name="me", pw_gid=tmp_path.stat().st_gid)
    monkeypatch.setattr(cache.pwd, "getpwuid", lambda _: user)
    monkeypatch.setattr(cache.grp, "getgrgid", lambda _: SimpleNamespace(gr_name=name, gr_mem=members))
    with contextlib.nullcontext() if is_own else pytest.raises(PermissionError):
        cache.claim(tmp_path)
