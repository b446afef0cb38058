"""From kernels to one thread's tasks, with the addresses of the tier that each access is to."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from scanengine.gpu.persistent import partials
from scanengine.gpu.persistent.barriers import FIRST, Row, Use
from scanengine.gpu.persistent.contraction import Home
from scanengine.gpu.persistent.layout import Layout
from scanengine.gpu.persistent.ownership import Sharded
from scanengine.gpu.persistent.products import ResidentProduct
from scanengine.gpu.persistent.sharding import Sharding
from scanengine.gpu.persistent.step_kernels import Purpose, StepKernel
from scanengine.gpu.persistent.tiers import Tier, Tiers, Touch
from scanengine.gpu.printer import padded_bytes
from scanengine.gpu.tasks import Mask, Storing, ThreadTask
from scanengine.graph.sizes import Size, Substitution, floor_divide, total
from scanengine.loopir import ir
from scanengine.lowering import make_kernel
from scanengine.lowering.kernel import Access, AxisKind, Kernel, Load, ReduceStore, Store
from scanengine.lowering.program import Statement
from scanengine.lowering.views import Buffer, Source, Variable


class Range(NamedTuple):
    """The steps of one launch."""

    begin: Variable
    end: Variable
    most_steps: Variable
    """Those of every range but the last."""

    @property
    def turn(self) -> Size:
        """0 and 1 by turns."""
        return _parity(floor_divide(self.begin.size, self.most_steps.size))


def _parity(size: Size) -> Size:
    return size - 2 * floor_divide(size, 2)


class _Located(NamedTuple):
    """An access to one tier, in which positions along the dimensions `counted_within` start at the thread's
    or the block's first."""

    access: Access
    tier: Tier
    counted_within: Sequence[int] = ()
    private: Sequence[int] = ()
    """In global memory, the dimensions along which each block has its own copy."""
    row: Row | None = None


