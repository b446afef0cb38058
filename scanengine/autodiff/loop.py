"""The gradient of a loop: another loop, run the other way, whose body is the body's gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from scanengine.autodiff.cotangents import Cotangent, Update
from scanengine.graph.dtypes import BOOL, compute_dtype
from scanengine.graph.node import Node, Scope, Value, scalars_in, varies
from scanengine.graph.sizes import Size, at_most, less, minimum
from scanengine.ops.annotations import alias, unannotated
from scanengine.ops.control import cond
from scanengine.ops.elementwise import accumulate, add, cast, multiply, where
from scanengine.ops.gather import Scatter
from scanengine.ops.leaves import constant, from_size, parameter, step_parameter
from scanengine.ops.movement import assume, full, is_filled_with, reshape, zeros_like
from scanengine.ops.predicates import Branch, Flags, Path, has_steps, simplest
from scanengine.ops.reduce import reduce
from scanengine.ops.residuals import residual_in
from scanengine.ops.scan import Carry, Scan, ScanSequence, Stack, sequence_of
from scanengine.ops.segments import body_rebuilder, in_segments
from scanengine.ops.slices import Span, along, set_slice, take_rows, take_slice, whole

Pairs = list[tuple[Value, Value]]
Cotangents = Mapping[Value, Cotangent]
PullBack = Callable[..., Cotangents]


@dataclass(frozen=True)
class _Problem:
    """A loop that has run, the cotangents of its results, and the steps to go back through."""

    loop: Scan
    saved: dict[Value, Value]
    """The stacked result for each residual."""
    of_finals: dict[Carry, Value]
    of_stacks: Pairs
    """A value of the body, and the cotangent of its stacked result."""
    active: set[Value]
    first: Size
    count: Size
    path: Path
    """Where the backward loop runs."""

    def rows(self, sequence: Value) -> Value:
        return take_rows(sequence, self.first, self.count)

    def along(self, paths: Iterable[Path]) -> list[Path]:
        return [tuple(dict.fromkeys((*self.path, *path))) for path in paths]


def loop_vjp(
    node: Node,
    given: Mapping[Value, Value],
    path: Path,
    active: set[Value],
    into: Cotangents,
    pull_back: PullBack,
) -> None:
    """Add `into` the cotangents of a loop's inputs what those `given` for its results give on `path`."""
    loop = node.op
    assert isinstance(loop, Scan)
    results = loop.results(node)
    of_finals = {
        c: g for c, final in zip(loop.carries, results.finals, strict=True) if (g := given.get(final))
    }
    of_stacks, saved = [], {}
    for stack, stacked in zip(loop.stacks, results.stacked, strict=True):
        if stack.is_residual:
            saved[residual_in(stack)] = stacked
        if cotangent := given.get(stacked):
            carry = next((c for c in loop.carries if c.next is stack.value and not loop.reverse), None)
            if carry is not None and (last := _only_last_row(cotangent)):
                of_finals[carry] = accumulate(of_finals[carry], last) if carry in of_finals else last
            else:
                of_stacks.append((stack.value, cotangent))
                if loop.owns(result := unannotated(stack.value)):  # it is stored anyway
                    saved.setdefault(result, stacked)
    steps = loop.steps_run(node)
    count = steps if loop.truncate is None else minimum(steps, loop.truncate)
    first = 0 if loop.reverse else steps - count
    problem = _Problem(loop, saved, of_finals, of_stacks, active, first, count, path)
    if loop.checkpoint is not None and loop.checkpoint > 1 and loop.truncate is None:
        _through_segments(problem, loop.checkpoint, into, pull_back)
        return
    is_cut = cast(from_size(less(count, steps)), BOOL)
    for initial, term in _through_steps(problem, into, pull_back):
        if initial in active:
            into[initial].add(term if count == steps else where(is_cut, 0, term), path)


