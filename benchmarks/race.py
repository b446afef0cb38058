"""Race scanengine against its peers on the same work, each in a process of its own.

Prints best warm times and `fastest peer / scanengine`. Every contender's numbers are
compared with the first peer's, by a random projection. A wrong answer or a crash makes the ratio 0.
"first" is the time to the first result, imports and compilation included; scanengine starts each
round with an empty cache. The megabytes are the process's peak resident size.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))  # `runpy` does not

from workloads import CELLS, FIELD, GROUPS, make
from workloads.workload import Run

ONLY_IF_NAMED = ("pytensor",)  # far behind, and slow to compile


class Result(NamedTuple):
    best: float
    first: float
    peak: float
    norms: list[float]
    marks: list[float]
    """A random projection of each result."""

    def agrees_with(self, reference: "Result", tolerance: float) -> bool:
        rows = zip(self.marks, reference.marks, reference.norms, strict=True)
        return all(abs(mark - wanted) <= tolerance * norm for mark, wanted, norm in rows)

    def __str__(self) -> str:
        return f"{self.best * 1e3:.2f} ms (first {self.first:.1f} s, {self.peak:.0f} MB)"


def contend(prepare: Callable[[], Run]) -> Result:
    began = time.perf_counter()
    run = prepare()
    values = [np.asarray(r, "float64").ravel() for r in run()]
    first = time.perf_counter() - began
    norms = [float(np.sqrt((v * v).sum())) for v in values]
    marks = [float((v * np.random.default_rng(1).normal(size=v.size)).sum()) for v in values]
    times, until = [], time.perf_counter() + 1
    while len(times) < 5 or time.perf_counter() < until:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Result(min(times), first, peak, norms, marks)


def contenders(name: str) -> list[str]:
    return list(make(name))


def in_a_process(who: str, name: str, options: argparse.Namespace) -> Result | None:
    """None if it failed."""
    command = [sys.executable, __file__, name, "--one", who, "--scale", str(options.scale)]
    command += ["--sizes", ",".join(map(str, options.sizes))]
    env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    with tempfile.TemporaryDirectory() as cache:
        env.update(SCANENGINE_FLAGS=f"device=cpu,cache_dir={cache}", JAX_PLATFORMS="cpu")
        done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    if done.returncode:
        print(f"  {who} failed: {done.stderr.strip().splitlines()[-1:]}")
        return None
    return Result(**json.loads(done.stdout.splitlines()[-1]))


def race(name: str, options: argparse.Namespace) -> float:
    # A child's peak resident size starts from its parent's, so this process makes no workload.
    with ProcessPoolExecutor(1) as helper:
        offered = helper.submit(contenders, name).result()
    entered = [x for x in offered if (x in options.who if options.who else x not in ONLY_IF_NAMED)]
    results: dict[str, Result] = {}
    void = False
    for who in entered * options.rounds:
        if result := in_a_process(who, name, options):
            results[who] = min(result, results.get(who, result))
        void |= result is None
    for who, result in results.items():
        reference = next(iter(results.values()))
        if not result.agrees_with(reference, 1e-3 if name in CELLS else 2e-3):
            print(f"  {who} is wrong: {result.marks} against {reference.marks}")
            void = True
    row = "  ".join(f"{who} {result}" for who, result in results.items())
    ours = results.pop("scanengine", None)
    ratio = min(results.values()).best / ours.best if ours and results and not void else 0
    print(f"{name}: x{ratio:.2f}  {row}", flush=True)
    return ratio


def draw(ratios: dict[str, float], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.5, 0.4 * len(ratios) + 0.9), layout="constrained")
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#3b6ea5"), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("the fastest peer's time over scanengine's (above 1, scanengine is faster)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def parse() -> argparse.Namespace:
    def words(text: str) -> list[str]:
        return text.split(",") if text else []

    def integers(text: str) -> list[int]:
        return [int(word) for word in words(text)]

    parser = argparse.ArgumentParser(description=__doc__)
    add, known = parser.add_argument, [*GROUPS, *CELLS, *FIELD]
    add("workloads", nargs="*", help=f"by default all; any of {', '.join(known)}")
    add("--who", type=words, default=[], metavar="A,B", help="by default all contenders but pytensor")
    add("--rounds", type=int, default=2, help="processes for each contender")
    add("--scale", type=float, default=1, help="multiplies the widths, to give awkward sizes")
    add("--sizes", type=integers, default=[], metavar="T,B,I,H", help="steps, batch and widths of the cells")
    add("--need", type=float, default=0, metavar="RATIO", help="fail if any ratio is less")
    add("--mean", type=float, default=0, metavar="RATIO", help="fail if their geometric mean is less")
    add("--chart", metavar="FILE.svg", help="draw the ratios")
    add("--one", metavar="WHO", help="run one contender in this process, and print its figures as JSON")
    options = parser.parse_args()
    named = options.workloads or (["cells"] if options.sizes else GROUPS)
    options.workloads = [name for each in named for name in GROUPS.get(each, [each])]
    if unknown := [name for name in options.workloads if name not in known]:
        parser.error(f"there is no workload {unknown[0]}; the choices are {', '.join(known)}")
    if options.sizes and (len(options.sizes) != 4 or not set(options.workloads) <= set(CELLS)):
        parser.error(f"--sizes takes four numbers, and only for {', '.join(CELLS)}")
    return options


def main() -> None:
    options = parse()
    if options.one:
        workload = make(options.workloads[0], options.scale, options.sizes)
        print(json.dumps(contend(workload[options.one])._asdict()))
        return
    ratios = {name: race(name, options) for name in options.workloads}
    mean, worst = math.prod(ratios.values()) ** (1 / len(ratios)), min(ratios, key=ratios.__getitem__)
    losses = sum(ratio < 1 for ratio in ratios.values())
    print(f"geometric mean x{mean:.2f}; {losses} of {len(ratios)} lost; least x{ratios[worst]:.2f} ({worst})")
    if options.chart:
        draw(ratios, options.chart)
    sys.exit(ratios[worst] < options.need or mean < options.mean)


if __name__ == "__main__":
    main()
