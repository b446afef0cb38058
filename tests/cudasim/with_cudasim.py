"""What `tools/with-cudasim` runs: provide whatever is missing, then become the command."""

import contextlib
import io
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from provision import driver, packages, toolkit
from provision.cache import UnavailableError

USAGE = """usage: with-cudasim COMMAND...   run COMMAND on the stand-in CUDA driver
       with-cudasim --check      say whether the stand-in can be had here"""


def prepend(environment: dict[str, str], name: str, folders: list[Path]) -> None:
    entries = [str(folder) for folder in folders]
    if environment.get(name):
        entries.append(environment[name])
    if entries:
        environment[name] = os.pathsep.join(entries)


def stand_in_environment() -> dict[str, str]:
    """This process's environment, with the stand-in in place of a driver."""
    cuda = toolkit.provide()
    environment = dict(os.environ, CUDASIM="1")
    with ThreadPoolExecutor(1) as pool:  # PyCUDA's build keeps only one core busy
        library = pool.submit(driver.provide, cuda)
        prepend(environment, "PYTHONPATH", packages.provide(cuda))
        prepend(environment, "LD_LIBRARY_PATH", [library.result()])
    environment["CUDASIM_TOOLKIT"] = str(cuda)
    return environment


def become(command: list[str], environment: dict[str, str]) -> int:
    """Replace this process with `command`; on failure, return the status that a shell would."""
    # Python ignores these signals, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"with-cudasim: {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def main(arguments: list[str]) -> int:
    if arguments in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    if not arguments or (arguments[0].startswith("-") and arguments != ["--check"]):
        print(USAGE, file=sys.stderr)
        return 2
    try:
        if arguments == ["--check"]:
            # Callers quote the output as the reason, so it must not have progress in it.
            with contextlib.redirect_stderr(io.StringIO()):
                toolkit.provide()
            return 0
        return become(arguments, stand_in_environment())
    except (UnavailableError, OSError) as error:
        print(f"with-cudasim: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