def _only_last_row(cotangent: Value) -> Value | None:
    """The row, if `cotangent` is that of ``h[-1]``. The backward loop then needs no sequence of zeros."""
    match cotangent:
        case Value(Scatter(0, True), [base, row, index]) if not index.ndim and index.as_size() == -1:
            return row if is_filled_with(base, 0) else None
    return None


def _through_steps(problem: _Problem, into: Cotangents, pull_back: PullBack) -> Pairs:
    """Add the terms for the sequences and invariants, and return those for the initial states."""
    loop, active = problem.loop, problem.active
    step = step_parameter(scope := Scope())
    carries = [carry for carry in loop.carries if carry.current in active or carry in problem.of_finals]
    sequences = [sequence for sequence in loop.sequences if sequence.row in active]
    totals = {x: parameter(scope, compute_dtype(x.dtype), x.shape) for x in loop.invariants if x in active}

    incoming = [parameter(scope, *carry.current.type) for carry in carries]
    cotangent_feeds = [sequence_of(scope, problem.rows(cotangent)) for _, cotangent in problem.of_stacks]
    seeds = [(carry.next, cotangent) for carry, cotangent in zip(carries, incoming, strict=True)]
    seeds += [
        (value, sequence.row) for (value, _), sequence in zip(problem.of_stacks, cotangent_feeds, strict=True)
    ]
    varying = [*(carry.current for carry in carries), *(sequence.row for sequence in sequences)]
    found = pull_back(seeds, [*varying, *totals], loop.scope, starts=totals)
    terms = {x: found[x].value() for x in varying if found[x].live}
    totals = {x: total for x, total in totals.items() if found[x].live}

    # The terms still read the forward body. Feed them its sequences and residuals instead.
    sources = {**problem.saved, **{sequence.row: sequence.source for sequence in loop.sequences}}
    forward_feeds = {value: sequence_of(scope, problem.rows(source)) for value, source in sources.items()}
    copy = body_rebuilder(loop, {loop.step: from_size(step.as_size() + problem.first)})
    for value in sorted(forward_feeds, key=lambda x: x.node.serial):
        row = forward_feeds[value].row
        if varies(value.shape, loop.scope):
            copy.run(scalars_in(value.shape))
            copy.bind(value, take_slice(row, whole(copy.sizes(value.shape))))
        else:
            copy.bind(value, assume(row, value.shape))
    terms = dict(zip(terms, copy.run(terms.values()), strict=True))
    threaded = {x for x in totals if not (found[x].is_always_dense or into[x].is_empty)}
    sums = [
        Carry(
            total,
            cast(into[x].total(), total.dtype) if x in threaded else zeros_like(total),
            assume(copy.run([found[x].total()])[0], total.shape),
        )
        for x, total in totals.items()
    ]
    live = {x: simplest(found[x].live) for x in totals}
    flags = Flags()
    ever = {
        paths: _ever(scope, *copy.run([flags.of_any(paths)]))
        for paths in dict.fromkeys(live.values())
        if any(loop.owns(x) for path in paths for branch in path for x in branch.operands)
    }

    states = [
        Carry(
            now,
            problem.of_finals.get(c) or zeros_like(now),
            assume(terms.get(c.current) or zeros_like(now), now.shape),
        )
        for c, now in zip(carries, incoming, strict=True)
    ]
    sequences = [sequence for sequence in sequences if sequence.row in terms]
    backward = Scan(
        step,
        problem.count,
        (*states, *sums, *ever.values()),
        (*cotangent_feeds, *forward_feeds.values()),
        tuple(Stack(assume(terms[sequence.row], sequence.row.shape)) for sequence in sequences),
        reverse=not loop.reverse,
        name=loop.name,
        may_stack=loop.may_stack,
        is_gradient=True,
        is_batch=loop.is_batch,
    )
    finals, stacked, _ = backward.run()
    final_of = dict(zip(backward.carries, finals, strict=True))
    for x, carry in zip(totals, sums, strict=True):
        if live[x] in ever:
            paths = problem.along([(Branch(final_of[ever[live[x]]], True),)])
        else:
            paths = problem.along((*_if_any(problem.count), *path) for path in live[x])
        if x in threaded:
            into[x].restart(final_of[carry], problem.path, paths)
        else:
            into[x].add(cast(final_of[carry], x.dtype), problem.path, paths)
    for sequence, rows in zip(sequences, stacked, strict=False):
        into[sequence.source].add(_padded(rows, sequence.source, problem.first), problem.path)
    return [(carry.initial, final) for carry, final in zip(carries, finals, strict=False)]


