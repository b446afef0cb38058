"""Work and memory grow with the steps and the table as the plain loop's do: counted, and not timed."""

import pytest

from tests.properties import claims, script
from tests.properties.tables import ENCLOSURES, READS, WRITES, Recipe, write_program

SIZES = {"S": 40, "V": 200}
ACCESSES = [*READS, *WRITES]


def one_thing_at_a_time():
    yield from (Recipe(access, order=0) for access in ACCESSES)
    yield from (Recipe(access) for access in [*READS, "set", "add", "set a window", "read and write"])
    yield from (Recipe("row", (each,), order=0) for each in ENCLOSURES)
    for access in ("row", "read and write"):
        yield from (Recipe(access, loop=loop) for loop in ("scan", "backwards", "until"))
        yield from (Recipe(access, ("jit",)), Recipe(access, order=2))


@pytest.mark.parametrize("recipe", list(one_thing_at_a_time()), ids=str)
def test_cost_grows_like_the_plain_loops(recipe):
    program = write_program(recipe, **SIZES)
    print(script.source(program))  # shown if it fails
    claims.cost_grows_like_the_plain_loops(program)
