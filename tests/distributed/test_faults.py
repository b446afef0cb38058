"""What goes wrong on one rank reaches them all, and nothing hangs."""

import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine import distributed, nn


def trainer():
    """A fault can be caused by a shape, an integer, a float before the sum, or a float after it."""
    x, at, table = T.matrix("x"), T.scalar("at", "int64"), se.shared(np.ones((2, 3), "float32"), name="table")
    hs, _ = se.scan(lambda x_t, h: h + x_t @ table.T, [x], [T.zeros(2)])
    loss = hs.mean() * table[at, 0] * table[0, x[0, 0].astype("int64")]
    updates = nn.optim.sgd(loss, [table], 0.01)
    late = updates[table][0][(x[0, 1] + 0 * updates[table].sum()).astype("int64")]
    return se.function([x, at], late, updates=updates), table


def meet_each_fault():
    step, table = trainer()
    good = np.ones((4, 3), "float32"), 0
    faults = [(np.ones((4, 2), "float32"), 0), (good[0], 5), (np.float32([[7, 1, 1]]), 0)]
    errors = []
    for bad in [*faults, (np.float32([[1, 7, 1]]), 0)]:
        with pytest.raises(se.ShapeError) as caught:
            step(*(bad if distributed.rank() == 1 else good))
        errors.append(caught.value)
        assert (table.get_value() == 1).all()
    step(*good)
    return errors, table.get_value()


def test_a_shape_error_is_raised_on_every_rank_and_no_rank_updates(device, on_ranks):
    (theirs, their_table), (own, own_table) = on_ranks(2, meet_each_fault)
    assert [error.phase for error in theirs] == ["preflight", "preflight", "runtime", "runtime"]
    for copy, error in zip(theirs, own, strict=True):
        assert (type(copy), str(copy), copy.shapes) == (type(error), str(error), error.shapes)
        assert copy.origin[-1].filename == __file__
        assert copy.__notes__ == error.__notes__ == ["raised on rank 1 of 2"]
    assert (own_table != 1).any()
    np.testing.assert_array_equal(own_table, their_table)


def end_badly(how):
    from scanengine.distributed import _mpi

    _mpi.GRACE_SECONDS = 1 if how in ("beside a busy rank", "interrupted") else 60
    is_faulty = distributed.rank() == 1
    if is_faulty and how in ("while building", "beside a busy rank"):
        T.zeros((2, 3)) @ T.zeros(4)
    if is_faulty and how == "exit":
        sys.exit(0)
    if is_faulty and how == "finalize":
        _mpi.MPI.Finalize()
        return
    if is_faulty and how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if is_faulty and how == "interrupted":
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    elif how in ("beside a busy rank", "interrupted"):
        time.sleep(3600)
    trainer()[0](np.ones((4, 3 - is_faulty), "float32"), 0)


@pytest.mark.parametrize(
    ("how", "report", "copies"),
    [
        ("in a call", "[S002] dimension mismatch in gemv: (2,) x (3, 2)", 3),
        ("while building", "[S002] dimension mismatch in gemv: (2, 3) x (4,)", 3),
        ("beside a busy rank", "[S002] dimension mismatch in gemv: (2, 3) x (4,)", 1),
        ("exit", "rank 1 has ended, but other ranks still need it", 2),
        ("finalize", "rank 1 has ended, but other ranks still need it", 2),
        ("interrupted", "KeyboardInterrupt", 1),
        ("killed", "Traceback", 0),
    ],
)
def test_a_rank_that_ends_takes_the_others_with_it(launch, how, report, copies):
    with se.config.change(device="reference"):
        job = launch(3, end_badly, how)
    assert job.returncode != 0
    assert job.stderr.count(report) == copies, job.stderr


def lose_step():
    class LocalError(Exception):
        pass

    def raise_what_does_not_pickle():
        with distributed.together():
            if distributed.rank() == 1:
                raise LocalError("only here")

    mistakes = [
        lambda: distributed.all_sum(np.zeros(2 + distributed.rank())),
        lambda: distributed.gather(0) if distributed.rank() else distributed.broadcast(0),
        lambda: distributed.gather(0 if distributed.rank() else lambda: None),
        lambda: distributed.broadcast(0, root=2),
        raise_what_does_not_pickle,
    ]
    messages = []
    for mistake in mistakes:
        with pytest.raises(Exception) as caught:
            mistake()
        messages.append(str(caught.value))
    return messages, distributed.gather(distributed.rank())


def test_ranks_that_lose_step_are_told_how_and_can_go_on(on_ranks):
    for (sizes, acts, unpicklable, root, local), afterwards in on_ranks(2, lose_step):
        assert "rank 0 is summing 2 float64 numbers, while rank 1 is summing 3 float64 numbers" in sizes
        assert "rank 0 is in a broadcast from rank 0, while rank 1 is in a gather" in acts
        assert "lambda" in unpicklable
        assert "there is no rank 2" in root
        assert "only here" in local
        assert afterwards == [0, 1]


def fork_a_helper():
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(RuntimeError, match="fork"):
        pool.apply(distributed.gather, [0])
    return distributed.gather(distributed.rank())


def test_a_fork_of_a_rank_is_no_rank(on_ranks):
    assert on_ranks(2, fork_a_helper) == [[0, 1]] * 2
