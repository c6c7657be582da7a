"""Plans which tensors share bytes of an arena, safely under every order that the executor allows.

Two allocations may overlap only if everything that touches one ends before anything writes the other. The
planner stacks conflicting allocations once, at load, by their nominal sizes. A binding keeps that order and
fills in the real sizes, which is quick, and safe whatever they are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trinn.backends.interface import Backend, Kernel
from trinn.compiler.plan import Allocation, Instruction, Operation, View
from trinn.compiler.samples import sample_of
from trinn.compiler.transfers import Located, Transfer
from trinn.errors import Error, ModelError
from trinn.graph.ir import Node, Value
from trinn.graph.limits import MOST_OVERLAPS


class _Moment(NamedTuple):
    operation: Operation
    position: int

    def precedes(self, other: _Moment) -> bool:
        if self.operation is other.operation:
            return self.position < other.position
        return bool(other.operation.ancestors >> self.operation.index & 1)


@dataclass(eq=False)
class _Life:
    """When an allocation is used.

    One with no writers is filled before the request starts, and a `kept` one is read after it ends.
    """

    allocation: Allocation
    writes: list[_Moment] = field(default_factory=list)
    last_uses: dict[Operation, _Moment] = field(default_factory=dict)
    kept: bool = False

    def precedes(self, moments: list[_Moment]) -> bool:
        uses = self.last_uses.values()
        return not self.kept and bool(moments) and all(use.precedes(at) for use in uses for at in moments)

    def has_ended(self, now: _Moment, settled: int) -> bool:
        """Whether it precedes `now`, and all its users are among the `settled` operations, a bit for each."""
        return self.precedes([now]) and all(settled >> user.index & 1 for user in self.last_uses)


def root_of(value: Value, views: Mapping[Value, View[Value]]) -> Value:
    while value in views:
        value = views[value].parent
    return value


def asks_for_workspace(kernel: Kernel) -> bool:
    return type(kernel).workspace is not Kernel.workspace


def plan_allocations(
    stage: Located, operations: list[Operation], fed: list[Value], views: Mapping[Value, View[Value]]
) -> list[Allocation]:
    lives = _lives(stage, operations, fed, views)
    conflicts = _conflicts(lives, operations)
    allocations = [life.allocation for life in lives]
    # Greedy packing depends on its order, and no one order wins on every model.
    orders: list[Callable[[Allocation], float]] = [
        lambda allocation: -allocation.nominal_bytes,
        lambda allocation: (
            -allocation.nominal_bytes - sum(other.nominal_bytes for other in conflicts[allocation])
        ),
        lambda allocation: -allocation.nominal_bytes * len(conflicts[allocation]),
    ]
    is_static = all(each.holder.type.is_static for each in allocations if isinstance(each.holder, Value))
    last = set() if is_static else _slots(stage, fed, views)
    for memory in dict.fromkeys(allocation.memory for allocation in allocations):
        own = [allocation for allocation in allocations if allocation.memory is memory]
        packings = [_pack(sorted(own, key=order), conflicts, last) for order in orders]
        offsets = min(packings, key=lambda packing: max(at + b.nominal_bytes for b, at in packing.items()))
        for allocation, offset in offsets.items():
            allocation.nominal_offset = offset

    allocations.sort(key=lambda allocation: allocation.nominal_offset)
    stacked: set[Allocation] = set()
    for allocation in allocations:
        allocation.below = [other for other in conflicts[allocation] if other in stacked]
        stacked.add(allocation)
    return allocations


def _slots(stage: Located, fed: list[Value], views: Mapping[Value, View[Value]]) -> set[Value]:
    """Find the inputs and outputs, and their copies in other memories. If any size varies, they go last.

    Otherwise each layer of a decoder takes the place of the cache that the one before has finished with. The
    layers are then stacked one above another, and all their sizes add up once they outgrow those places.
    """
    transfers = [node for node in stage.placements if isinstance(node.op, Transfer)]
    slots = {root_of(value, views) for value in (*fed, *stage.outputs)}
    ends = [{root_of(value, views) for value in (node.inputs[0], node.outputs[0])} for node in transfers]
    return slots.union(*(pair for pair in ends if pair & slots))


def _aligned(nbytes: int, memory: Backend) -> int:
    return nbytes + -nbytes % memory.config.alignment


def _lives(
    stage: Located, operations: list[Operation], fed: list[Value], views: Mapping[Value, View[Value]]
) -> list[_Life]:
    """List the life of each allocation, in the order of their first writes."""
    lives: dict[Value | Instruction, _Life] = {}

    def life_of(holder: Value | Instruction, memory: Backend, nbytes: int) -> _Life:
        if holder not in lives:
            lives[holder] = _Life(Allocation(holder, memory, _aligned(nbytes, memory)))
        return lives[holder]

    def storing(values: Iterable[Value]) -> list[_Life]:
        roots = [root for value in values if not (root := root_of(value, views)).is_constant]
        return [
            life_of(root, stage.locations[root].memory, root.type.nominal_count * root.dtype.itemsize)
            for root in roots
        ]

    early, late = _shared_with_host(stage, fed, views)
    storing(fed)
    filled = storing(early)
    for operation in operations:
        for position, instruction in enumerate(operation.instructions):
            node, now = instruction.node, _Moment(operation, position)
            written = storing(node.outputs)
            if (nbytes := _nominal_workspace(instruction)) is not None:
                written.append(life_of(instruction, stage.locations[node.outputs[0]].memory, nbytes))
            for life in written:
                if life not in filled:
                    life.writes.append(now)
            for life in written + storing(node.operands):
                life.last_uses[operation] = now
    for life in storing([*stage.outputs, *late]):
        life.kept = True
    return list(lives.values())


def _shared_with_host(
    stage: Located, fed: list[Value], views: Mapping[Value, View[Value]]
) -> tuple[list[Value], list[Value]]:
    """Find the values on devices that the host may write before a request, and those it may read after."""
    inputs, outputs = set(fed), {root_of(value, views) for value in stage.outputs}
    copies = [
        (node.inputs[0], node.outputs[0])
        for node, placement in stage.placements.items()
        if isinstance(node.op, Transfer) and placement.backend.config.shares_memory
    ]
    return (
        [target for source, target in copies if root_of(source, views) in inputs],
        [source for source, target in copies if root_of(target, views) in outputs],
    )


def _nominal_workspace(instruction: Instruction) -> int | None:
    """Size a workspace, or give None if none is ever needed. A guess for unknown sizes may be 0."""
    node, kernel = instruction.node, instruction.kernel
    if not asks_for_workspace(kernel):
        return None
    is_static = all(value.type.is_static for value in node.inputs + node.outputs)
    if is_static and all(value.is_constant for value in node.parameters):
        return _workspace(kernel, node) or None
    sample = sample_of(node)
    try:
        return 0 if sample is None else _workspace(kernel, sample)
    except Error:  # the kernel refuses sizes that no request may ever have
        return 0


def _workspace(kernel: Kernel, node: Node) -> int:
    outputs = [value.type for value in node.outputs]
    return kernel.workspace(node.input_types, outputs) if any(tensor.nbytes for tensor in outputs) else 0


def _conflicts(lives: list[_Life], operations: list[Operation]) -> dict[Allocation, list[Allocation]]:
    # What has ended before every later operation starts can conflict with nothing more, which keeps
    # the sweep linear on long chains.
    before_all_later = [-1] * len(operations)
    for index in range(len(operations) - 1, 0, -1):
        before_all_later[index - 1] = before_all_later[index] & operations[index].ancestors

    conflicts: dict[Allocation, list[Allocation]] = defaultdict(list)
    active: list[_Life] = []
    overlaps = 0
    for life in lives:
        if life.writes:
            first = life.writes[0]
            settled = before_all_later[first.operation.index]
            active = [other for other in active if not other.has_ended(first, settled)]
        for other in active:
            if other.allocation.memory is life.allocation.memory and not other.precedes(life.writes):
                conflicts[life.allocation].append(other.allocation)
                conflicts[other.allocation].append(life.allocation)
        overlaps += len(conflicts[life.allocation])
        if overlaps > MOST_OVERLAPS:
            raise ModelError(f"too many tensors are alive together; the limit is {MOST_OVERLAPS:,} pairs")
        active.append(life)
    return conflicts


def _pack(
    allocations: list[Allocation], conflicts: Mapping[Allocation, list[Allocation]], last: Container[Value]
) -> dict[Allocation, int]:
    """Give each allocation in turn the lowest hole that fits it. Those of no nominal size go on top."""
    offsets: dict[Allocation, int] = {}
    for allocation in sorted(allocations, key=lambda each: not each.nominal_bytes or each.holder in last):
        offset = 0
        for start, nbytes in sorted(
            (offsets[b], b.nominal_bytes) for b in conflicts[allocation] if b in offsets
        ):
            if 0 < allocation.nominal_bytes <= start - offset:
                break
            offset = max(offset, start + nbytes)
        offsets[allocation] = offset
    return offsets
