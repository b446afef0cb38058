"""Compilers that fail, die, hang, run out of room or are interrupted."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading

import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.cpu import libraries
from scanengine.cpu.compiler import NoCompilerError, find_compiler
from scanengine.gpu.compiler import cubin_for
from scanengine.gpu.device import open_device
from scanengine.toolchain import building

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

KERNEL = 'extern "C" __global__ void kernel(float *x) { *x = 1; }'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with se.config.change(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"


@pytest.fixture
def misbehave(tmp_path, monkeypatch):
    """Make the compiler run some shell commands first, whenever its arguments match `when`."""
    script, habit = tmp_path / "cc", tmp_path / "habit"
    script.write_text(f'#!/bin/sh\n. {habit}\nexec {find_compiler().command[0]} "$@"\n')
    script.chmod(0o700)
    monkeypatch.setenv("CC", str(script))
    return lambda commands, when="*-shared*": habit.write_text(f'case "$*" in {when}) {commands};; esac')


@pytest.fixture
def pipe(tmp_path):
    """A named pipe, whose end is read only when every process that opened it has gone."""
    os.mkfifo(tmp_path / "pipe")
    return tmp_path / "pipe"


@pytest.fixture
def ctrl_c():
    """SIGINT raises KeyboardInterrupt, even if a shell's ``&`` had it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def increment():
    x = T.vector("x")
    return se.function([x], x + 1)


def test_a_compiler_that_fails_gives_its_output_and_the_source(monkeypatch, folder):
    monkeypatch.setenv("CC", "cc -Dse_position=1")
    with pytest.raises(RuntimeError, match="error") as caught:
        increment()([1])
    [kept] = folder.iterdir()
    assert f"failed on {kept}:" in str(caught.value)
    assert caught.value.__suppress_context__
    assert "se_position" in kept.read_text()
    assert kept.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        (r"printf 'caf\351 \377' >&2; exit 1", r"failed on \S+\.c:\ncaf\ufffd \ufffd"),
        ("echo first; seq 99999; echo last; exit 1", r"(?s)\.c:\nfirst.{,4000}last"),
        ("echo dying; kill -9 $$", r"was killed \(Killed.*\) on \S+\.c:\ndying"),
        ("exit 0", r"wrote nothing on \S+\.c"),
    ],
    ids=["not UTF-8", "verbose", "killed", "silent"],
)
def test_any_end_of_a_compiler_is_one_error_and_the_function_works_afterwards(misbehave, commands, message):
    misbehave(commands)
    f = increment()
    with pytest.raises(RuntimeError, match=message):
        f([1])
    misbehave(":")
    assert f([1]) == 2


def test_a_compiler_that_has_gone_is_not_blamed_on_the_cache(misbehave):
    misbehave(":")
    f = increment()
    os.unlink(os.environ["CC"])
    with pytest.raises(RuntimeError, match=r"cc could not be started \(No such file"):
        f([1])


def test_a_compiler_that_hangs_is_given_up(misbehave, monkeypatch):
    monkeypatch.setattr(building, "BUILD_SECONDS", 0.2)
    misbehave("sleep 600")
    with pytest.raises(RuntimeError, match=r"did not finish in 0.2 s on \S+\.c"):
        increment()([1])


@pytest.mark.parametrize(
    ("commands", "reason"),
    [("sleep 600", "did not finish"), (r"printf '\377'; exit 1", "failed"), ("exit 0", "not like GCC")],
)
def test_a_compiler_that_cannot_describe_itself_is_no_compiler(misbehave, monkeypatch, commands, reason):
    monkeypatch.setattr(building, "QUERY_SECONDS", 0.1 if "sleep" in commands else 60)
    misbehave(commands, when="*")
    with pytest.raises(NoCompilerError, match=reason):
        find_compiler()


def test_a_cc_with_an_open_quote_is_no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "'cc")
    with pytest.raises(NoCompilerError, match="CC is not a command"):
        find_compiler()


def test_processors_that_differ_in_no_macro_do_not_share_code(misbehave, monkeypatch, folder):
    macros = []
    for number, option in enumerate(["-mhle", "-mno-hle", "-mno-hle"]):
        misbehave(f"echo cc1 {option} /tmp/cc{number}.s; exit 0", when="*-###*")
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/another-machine")
        macros.append(find_compiler().macros)
        assert increment()([1]) == 2
    assert len(set(macros)) == 1
    assert len(os.listdir(folder)) == 2


def test_a_full_cache_gives_a_warning_and_a_result(misbehave, folder):
    misbehave("echo 'ld: final link failed: No space left on device'; exit 1", when=f"*{folder}*")
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert increment()([1]) == 2
    assert os.listdir(folder) == []


def test_the_compiler_needs_no_room_outside_the_cache(misbehave, folder):
    misbehave('touch "$TMPDIR/scratch"; echo "$TMPDIR"; exit 1')
    with pytest.raises(RuntimeError, match=f"\n{folder}/build-"):
        increment()([1])
    assert [path.suffix for path in folder.iterdir()] == [".c"]


def test_no_room_anywhere_is_one_error_and_the_function_works_afterwards(misbehave, folder):
    misbehave("ulimit -c 0; ulimit -f 1")
    f = increment()
    with pytest.raises(
        RuntimeError, match=f"cannot keep compiled code in {folder} .File .* or in .*has room"
    ):
        f([1])
    misbehave(":")
    assert f([1]) == 2


