"""Compiles one placed stage, step by step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

from trinn.backends.interface import Backend, Repeatable
from trinn.compiler.costs import estimate
from trinn.compiler.memory import asks_for_workspace, plan_blocks, root_of
from trinn.compiler.numbering import Numbering
from trinn.compiler.placement import Placement
from trinn.compiler.plan import Constant, Instruction, Plan, Rule
from trinn.compiler.sequences import group
from trinn.compiler.stages import Stage
from trinn.compiler.subtensors import Sharing
from trinn.compiler.transfers import Located, Transfer, TransferKernel
from trinn.errors import Error, KernelError
from trinn.graph import ops
from trinn.graph.dims import nominal
from trinn.graph.ir import Node, Value
from trinn.graph.types import Array, TensorType


def plan_stage(
    stage: Stage,
    placements: Mapping[Node, Placement],
    backends: Sequence[Backend],
    *,
    join: bool,
    chain: bool,
    checkpoint: Callable[[], None] = lambda: None,
) -> Plan:
    """`join` and `chain` are those of `group`. `checkpoint` is called between kernels, and may raise."""
    located = Located(stage, placements, backends)
    live, fed = _live(located)
    instructions: dict[Node, Instruction] = {}
    for node in live:
        if node in located.placements:
            checkpoint()
            instructions[node] = _prepare(node, located.placements[node])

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
    return Plan(
        inputs=located.inputs,
        decisive=_decisive(located),
        outputs=located.outputs,
        operations=operations,
        rules=_rules(located, instructions),
        fed=fed,
        within=sharing.within,
        channels_first={value for value, location in located.locations.items() if location.channels_first},
        blocks=plan_blocks(located, operations, fed, sharing.within),
        constants=_take_constants(located, instructions, sharing),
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


def _prepare(node: Node, placement: Placement) -> Instruction:
    backend, op = placement.backend, node.op
    try:
        kernel = TransferKernel(backend, op.upward) if isinstance(op, Transfer) else backend.prepare(node)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise KernelError(f"{node}: {backend.id} could not prepare it: {error}") from error
    seconds = estimate(op, node.input_types, [value.type for value in node.outputs], backend.config)
    return Instruction(node, backend, kernel, placement.reason, seconds)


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


def _decisive(stage: Located) -> list[bool]:
    read = {value for node in stage.nodes for value in _read_by_rule(node, stage)}
    return [value in read for value in stage.inputs]


def _read_by_rule(node: Node, stage: Located) -> list[Value]:
    """The inputs whose contents binding looks at."""
    return [*node.parameters, *(node.operands if node in stage.host else ())]


def _rules(stage: Located, instructions: Mapping[Node, Instruction]) -> list[Rule]:
    kinds = Numbering[Hashable]()
    rules = []
    for node in stage.nodes:
        instruction, evaluated = instructions.get(node), node in stage.host
        inputs = [(value.dtype, _sizes(value.type), value.is_constant) for value in node.inputs]
        contents = [value.type.array.tobytes() for value in _read_by_rule(node, stage) if value.is_constant]
        maker = instruction and _likeness(instruction)
        likeness = node.op, node.is_narrowed, evaluated, maker, *inputs, *contents
        kind = kinds[likeness if node.op.is_pure else node]
        varying = [position for position, value in enumerate(node.inputs) if not value.is_constant]
        rules.append(Rule(node, instruction, evaluated, kind, varying))
    return rules


def _likeness(instruction: Instruction) -> Hashable:
    """What its kernel must have in common with another's for the two to bind alike."""
    kernel = instruction.kernel
    if isinstance(kernel, Repeatable):
        return instruction.backend, type(kernel), kernel.variant
    # Any other kernel's workspace may depend on its weights.
    return instruction if asks_for_workspace(kernel) else instruction.backend


def _sizes(tensor: TensorType) -> Hashable:
    """Its sizes, without the names of the unknown ones, which differ from layer to layer."""
    return tensor.dims and tuple((nominal(dim), isinstance(dim, int)) for dim in tensor.dims)


def _take_constants(
    stage: Located, instructions: Mapping[Node, Instruction], sharing: Sharing
) -> dict[Value, Constant]:
    """Move the arrays out of the values and kernels, so that only their stored copies stay alive."""
    constants: dict[Value, Constant] = {}

    def take(value: Value, packed: Array | None = None) -> None:
        root = root_of(value, sharing.within)
        if root.is_constant:
            array = root.type.array if packed is None else packed
            constants[root] = Constant(stage.locations[root].memory, array)
            root.type = TensorType(root.dtype, root.shape)

    for node, instruction in instructions.items():
        for position in node.op.operands(len(node.inputs)):
            take(node.inputs[position], instruction.kernel.packed.get(position))
        instruction.kernel.packed = {}
    for value in stage.outputs:
        take(value)
    return constants