def _if_any(steps: Size) -> Path:
    return () if at_most(1, steps) else (has_steps(steps),)


def _ever(scope: Scope, flag: Value) -> Carry:
    """Whether `flag` has held at any step."""
    so_far = parameter(scope, BOOL, ())
    return Carry(so_far, constant(False), cond(flag, constant(True), so_far))


def _running_total(scope: Scope, term: Value) -> Carry:
    dtype = compute_dtype(term.dtype)
    total = parameter(scope, dtype, term.shape)
    return Carry(total, zeros_like(total), add(total, cast(term, dtype)))


def _padded(rows: Value, like: Value, first: Size) -> Value | Update:
    if rows.shape[0] == like.shape[0]:
        return rows
    window = along(like.shape, 0, Span(first, rows.shape[0]))
    return lambda total: set_slice(total, window, cast(rows, total.dtype), adds=True)


def _through_segments(problem: _Problem, steps: int, into: Cotangents, pull_back: PullBack) -> None:
    """Checkpointing: differentiate an equal loop of segments, whose gradient recomputes each one.

    That loop stacks nothing. It carries the inner product of the stacked values with their
    cotangents instead, which has the same gradient.
    """
    loop = problem.loop
    scope = loop.scope
    sequences = [ScanSequence(sequence.row, problem.rows(sequence.source)) for sequence in loop.sequences]
    carries = list(loop.carries)
    for value, cotangent in problem.of_stacks:
        sequences.append(sequence := sequence_of(scope, problem.rows(cotangent)))
        weighted = multiply(value, assume(sequence.row, value.shape))
        carries.append(_running_total(scope, reshape(reduce("sum", weighted, range(value.ndim)), ())))

    # The gradient is wanted for this use of each input alone, so each gets a value of its own.
    inputs = [
        *(c.initial for c in loop.carries),
        *(sequence.source for sequence in loop.sequences),
        *loop.invariants,
    ]
    own = {x: alias(x) for x in inputs if x in problem.active}
    carries = [carry._replace(initial=own.get(carry.initial, carry.initial)) for carry in carries]
    sequences[: len(loop.sequences)] = [
        ScanSequence(f.row, problem.rows(own.get(f.source, f.source))) for f in loop.sequences
    ]
    plain = replace(
        loop, length=problem.count, carries=tuple(carries), sequences=tuple(sequences), stacks=(), stop=None
    )
    plain = plain.rebuilt(body_rebuilder(plain, {x: own[x] for x in loop.invariants if x in own}))

    finals = in_segments(replace(plain, is_gradient=True, owes_residuals=True), steps).run().finals
    seeds = [
        (final, problem.of_finals[c])
        for c, final in zip(loop.carries, finals, strict=False)
        if c in problem.of_finals
    ]
    seeds += [(total, full((), 1, total.dtype)) for total in finals[len(loop.carries) :]]
    targets = list(own.values())
    starts = {x: into[x].total() for x in own if into[x].start is not None}
    constants = {*targets, *(cotangent for _, cotangent in problem.of_stacks)}
    found = pull_back(seeds, targets, constants=constants, starts={own[x]: starts[x] for x in starts})
    for x, target in own.items():
        live = problem.along(found[target].live)
        if live and x in starts:
            into[x].restart(found[target].total(), problem.path, live)
        elif live:
            into[x].add(found[target].value(), problem.path, live)
