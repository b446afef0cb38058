import subprocess
import sys
import textwrap

import pytest


@pytest.mark.parametrize(
    "inside", ["cpu.backend.CpuBackend.compile", "runtime.specialise.Specialiser.assumptions_for"]
)
def test_a_child_can_call_what_another_thread_was_calling_at_the_fork(inside):
    script = f"""
        import os, signal, threading, scanengine as se
        se.config.device = "cpu"
        total, arrived, leave = se.shared(0.0), threading.Event(), threading.Event()
        f = se.jit(lambda x: x + 1), se.function([], updates={{total: total + 1}})
        original = se.{inside}

        def pause(*arguments):
            if threading.current_thread() is not threading.main_thread():
                arrived.set()
                leave.wait()
            return original(*arguments)

        se.{inside} = pause
        threading.Thread(target=f[1]).start()
        arrived.wait()
        if not os.fork():
            signal.alarm(60)
            print(f[0](1.0), f[1](), total.get_value(), flush=True)
            os._exit(0)
        os.wait()
        leave.set()
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, timeout=120)
    assert done.stdout == b"2.0 None 1.0\n", done.stderr