@pytest.mark.parametrize("characters", [10**6, 1], ids=["one library", "several"])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_kills_the_compiler_and_its_children(misbehave, monkeypatch, folder, pipe, characters):
    monkeypatch.setattr(libraries, "_LIBRARY_CHARACTERS", characters)
    misbehave(f"(echo started; exec sleep 600) > {pipe} & wait")
    x = T.vector("x")
    f = se.function([x], [x.cumsum(), x.max(), x[::2] + 1])

    def interrupt():
        with pipe.open() as output:
            output.readline()
            signal.raise_signal(signal.SIGINT)
            output.read()

    (watcher := threading.Thread(target=interrupt, daemon=True)).start()
    with pytest.raises(KeyboardInterrupt):
        f([1, 2])
    for thread in [watcher, *(each for each in threading.enumerate() if each.name == "scanengine-build")]:
        thread.join(60)
        assert not thread.is_alive()
    assert os.listdir(folder) == []
    misbehave(":")
    assert f([1, 2])[1] == 2


def has_ended(output):
    """Whether all who write to a pipe go within a minute."""
    return bool(select.select([output], [], [], 60)[0]) and not output.read()


def test_ctrl_c_while_the_compiler_is_being_started_kills_it_and_its_children(misbehave, monkeypatch, pipe):
    """On a busy machine, a compiler is well under way before `Popen` has returned."""
    misbehave(f"(echo started; exec sleep 100) > {pipe} & wait")
    f, popen, started = increment(), subprocess.Popen, []

    def interrupted(command, **options):
        process = popen(command, **options)
        if "-shared" not in command:
            return process
        started.extend([process, output := pipe.open()])
        output.readline()
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    with pytest.raises(KeyboardInterrupt):
        f([1])
    compiler, output = started
    with compiler, output:
        assert has_ended(output)
    assert compiler.returncode == -signal.SIGKILL


@pytest.mark.parametrize("forks", [False, True], ids=["alone", "with a forked child"])
@pytest.mark.parametrize("death", [signal.SIGTERM, signal.SIGKILL], ids=lambda death: death.name)
def test_compilers_die_with_python(misbehave, folder, pipe, death, forks):
    misbehave(f"(echo started; exec sleep 100) > {pipe} & wait")
    script = f"""
        import os, signal, sys, threading, scanengine as se, scanengine.tensor as T
        se.config.cache_dir, x = {str(folder)!r}, T.vector("x")
        threading.Thread(target=se.function([x], x + 1, device="cpu"), args=[[1]]).start()
        sys.stdin.readline()
        if not ({forks} and os.fork()):
            print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as python,
        pipe.open() as output,
    ):
        output.readline()
        python.stdin.write(b"the compiler is running\n")
        assert python.stdout.readline() == b"True\n"
        python.send_signal(death)
        assert python.wait() == -death
        assert has_ended(output)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_does_not_wait_for_a_compiler_that_is_a_library(folder):
    release, builders = threading.Event(), []

    class Stubborn:
        version = "1"

        def build(self, source, options, cubin):
            builders.append(threading.current_thread())
            signal.raise_signal(signal.SIGINT)
            release.wait(60)

    with pytest.raises(KeyboardInterrupt):
        cubin_for(Stubborn(), KERNEL, "sm_80", str(folder))
    assert builders[0] is not threading.current_thread()
    assert builders[0].is_alive()
    assert os.listdir(folder) == []
    release.set()


def test_the_first_failure_does_not_wait_for_a_job_that_cannot_be_stopped():
    release, ran = threading.Event(), []
    jobs = [lambda: ran.append(release.wait(60)), lambda: 1 / 0]
    with pytest.raises(ZeroDivisionError):
        building.side_by_side(jobs, threads=2)
    assert ran == []
    release.set()


def test_with_no_thread_to_be_had_the_caller_builds(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert building.side_by_side([threading.get_ident] * 2, threads=2) == [threading.get_ident()] * 2


def test_a_function_can_be_compiled_after_the_main_thread_has_ended():
    script = """
        import atexit, threading, scanengine as se, scanengine.tensor as T
        x = T.matrix("x")

        def work():
            rows, _ = se.scan(lambda row, h: T.tanh(h @ x) + row, [x], [x[0]])
            print(se.function([x], rows.sum(), device="cpu")([[0] * 40] * 40))

        threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
        atexit.register(work)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, timeout=120)
    assert (done.stdout, done.stderr) == (b"0.0\n" * 2, b"")


@pytest.mark.cuda
def test_a_damaged_cubin_is_built_again(folder):
    device = open_device(0)
    cubin_for(device.compiler, KERNEL, device.limits.architecture, str(folder))
    [path] = folder.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    cubin = cubin_for(device.compiler, KERNEL, device.limits.architecture, str(folder))
    assert len(cubin) > 1000
    assert path.read_bytes().startswith(cubin)


@pytest.mark.cuda
def test_a_cuda_compiler_that_fails_gives_its_output_and_the_source(folder):
    device, source = open_device(0), KERNEL.replace("1", "missing")
    with pytest.raises(RuntimeError, match='"missing" is undefined') as caught:
        cubin_for(device.compiler, source, device.limits.architecture, str(folder))
    [kept] = folder.iterdir()
    assert str(kept) in str(caught.value)
    assert (kept.suffix, kept.read_text()) == (".cu", source)