class Localised:
    def __init__(
        self,
        sharding: Sharding,
        layout: Layout,
        products: Mapping[StepKernel, ResidentProduct],
        partial: Sequence[set[Source]],
        room: int,
        steps: Range,
    ) -> None:
        """`partial` has the buffers of partial sums for each dimension. `room` is bytes of shared memory."""
        self._sharding, self._layout, self._mesh, self._products = sharding, layout, layout.mesh, products
        self._partial, self._range = partial, steps
        self._sums = {each.sums for each in products.values()}
        self.reserved: list[Buffer] = []
        self.before: list[Kernel] = []
        self.after: list[Kernel] = []
        """What must be launched before the loop and after it."""
        self._ends = self._replicated_states()
        self.on_chip = {x.fragments: not x.is_in_registers for x in products.values()}
        """With whether it is in shared memory, and not in registers."""
        self.on_chip |= {each.sums: True for each in products.values()}
        room -= sum(padded_bytes(buffer) for buffer, is_shared in self.on_chip.items() if is_shared)
        self.tiers = Tiers(sharding, layout, room, self._ends)
        for copies in self.tiers.copies.values():
            self.on_chip |= {copy.buffer: tier is Tier.SHARED for tier, copy in copies.items()}
        self._homes = sharding.steps.homes | self._alternating()
        self._copies: dict[Source, Buffer] = {}
        self._snapshots: dict[Source, Buffer] = {}
        self.work: dict[StepKernel, ThreadTask | ir.Call] = {}
        self.uses: dict[Statement, list[Use]] = {}
        for kernel in sharding.kernels:
            if kernel in products:
                self._product(kernel)
            elif kernel not in self.tiers.dropped:
                self._task(kernel)

    # Global memory.

    def _reserve(self, like: Buffer, rows: Size) -> Buffer:
        self.reserved.append(Buffer(like.dtype, (rows, *like.shape), like.name, like.origin))
        return self.reserved[-1]

    def _private(self, root: Source) -> list[int]:
        return [at for at in self._layout.across_blocks if root in self._partial[at]]

    def _replicated_states(self) -> dict[StepKernel, Buffer]:
        """The copies at the loop's ends, of each state that several blocks hold alike. One may finish a
        range before another starts it, so ranges hand such a state on in two snapshots by turns."""
        steps, found = self._sharding.steps, {}
        for kernel in (each for each in steps.statements if isinstance(each, StepKernel)):
            [state] = [buffer for buffer in kernel.buffers() if buffer in steps.homes]
            if not self._private(steps.root(state)) and not kernel.mapped.keys() >= {
                *self._layout.across_blocks
            }:
                found[kernel] = state
        return {kernel: state for kernel, state in found.items() if [*found.values()].count(state) == 2}

    def _alternating(self) -> dict[Buffer, Home]:
        """Scratch that passes between blocks gets two copies, which steps take in turn. A step then need not
        wait for other blocks to finish reading what the step before it wrote."""
        found = {}
        for buffer, counter in self._sharding.steps.scratch.items():
            if buffer in self.tiers.crossing and not self._private(buffer):
                row = self._reserve(buffer, 2).whole().row(_parity(counter.size))
                found[buffer] = Home(row, counter, 0, 2, is_kept=False)
        return found

    def _in_global_memory(self, access: Access) -> _Located:
        root, row = access.source, None
        if isinstance(root, Buffer) and (home := self._homes.get(root)):
            root, row = home.row.source, Row(home.counter, home.lag, home.period)
            access = replace(access, source=root, offset=access.offset + home.row.offset)
        if private := self._private(root):
            assert isinstance(root, Buffer)
            number, count = self._mesh.block_number(private)
            if root not in self._copies:
                copies = self._copies[root] = self._reserve(root, count)
                if root not in {*self._sharding.steps.reserved, *self._sharding.steps.loop.scratch}:
                    self.before += partials.spreading(root, copies)
                    self.after.append(partials.summing(root, copies))
            access = replace(access, source=self._copies[root], offset=access.offset + number * root.count)
        return _Located(access, Tier.GLOBAL, (), private, row)

    def _in_snapshot(self, kernel: StepKernel, turn: Size) -> _Located:
        state = self._ends[kernel]
        [access] = [each for each in kernel.accesses() if each.source is state]
        if kernel.purpose is Purpose.FILL:
            self._snapshots[state], row = self._reserve(state, 2), self._homes[state].row
            first = replace(row, offset=Substitution({self._range.begin: 0})(kernel.loads()[0].offset))
            self.before.append(make_kernel.copy(first, self._snapshots[state].whole().row(0), state.origin))
        return _Located(
            replace(access, source=self._snapshots[state], offset=turn * state.count), Tier.GLOBAL
        )

    # Tiers.

    def _on_chip(self, touch: Touch, tier: Tier) -> _Located:
        copy = self.tiers.copies[touch.access.source][tier]
        found = self.tiers.compact(touch, tier, copy.dimensions)
        assert found
        return _Located(replace(found[0], source=copy.buffer), tier, copy.dimensions)

    def _source(self, touch: Touch) -> _Located:
        kernel, access = touch
        if access.source in self._sums:
            return _Located(access, Tier.SHARED, self._layout.across_blocks)
        if kernel in self._ends and kernel.purpose is Purpose.FILL:
            return self._in_snapshot(kernel, self._range.turn)
        tier = self.tiers.read_from.get(touch, Tier.GLOBAL)
        return self._in_global_memory(access) if tier is Tier.GLOBAL else self._on_chip(touch, tier)

    def _targets(self, touch: Touch) -> Iterator[_Located]:
        kernel, access = touch
        yield from (self._on_chip(touch, tier) for tier in self.tiers.copies.get(access.source, ()))
        if kernel in self._ends and kernel.purpose is Purpose.WRITE_BACK:
            yield self._in_snapshot(kernel, 1 - self._range.turn)
            if self._ends[kernel] not in self.tiers.only_on_chip:
                return
        if kernel.purpose is not Purpose.FILL and access.source not in self.tiers.only_on_chip:
            yield self._in_global_memory(access)

    def _own(self, kernel: StepKernel, located: _Located, *, of_block: bool = False) -> Access:
        """The access as this thread makes it, with slots for positions. Or as its block does."""
        access, mesh = located.access, self._mesh
        strides, skipped = list(access.strides), []
        for dimension, axis in self._layout.mapped(kernel).items():
            is_within = dimension in located.counted_within
            if not is_within:
                skipped.append(
                    mesh.block_at[dimension]
                    * self._layout.chunk(dimension, kernel.shape[axis])
                    * strides[axis]
                )
            if not (of_block or (is_within and located.tier is Tier.REGISTERS)):
                skipped.append(mesh.thread_at[dimension] * strides[axis])
                strides[axis] *= mesh.dimensions[dimension].threads
        return replace(access, offset=access.offset + total(skipped), strides=tuple(strides))

    # Work.

    def _product(self, kernel: StepKernel) -> None:
        product, left = self._products[kernel], Touch(kernel, kernel.loads()[0])
        located = self._source(left)
        self.work[kernel] = product.multiplying(self._own(kernel, located, of_block=True))
        sums = Touch(kernel, kernel.stores[0].access)
        self.uses[kernel] = [self._use(left, located, (), (), writes=False)]
        self.uses[kernel].append(self._use(sums, self._source(sums), (), (), writes=True))

    def _alike(self, kernel: StepKernel, store: Store, located: _Located) -> tuple[set[int], set[int]]:
        """The dimensions along which threads, and blocks, would all store one value in one place."""
        mapped, layout = self._layout.mapped(kernel), self._layout
        is_reduction = isinstance(store, ReduceStore)
        alike = {
            at
            for at in layout.divided
            if at not in mapped or (is_reduction and kernel.kinds[mapped[at]] is AxisKind.REDUCED)
        }
        threads = set() if located.tier is Tier.REGISTERS else alike.intersection(layout.across_threads)
        blocks = alike.intersection(layout.across_blocks).difference(located.private)
        return threads, blocks if located.tier is Tier.GLOBAL else set()

    def _task(self, kernel: StepKernel) -> None:
        layout, mesh, mapped = self._layout, self._mesh, self._layout.mapped(kernel)
        targets = [(store, x) for store in kernel.stores for x in self._targets(Touch(kernel, store.access))]
        if not targets and kernel.variable is None:
            return
        alike = [self._alike(kernel, *each) for each in targets]
        # Where no store needs the threads along a dimension to repeat the work, only the first does it.
        idle = [set.intersection(*each) - {*mapped} for each in zip(*alike or [(set(), set())], strict=True)]
        reduced = tuple(sorted(at for at, axis in mapped.items() if kernel.kinds[axis] is AxisKind.REDUCED))
        sources = {access: self._source(Touch(kernel, access)) for access in kernel.loads()}
        uses = [self._use(Touch(kernel, x), at, *idle, writes=False) for x, at in sources.items()]
        stores, storing = [], []
        for (store, located), (threads, blocks) in zip(targets, alike, strict=True):
            stores.append(replace(store, access=self._own(kernel, located)))
            uses.append(self._use(Touch(kernel, store.access), located, threads, blocks, writes=True))
            private = self._private(self._sharding.steps.root(store.access.source))
            is_reduction = isinstance(store, ReduceStore)
            across = tuple(
                at for at in reduced if is_reduction and at in layout.across_blocks and at not in private
            )
            condition = (
                mesh.is_first(threads, blocks)
                if is_reduction
                else mesh.is_first(threads - idle[0], blocks - idle[1])
            )
            storing.append(Storing(condition, across, kernel.purpose is Purpose.ATOMIC_ADD))
        instructions = tuple(
            Load(self._own(kernel, sources.get(x.access) or _Located(x.access, Tier.GLOBAL)))
            if isinstance(x, Load)
            else x
            for x in kernel.instructions
        )
        self.uses[kernel] = [use for use in uses if use.buffer not in self._snapshots.values()]
        self.work[kernel] = ThreadTask(
            layout.shape(kernel),
            kernel.kinds,
            instructions,
            tuple(stores),
            kernel.origins,
            tuple(storing),
            self._masks(kernel),
            mesh.is_first(*idle),
            reduced,
            layout.unrolled(kernel),
            kernel.variable,
        )

    def _masks(self, kernel: StepKernel) -> dict[int, Mask]:
        masks, mesh = {}, self._mesh
        for dimension, axis in self._layout.mapped(kernel).items():
            length, (blocks, threads) = kernel.shape[axis], mesh.dimensions[dimension]
            if blocks * threads * (slots := self._layout.slots(dimension, length)) != length:
                masks[axis] = Mask(mesh.first_position(dimension, slots), threads, length)
        return masks

    def _use(
        self,
        touch: Touch,
        located: _Located,
        first_threads: Collection[int],
        first_blocks: Collection[int],
        *,
        writes: bool,
    ) -> Use:
        """Along `first_threads` and `first_blocks`, only the first makes the access."""
        layout, (kernel, access) = self._layout, touch
        placements = () if access.source in self._sums else self._sharding.placement(kernel, access)
        shards = {at: each for at, each in enumerate(placements) if isinstance(each, Sharded)}
        is_joint = kernel.purpose is Purpose.RESIDENT_PRODUCT
        threads = tuple(
            FIRST if at in first_threads else None if is_joint else shards.get(at)
            for at in layout.across_threads
        )
        blocks = tuple(
            (at, FIRST if at in first_blocks else shards.get(at))
            for at in layout.across_blocks
            if located.tier is Tier.GLOBAL and at not in located.private
        )
        if located.tier is Tier.REGISTERS:
            threads = ()
        return Use(located.access.source, writes, located.row, _span(access, kernel), blocks, threads)


def _span(access: Access, kernel: StepKernel) -> range | None:
    """The addresses that `access` stays within, if they are numbers."""
    reaches = [stride * (n - 1) for stride, n in zip(access.strides, kernel.shape, strict=True)]
    known = [n for n in (access.offset, *reaches) if isinstance(n, int)]
    if access.lookups or len(known) <= len(reaches):
        return None
    offset, *rest = known
    return range(offset + sum(min(n, 0) for n in rest), offset + sum(max(n, 0) for n in rest) + 1)
