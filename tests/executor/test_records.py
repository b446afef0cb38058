"""Python and the executor agree on the records, the opcodes and the routines' arguments."""

import ast
import ctypes
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from scanengine import perform
from scanengine.cpu import blas
from scanengine.executor import records
from scanengine.loopir.numpy_routines import routines
from scanengine.loopir.partition import Target
from scanengine.lowering.c_source import header


def test_every_struct_has_a_record():
    declared = {name for name, x in vars(records).items() if hasattr(x, "_fields")}
    assert declared == set(perform.LAYOUTS)


@pytest.mark.parametrize(
    "fields", ["keeps slot number", "slot keeps", "slot keeps number more", "slot keeps n"]
)
def test_a_record_that_differs_from_its_struct_is_refused(fields):
    record = NamedTuple("Request", [(name, int) for name in fields.split()])
    with pytest.raises(ImportError, match="the record Request is"):
        records.checked(record)


def test_inner_records_are_flattened_and_a_list_follows_its_length():
    operands = [records.Operand(at, False, at + 1, at + 2) for at in (10, 20, 30)]
    words = list(records.words_of(records.Blas(records.Cublas(1, 2, 3), 4, 5, 6, 7, *operands, 0, 0, 0, 99)))
    assert [words[records.place_of(records.Blas, x)] for x in ("m", "b.leading", "microseconds")] == [
        4,
        21,
        99,
    ]
    assert list(records.words_of(records.Result(3, 8, [5, 6]))) == [3, 8, 2, 5, 6]


def test_the_stub_lists_the_members_of_each_enumeration_in_order():
    stub = ast.parse(Path(perform.__file__).with_name("perform.pyi").read_text())
    classes = [each for each in stub.body if isinstance(each, ast.ClassDef)]
    enums = [each for each in classes if "IntEnum" in map(ast.unparse, each.bases)]
    listed = {each.name: [line.targets[0].id for line in each.body] for each in enums}
    built = {name: list(x.__members__) for name, x in vars(perform).items() if hasattr(x, "__members__")}
    assert listed == built


def test_the_gemm_routine_takes_the_fields_of_its_record_in_order():
    a, b, c = np.arange(12.0).reshape(3, 4), np.arange(35.0).reshape(5, 7), np.zeros((2, 6))
    gemm = records.Gemm(
        function=blas.gemm_address(a.dtype), itemsize=8, m=2, n=5, k=3,
        a=a.ctypes.data, a_stride=4, a_is_transposed=1,
        b=b.ctypes.data, b_stride=7, b_is_transposed=0,
        c=c.ctypes.data, c_stride=6,
    )  # fmt: skip
    registers = np.ones(perform.RESERVED_REGISTERS, "int64")
    routine = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * (1 + len(gemm)))(perform.ROUTINES["gemm"])
    assert routine(registers.ctypes.data, *gemm) == 0
    np.testing.assert_array_equal(c[:, :5], a[:, :2].T @ b[:3, :5])


@pytest.mark.parametrize("name", ["pack", "product"])
def test_the_routines_in_c_have_the_parameters_of_their_meanings(name):
    [parameters] = re.findall(rf"^void se_{name}\((.*?)\)", header("cpu", "product.h"), re.S | re.M)
    meaning = routines(Target(32, 1, 1))[name]
    assert re.findall(r"(\w+)\s*(?:,|$)", parameters) == list(inspect.signature(meaning).parameters)
