"""Compiles one placed stage, step by step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np

from trinn.compiler.costs import estimate
from trinn.compiler.layout import Layout
from trinn.compiler.memory import asks_for_workspace, plan_allocations, root_of
from trinn.compiler.numbering import Numbering
from trinn.compiler.placement import Placement
from trinn.compiler.plan import Constant, Instruction, Plan, Stow
from trinn.compiler.sequences import group
from trinn.compiler.slots import Slots
from trinn.compiler.subtensors import Sharing
from trinn.compiler.transfers import Located, Transfer, TransferKernel
from trinn.errors import Error, KernelError
from trinn.graph import ops
from trinn.graph.dims import nominal
from trinn.graph.ir import Node, Value
from trinn.graph.lazy import LazyType
from trinn.graph.types import Array, StaticType, TensorType


def plan_stage(
    located: Located,
    *,
    join: bool,
    chain: bool,
    stow: Stow = lambda array: array,
    checkpoint: Callable[[], None] = lambda: None,
) -> Plan:
    """Compile a stage to a plan.

    `join` and `chain` are those of `group`. `checkpoint` is called between kernels, and may raise.
    """
    live, fed = _live(located)
    placed, prepared = [node for node in live if node in located.placements], {}
    for node in _largest_first(placed):
        checkpoint()
        prepared[node] = _prepare(node, located.placements[node], stow)
    instructions = {node: prepared[node] for node in placed}

    sharing = Sharing(located, live, instructions)
    free = [(node, "the same bytes") for node in live if isinstance(node.op, ops.Alias) and node.sources]
    for node, verdict in sharing.verdicts.items():
        if verdict is None:
            del instructions[node]
            free.append((node, "sub-tensors"))
        else:
            instructions[node].reason += f"; copies, because {verdict}"
    _link(live, instructions)

    operations = group(list(instructions.values()), join=join, chain=chain)
    allocations = plan_allocations(located, operations, fed, sharing.views)
    decisive = {value for node in located.nodes for value in _read_by_rule(node, located)}
    slots = Slots(located, instructions.values(), sharing.views, fed, decisive)
    kinds = _kinds(located, instructions)
    constants = _take_constants(located, instructions, sharing, stow)
    return Plan(
        inputs=slots.inputs,
        outputs=slots.outputs,
        operations=operations,
        worked_out=[value for value in fed if value.producer],
        views=sharing.views,
        allocations=allocations,
        layout=Layout(
            located, kinds, instructions, allocations, sharing.views, constants, slots.inputs + slots.outputs
        ),
        constants=constants,
        free=free,
    )


def _live(stage: Located) -> tuple[list[Node], list[Value]]:
    """The nodes whose results are read from memory, and the values that the host must put there."""
    live: list[Node] = []
    read = dict.fromkeys(stage.outputs)
    for node in reversed(stage.nodes):
        if node not in stage.host and any(value in read for value in node.outputs):
            live.append(node)
            read |= dict.fromkeys(node.operands)
    fed = [
        value
        for value in read
        if not value.is_constant and (not value.producer or value.producer in stage.host)
    ]
    return live[::-1], fed


def _largest_first(nodes: Iterable[Node]) -> list[Node]:
    """A lazy weight is held twice while it is packed, which costs least before the others are there."""

    def lazy_bytes(node: Node) -> int:
        return sum(value.type.nbytes for value in node.inputs if isinstance(value.type, LazyType))

    return sorted(nodes, key=lazy_bytes, reverse=True)


def _prepare(node: Node, placement: Placement, stow: Stow) -> Instruction:
    backend, op = placement.backend, node.op
    _held = [value.type.value for value in node.inputs]  # so that no lazy constant is made twice meanwhile
    try:
        kernel = TransferKernel(backend, op.upward) if isinstance(op, Transfer) else backend.prepare(node)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise KernelError(f"{node}: {backend.id} could not prepare it: {error}") from error
    seconds = estimate(op, node.input_types, [value.type for value in node.outputs], backend.config)
    for position in kernel.packed:
        _drop_contents(node.inputs[position])
    kernel.packed = {position: stow(array) for position, array in kernel.packed.items()}
    return Instruction(node, backend, kernel, placement.reason, seconds)


def _drop_contents(value: Value) -> None:
    """Free a constant that its one reader has packed, so that no model is held twice. It stays a constant."""
    value.type = TensorType.of(np.broadcast_to(np.zeros((), value.dtype), value.type.sizes))


def _link(live: list[Node], instructions: Mapping[Node, Instruction]) -> None:
    """Fill in each instruction's `needs`, looking through the nodes that copy nothing."""
    writers: dict[Value, list[Instruction]] = {}
    for node in live:
        needs: dict[Instruction, list[Value]] = {}
        for value in dict.fromkeys(node.operands):
            for writer in writers.get(value, []):
                needs.setdefault(writer, []).append(value)
        if node in instructions:
            instructions[node].needs = needs
        writers |= dict.fromkeys(node.outputs, [instructions[node]] if node in instructions else list(needs))


def _read_by_rule(node: Node, stage: Located) -> list[Value]:
    """The inputs whose contents binding looks at."""
    return [*node.parameters, *(node.operands if node in stage.host else ())]


def _kinds(stage: Located, instructions: Mapping[Node, Instruction]) -> dict[Node, int]:
    """A number for each node, which it shares with those that bind as it does. See `ShapeRule`."""
    numbers = Numbering[Hashable]()
    kinds = {}
    for node in stage.nodes:
        inputs = [(value.dtype, value.shape if value.is_constant else None) for value in node.inputs]
        contents = [value.type.array.tobytes() for value in _read_by_rule(node, stage) if value.is_constant]
        maker = _likeness(instructions[node]) if node in instructions else None
        likeness = node.op, node.is_narrowed, node in stage.host, maker, *inputs, *contents
        kinds[node] = numbers[likeness if node.op.is_pure else node]
    return kinds


def _likeness(instruction: Instruction) -> Hashable:
    """What two instructions' kernels must have in common to bind alike."""
    kernel = instruction.kernel
    if kernel.is_relocatable:  # it may have been prepared for the sizes that are known
        return instruction.backend, type(kernel), kernel.variant, *map(_known_sizes, instruction.node.inputs)
    # Any other kernel's workspace may depend on its weights.
    return instruction if asks_for_workspace(kernel) else instruction.backend


def _known_sizes(value: Value) -> Hashable:
    """A value's sizes, with a guess for each unknown one, whose symbol may differ between layers."""
    return value.type.dims and tuple((nominal(dim), isinstance(dim, int)) for dim in value.shape)


def _take_constants(
    stage: Located, instructions: Mapping[Node, Instruction], sharing: Sharing, stow: Stow
) -> dict[Value, Constant]:
    """Move the arrays out of the values and kernels, so that only their stored copies stay alive."""
    constants: dict[Value, Constant] = {}

    def take(value: Value, packed: Array | None = None) -> None:
        root = root_of(value, sharing.views)
        if root.is_constant:
            array = stow(root.type.array) if packed is None else packed
            constants[root] = Constant(stage.locations[root].memory, array)
            root.type = StaticType(root.dtype, root.shape)

    for node in _largest_first(instructions):
        kernel = instructions[node].kernel
        for position in node.op.operands(len(node.inputs)):
            take(node.inputs[position], kernel.packed.get(position))
        kernel.packed = {}
    for value in stage.outputs:
        take(value)
    for value in (value for node in stage.nodes for value in node.inputs):
        if isinstance(value.type, LazyType):  # only its node's shape is needed, but the rule may read it
            value.type = TensorType.of(value.type.array)
    return constants
