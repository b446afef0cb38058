"""Lowering a graph, task by task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from scanengine._config import Config
from scanengine.graph.dtypes import BOOL
from scanengine.graph.node import Node, Value, scalars_in
from scanengine.graph.sizes import as_atom, product, select
from scanengine.graph.walk import ancestors
from scanengine.lowering import make_kernel
from scanengine.lowering.backend import Computation
from scanengine.lowering.block import BlockLowering, Context
from scanengine.lowering.loops import lower_loop
from scanengine.lowering.products import lower_product
from scanengine.lowering.program import AllreduceCall, Fail, Machine, Program
from scanengine.lowering.schedule import Task, TaskKind, schedule
from scanengine.lowering.views import Buffer, IotaSource, Role, View, literal, of_size
from scanengine.ops.allreduce import Allreduce
from scanengine.ops.control import Cond, Guard
from scanengine.ops.leaves import Constant, FromSize, Iota, Undefined
from scanengine.ops.movement import Assume, Broadcast, Reshape, Transpose, repeated_axes
from scanengine.ops.predicates import Branch, is_flag, truth_of
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import CumSum
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Concat, SetSlice, Slice, window_of
from scanengine.passes.pipeline import PIPELINES, optimise
from scanengine.passes.rewrite import PassTarget


def lower_computation(
    computation: Computation, settings: Config, target: PassTarget, machine: Machine
) -> Program:
    """Optimise and lower."""
    roots = computation.roots
    if not computation.is_optimised:
        roots = optimise(roots, PIPELINES[settings.optimizer], target)
    return _lower(computation, roots, machine, fuse=settings.optimizer != "None")


def _lower(computation: Computation, roots: Sequence[Value], machine: Machine, *, fuse: bool) -> Program:
    """The program for `computation`, whose roots have become `roots`."""
    inputs, _, outputs, overwritten, _ = computation
    nodes = ancestors(roots, bodies=True)
    # What a guard records is fetched only if it fires.
    sizes = [
        size for node in nodes for size in (node.sizes[:1] if isinstance(node.op, Guard) else node.sizes)
    ]
    tested = (x for node in nodes if isinstance(node.op, Cond) for x in node.inputs)
    context = Context(machine, fuse, set(scalars_in(sizes)), {x for x in tested if x.type == (BOOL, ())})
    top = BlockLowering(context, roots, {})
    buffers = [Buffer(x.dtype, x.shape, x.name or "input", x.node.origin, Role.INPUT) for x in inputs]
    targets = buffers[len(buffers) - overwritten :]
    for buffer in targets:
        top.allow_updates(buffer)
    run_block(top, {x: buffer.whole() for x, buffer in zip(inputs, buffers, strict=True)})
    end = len(roots) - overwritten
    results = [_result(top, value) for value in roots[len(roots) - len(outputs) : end]]
    top.overwrite([(x, buffer.whole()) for x, buffer in zip(roots[end:], targets, strict=True)])
    return Program(buffers, top.statements, results)


def _result(top: BlockLowering, value: Value) -> View:
    view = top.view(value)
    is_own = isinstance(view.source, Buffer) and view.source.role is Role.TEMPORARY and view.is_dense
    # A small part of a large buffer would keep all of it alive. A history has few rows to spare.
    is_stack = is_own and _is_history(top, value) and view.shape[1:] == view.buffer.shape[1:]
    if not (is_stack or (is_own and product(view.shape) == view.buffer.count)):
        view = top.dense_copy(value)
    view.buffer.role = Role.RESULT
    return View(view.source, view.offset, value.shape, view.strides)


def _is_history(top: BlockLowering, value: Value) -> bool:
    """Whether `value` is all the rows that a loop stored: every one, or the sample that a slice takes."""
    if isinstance(value.op, Slice) and isinstance(value.inputs[0].op, Scan):
        return top.view(value.inputs[0]).sampled > 1
    return isinstance(value.op, Scan)


def run_block(here: BlockLowering, given: Mapping[Value, View]) -> None:
    """Emit the statements that compute the block's roots from the views `given`."""
    for value, view in given.items():
        here.place(value, view)
    lowerings = {TaskKind.FUSED: _fused, TaskKind.COPY: _copied, TaskKind.UPDATE: _update}
    for task in schedule(here.regions, here.context.machine, fuse=here.context.fuse):
        with here.under(task.predicate):
            results = lowerings.get(task.kind, _single)(here, task)
            for node in task.nodes:
                here.finish(node)
            for value, view in results.items():
                here.place(value, view)


def _fused(here: BlockLowering, task: Task) -> dict[Value, View]:
    members = set(task.nodes)
    values = [node.outputs[0] for node in task.nodes]
    stored = {x: here.target(x) for x in values if x in here.roots or not members.issuperset(here.users[x])}
    here.emit(make_kernel.fused(task, here.view, stored))
    return stored


