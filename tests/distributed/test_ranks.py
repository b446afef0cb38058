"""Joining, and the sums and messages that pass between ranks."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine import distributed
from scanengine.cpu.threads import available_cores

ALONE = """
import scanengine as se
{}
w = se.shared(0.0)
se.function([], updates=se.nn.optim.sgd(w, [w], 1), device="reference")()
print(se.distributed.rank(), se.distributed.size(), w.get_value())
"""


def run_alone(first_line, **variables):
    command = [sys.executable, "-c", ALONE.format(first_line)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def test_a_process_alone_needs_no_mpi():
    done = run_alone("import sys; sys.modules['mpi4py'] = None; se.distributed.init()")
    assert (done.stdout, done.stderr) == ("0 1 -1.0\n", "")


def test_a_launched_process_without_mpi4py_says_what_to_install():
    done = run_alone("import sys; sys.modules['mpi4py'] = None; se.distributed.init()", PMI_SIZE="2")
    assert "one of 2 processes" in done.stderr
    assert "`mpi` extra" in done.stderr


def test_processes_that_never_join_train_apart_and_are_warned_once(mpirun):
    job = mpirun(2, "-c", ALONE.format(""))
    assert job.stdout.count("-1.0") == job.stderr.count("each works alone") == 2
    job = mpirun(2, "-c", ALONE.format("from mpi4py import MPI; se.distributed.init(MPI.COMM_SELF)"))
    assert (job.returncode, job.stdout.count("-1.0"), job.stderr) == (0, 2, "")


def test_a_launcher_of_another_mpi_is_refused(mpirun):
    misled = "import os; os.environ['OMPI_COMM_WORLD_SIZE'] = '2'; se.distributed.init()"
    assert "sees only this one" in mpirun(1, "-c", ALONE.format(misled)).stderr


def pass_things_round():
    rank = distributed.rank()
    distributed.init()  # a second time
    return {
        "place": (rank, distributed.local_rank(), distributed.size(), se.config.threads),
        "gathered": distributed.gather({"rank": rank}),
        "broadcast": distributed.broadcast(np.full(2, rank), root=2).tolist(),
        "shards": [
            distributed.shard(list("abcd")),
            distributed.shard(np.arange(4).reshape(2, 2), -1).tolist(),
        ],
        "sums": distributed.all_sum((rank > 0, np.int64(2**60 + rank), np.full((2, 1), 0.5, "float16").T)),
        "mean": distributed.average([np.nan, 1, 4][rank], weight=rank),
    }


def test_arrays_and_objects_pass_between_ranks(on_ranks):
    results = on_ranks(3, pass_things_round)
    threads = max(available_cores() // 3, 1)
    assert [each["place"] for each in results] == [(rank, rank, 3, threads) for rank in range(3)]
    assert [each["shards"] for each in results] == [
        [["a", "b"], [[0], [2]]],
        [["c"], [[1], [3]]],
        [["d"], [[], []]],
    ]
    for each in results:
        assert each["gathered"] == [{"rank": 0}, {"rank": 1}, {"rank": 2}]
        assert (each["broadcast"], each["mean"]) == ([2, 2], 3)
        assert [(x.dtype, x.tolist()) for x in each["sums"]] == [
            ("int64", 2),
            ("int64", 3 * 2**60 + 3),
            ("float16", [[1.5, 1.5]]),
        ]


def sum_in_a_graph():
    """On rank 1 the first sum is multiplied by nothing, and the others could run in either order."""
    x = T.vector("x", "float64")
    unneeded = (x * distributed.all_sum(x.sum())).sum()
    slow, quick = (
        distributed.all_sum(T.cumsum(x * x)[-1:].sum() * np.ones(2)),
        distributed.all_sum(x.shape[0]),
    )
    outputs = [unneeded, slow, quick, se.grad(unneeded, x)]
    f = pickle.loads(pickle.dumps(se.function([x], outputs[:: -1 if distributed.rank() else 1])))
    return f([[1, 2], []][distributed.rank()]), f.explain([1, 2])


def test_sums_in_a_graph_run_in_the_order_written_and_have_gradients(device, on_ranks):
    (first, schedule), (second, _) = on_ranks(2, sum_in_a_graph)
    assert [x.tolist() for x in first] == [9, [5, 5], 2, [6, 6]]
    assert [x.tolist() for x in second[::-1]] == [0, [5, 5], 2, []]
    assert schedule.count("sum over ranks") == (0 if device == "reference" else 4)


def test_a_sum_that_some_ranks_might_skip_is_refused():
    x = T.vector("x")
    with pytest.raises(ValueError, match=r"test_ranks.py:\d+ .* the step of a loop"):
        se.function([x], se.map(distributed.all_sum, [x])[0])
    with pytest.raises(ValueError, match="one branch of an ifelse"):
        se.function([x], se.ifelse(x[0] > 0, distributed.all_sum(x), x))


def test_a_joined_loss_sends_only_the_gradients_that_are_used_and_has_no_second_derivative():
    x, w, scale = T.vector("x"), se.shared(np.ones(2, "float32")), se.shared(np.float32(3))
    loss = distributed.joined((scale * x * w * w).mean(), [w], x.shape[0])
    for wrt, messages, wanted in [([w], 1, [[3, 6]]), ([w, scale], 2, [[3, 6], 1.5])]:
        f = se.function([x], se.grad(loss, wrt), device="cpu")
        assert [each.tolist() for each in f([1, 2])] == wanted
        assert f.explain([1, 2]).count("sum over ranks") == messages
    with pytest.raises(ValueError, match="cannot be differentiated again"):
        se.grad(se.grad(loss, w).sum(), w)


def test_each_program_of_the_manual_runs_alone_and_on_three_ranks(mpirun, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text("utf-8")
    (tmp_path / "train.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    jobs = [mpirun(count, "train.py") for count in (1, 3)]
    assert [job.returncode for job in jobs] == [0, 0], jobs
    alone, together = (re.findall(r"final loss (\S+)", job.stdout) for job in jobs)
    assert len(alone) == 1
    np.testing.assert_allclose(np.float64(together), np.float64(alone), rtol=1e-3)
