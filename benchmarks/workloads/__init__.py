"""The workloads of the race, by name."""

from collections.abc import Sequence

import numpy as np

from . import cells
from .cells import CELLS
from .dynamic_programs import crf_grad, ctc_grad, dtw
from .sequence_models import (
    attention_train,
    deltanet_train,
    gla_train,
    mamba_train,
    mingru_train,
    slstm_train,
)
from .time_series import biquads, ets_grad, kalman_grad, kalman_small_grad, seir_grad
from .workload import Workload

FIELD = {
    maker.__name__.replace("_", "-"): maker
    for maker in (
        *(mingru_train, mamba_train, deltanet_train, gla_train, slstm_train, attention_train),
        *(crf_grad, ctc_grad, kalman_grad, kalman_small_grad, ets_grad, seir_grad, biquads, dtw),
    )
}
GROUPS = {"cells": list(CELLS), "field": list(FIELD)}


def make(name: str, scale: float = 1, sizes: Sequence[int] = ()) -> Workload:
    """`scale` multiplies the widths, or the length where there is no width. `sizes` are for `CELLS`."""

    def wide(n: int) -> int:
        return n and max(1, round(n * scale))

    if name in FIELD:
        return FIELD[name](np.random.default_rng(0), wide)
    steps, *widths = sizes or CELLS[name][2]
    return cells.workload(name, [steps if any(widths) else wide(steps), *map(wide, widths)])