def _copied(here: BlockLowering, task: Task) -> dict[Value, View]:
    [node] = task.nodes
    [value] = node.outputs
    here.copy(here.view(node.inputs[0]).sliced(window_of(node)), target := here.target(value), node.origin)
    return {value: target}


def _single(here: BlockLowering, task: Task) -> dict[Value, View]:
    [node] = task.nodes
    if isinstance(node.op, Scan):
        return lower_loop(here, node, run_block)
    [value] = node.outputs
    return {value: _as_view(here, value) or _computed(here, node)}


def _as_view(here: BlockLowering, value: Value) -> View | None:
    match value.op:
        case Constant(array):
            if array.size == 1:
                return literal(array, array.ndim)
            return Buffer(
                array.dtype, array.shape, "constant", value.node.origin, Role.CONSTANT, array
            ).whole()
        case FromSize():
            return of_size(value.node.sizes[0])
        case Iota():
            return View(IotaSource(), 0, value.shape, (1,))
        case Undefined():
            return View(IotaSource(value.dtype), 0, value.shape, (0,) * value.ndim)
        case Assume():
            return here.view(value.inputs[0])
        case Reshape():
            [x] = value.inputs
            return here.view(x).reshaped(value.shape) or here.dense_copy(x).reshaped(value.shape)
        case Transpose(axes):
            return here.view(value.inputs[0]).transposed(axes)
        case Broadcast():
            return here.view(value.inputs[0]).repeated(value.shape, repeated_axes(value))
        case Slice():
            return here.view(value.inputs[0]).sliced(window_of(value.node))
    return None


def _computed(here: BlockLowering, node: Node) -> View:
    [value] = node.outputs
    match node.op:
        case _ if is_flag(value):
            return _flag(here, node)
        case Cond():
            return _choice(here, node)
        case MatMul():
            return lower_product(here, node)
        case Guard():
            return _guard(here, node)
        case Allreduce():
            here.emit(AllreduceCall(total := here.dense_copy(node.inputs[0]), node.origin))
            return total
    target = here.target(value)
    match node.op:
        case Concat() as concat:
            for part, window in zip(node.inputs, concat.windows(value), strict=True):
                here.copy(here.view(part), target.sliced(window), node.origin)
        case CumSum(axis):
            here.emit(make_kernel.cumsum(here.view(node.inputs[0]), target, axis, node.origin))
        case _:
            raise NotImplementedError(f"{node.op.label} has no lowering")
    return target


def _flag(here: BlockLowering, node: Node) -> View:
    """Worked out where sizes are, so that the device is neither asked nor waited for."""
    if isinstance(node.op, Cond):
        return of_size(here.assign(select(*(here.context.truths[x] for x in node.inputs))), BOOL)
    return of_size(truth_of(node.inputs[0].as_size()), BOOL)


def _choice(here: BlockLowering, node: Node) -> View:
    """The result stays where one side lies, if the other lies there too or may be put there."""
    (condition, a, b), [value] = node.inputs, node.outputs
    first, second = (here.predicate.taking(Branch(condition, taken)) for taken in (True, False))
    target = None
    if a.shape == b.shape and here.view(a).coincides_with(here.view(b)):
        return here.view(a)
    if a.shape == b.shape:
        target = here.reuse_in_place(a, node, second) or here.reuse_in_place(b, node, first)
    target = target or here.target(value)
    truth = here.context.truths[condition]
    for side, is_taken in ((a, truth), (b, 1 - truth)):
        with here.only_if(is_taken):
            here.copy(here.view(side), target, node.origin)
    return target


def _update(here: BlockLowering, task: Task) -> dict[Value, View]:
    node = task.nodes[-1]
    base, [value] = node.inputs[0], node.outputs
    if node in here.updated:
        return {value: here.view(base)}
    target = here.reuse_in_place(base, node, in_any_order=True) or here.target(value)
    if not isinstance(base.op, Undefined):
        here.copy(here.view(base), target, node.origin)
    if isinstance(node.op, SetSlice):
        here.emit(make_kernel.fused(task, here.view, {value: target}))
    else:
        here.emit(make_kernel.scatter(node, here.view, target))
    return {value: target}


def _guard(here: BlockLowering, node: Node) -> View:
    assert isinstance(node.op, Guard)
    broken, *facts = node.sizes
    if broken != 0:
        with here.only_if(broken):
            for value in scalars_in(facts):
                if value not in here.context.scalars and here.view(value) != of_size(value.as_size()):
                    here.read(value, as_atom(value.as_size()))
            here.emit(Fail(node.op.check, tuple(facts)))
    return here.view(node.inputs[0])
