"""Work and memory grow with the steps and the table as the plain loop's do: counted, and not timed."""

import itertools
import random

import pytest

from tests.properties import claims, script
from tests.properties.tables import ENCLOSURES, LOOPS, READS, WRITES, Recipe, write_program

SIZES = {"S": 40, "V": 200}
ACCESSES = [*READS, *WRITES]


def loops_for(access):
    """A checkpoint is a copy of the state, so it would be a copy of a carried buffer."""
    return [loop for loop in LOOPS if access in READS or loop != "checkpoint"]


def one_thing_at_a_time():
    yield from (Recipe(access, order=order) for access in ACCESSES for order in (0, 1))
    for access in ("row", "read and write"):
        yield from (Recipe(access, (each,), order) for each in ENCLOSURES for order in (0, 1))
        yield from (Recipe(access, loop=loop) for loop in loops_for(access)[1:])
        yield from (Recipe(access, dtype="float16"), Recipe(access, order=2))


def mixed(count):
    source = random.Random(0)
    for access in itertools.islice(itertools.cycle(ACCESSES), count):
        enclosures = tuple(source.choices(ENCLOSURES, k=source.choice([1, 2, 2])))
        order, loop = source.choice([0, 1, 1]), source.choice(loops_for(access))
        yield Recipe(access, enclosures, order, loop, source.choice(["float32", "float32", "float16"]))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*one_thing_at_a_time(), *mixed(27)], ids=str)
def test_cost_grows_like_the_plain_loops(recipe):
    program = write_program(recipe, **SIZES)
    print(script.source(program))  # shown if it fails
    claims.cost_grows_like_the_plain_loops(program)
