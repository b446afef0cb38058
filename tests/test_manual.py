"""The manual shows code that runs, and output that is real. Every fenced block is one of these:

`python`              Runs as a script, after the page's earlier blocks unless it imports scanengine itself.
`python`, then `text` Runs alone as model.py, with np, se and T, and prints or raises that text.
`console`             Each `$ command` runs in the checkout, and prints what follows it.
`sh`                  Each line is one that CI runs, or is too long a job and goes to its program's parser.
`text`                A diagram.

In quoted output, a line of `...` stands for any lines.
"""

import argparse
import contextlib
import importlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest

import scanengine as se
from tests.manual import PAGES, ROOT, anchors_of, blocks_of, programs_in, prose_of, text_of
from tests.shapecheck.programs import run

UNDER_MPIRUN = "docs/distributed.md"  # tests/distributed runs its blocks
BLOCKS = [block for page in PAGES if page != UNDER_MPIRUN for block in blocks_of(page)]
COMMANDS = [
    re.sub(r" +#.*", "", line)
    for block in BLOCKS
    if block.language == "sh"
    for line in block.source.splitlines()
]

VENV = "python3 -m venv .venv && . .venv/bin/activate"
IN_CI = {
    f"{VENV} && pip install . && python -m scanengine demo",
    f"{VENV} && pip install -e '.[test]' && tools/test",
    "tools/with-cudasim python -m pytest tests",
    "tools/with-cudasim --check",
}
"""``.ci/run`` does what these do, through ``tools/check-install`` and ``tools/test``."""

LONG_JOBS = (
    r"(?:tools/with-cudasim )?(?:python (?:-m )?)?(benchmarks/\w+\.py|tools/gpu-check|scanengine)( .*)?"
)

AFTERWARDS = {"docs/nn.md": 'assert train(batch, batch % 5) < 0.05 and history["loss"][-1] < 0.2'}


def cases(blocks):
    return [
        pytest.param(block, id=str(block), marks=[pytest.mark.cuda] * ('device="cuda"' in block.source))
        for block in blocks
    ]


def skip_without_extras(block):
    for name in re.findall(r"import (torch|pymc)\b", block.source):
        pytest.importorskip(name)


def printed_by(command, folder):
    flags = f"device=cpu,cache_dir={se.config.cache_dir}"
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"SCANENGINE_FLAGS": flags, "PATH": path}
    done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_shown(printed, quoted):
    """A line of ``...`` stands for any lines, and ``…`` for a number that varies with the compiler."""
    lines = (re.escape(line + "\n").replace("…", "[\\d,]+") for line in quoted.splitlines())
    pattern = "".join("(?:.*\n)*" if line == re.escape("...\n") else line for line in lines)
    assert re.fullmatch(pattern, printed), f"it is now:\n{printed}"


def test_every_block_is_of_a_kind_that_is_tested():
    others = [block for block in BLOCKS if block.language not in ("python", "console", "sh")]
    assert [str(block) for block in others if not (block.language == "text" and "─" in block.source)] == []
    assert [page for page in PAGES if re.search("```|~~~", prose_of(page))] == []


@pytest.mark.parametrize("program", cases(programs_in(BLOCKS)))
def test_a_program_runs_and_passes_its_own_assertions(program, tmp_path):
    skip_without_extras(program)
    ending = f"{AFTERWARDS.get(program.page, '')}\nprint('the end')"
    (tmp_path / "model.py").write_text(program.source + ending, "utf-8")
    assert printed_by("python model.py", tmp_path).endswith("the end\n")


@pytest.mark.parametrize("block", cases(block for block in BLOCKS if block.output is not None))
def test_a_program_prints_or_raises_what_is_shown(block):
    if 'device="cuda"' in block.source and "CUDASIM" not in os.environ:
        pytest.skip("the output is that of the simulated device")
    skip_without_extras(block)
    with contextlib.redirect_stdout(io.StringIO()) as printed, se.config.change(**vars(se.config)):
        if (error := run(block.source)) is not None:
            print(error)
    # The frames of the thread that runs the program are none of the manual's business.
    assert_shown(re.sub(r'  File "(?!model).*\n.*\n', "", printed.getvalue()), block.output)


@pytest.mark.parametrize("block", cases(block for block in BLOCKS if block.language == "console"))
def test_a_command_prints_what_is_shown(block):
    before, *exchanges = re.split(r"(?m)^\$ ", block.source)
    assert exchanges and not before
    for command, _, quoted in (exchange.partition("\n") for exchange in exchanges):
        assert_shown(printed_by(command, ROOT), quoted)


class Parsed(BaseException):
    """A program has accepted its arguments, and is stopped there."""


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - IN_CI))
def test_any_other_command_is_a_long_job_whose_program_accepts_it(command, monkeypatch):
    def stop(parser, arguments=None):
        raise Parsed(parser.parse_known_args(arguments)[1])

    job = re.fullmatch(LONG_JOBS, command)
    assert job, "make it a `console` block, or have CI run it"
    program, arguments = job.groups("")
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    monkeypatch.setattr(sys, "argv", [program, *shlex.split(re.sub(r"[][]", "", arguments))])
    monkeypatch.setattr(sys, "path", [*sys.path])
    path = ROOT / ("scanengine/__main__.py" if program == "scanengine" else program)
    with pytest.raises(Parsed) as parsed:
        runpy.run_path(str(path), run_name="__main__")
    assert parsed.value.args == ([],)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_path_leads_somewhere(page):
    prose = prose_of(page)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
    paths = re.findall(r"(?<![\w/.~-])(?:benchmarks|examples|scanengine|tests|tools)/[\w/.-]*\w", prose)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []


@pytest.mark.parametrize(
    ("module", "page"),
    [
        ("scanengine", "api"),
        ("scanengine.tensor", "api"),
        ("scanengine.tensor.linalg", "api"),
        ("scanengine.nn", "nn"),
        ("scanengine.distributed", "distributed"),
        ("scanengine.nn.init", "nn"),
        ("scanengine.nn.optim", "nn"),
        ("scanengine.torch", "torch"),
        ("scanengine.pymc", "pymc"),
    ],
)
def test_every_public_name_is_in_the_manual(module, page):
    prose = re.sub(r"`(\w+)1d`, `2d`, `3d`", r"`\g<1>1d \g<1>2d \g<1>3d`", prose_of(f"docs/{page}.md"))
    quoted = " ".join(re.findall(r"`[^`]*`", prose))
    assert set(importlib.import_module(module).__all__) - set(re.findall(r"\w+", quoted)) == set()


def test_the_api_page_has_a_row_for_every_setting():
    assert [name for name in vars(se.config) if f"| `{name}` |" not in text_of("docs/api.md")] == []
