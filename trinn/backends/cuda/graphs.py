"""A chain of commands as one CUDA graph, in which a kernel costs about 1 µs, and nothing on the host."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from trinn.backends.cuda.library import Context, address_of, check
from trinn.backends.gpu.commands import Direction
from trinn.backends.gpu.native import Rows, row
from trinn.backends.linking import WORD

_HOST, _DEVICE = 1, 2

COPIES = {
    Direction.UP: ("cuMemcpyHtoDAsync_v2", _HOST, _DEVICE),
    Direction.DOWN: ("cuMemcpyDtoHAsync_v2", _DEVICE, _HOST),
    Direction.WITHIN: ("cuMemcpyDtoDAsync_v2", _DEVICE, _DEVICE),
}
"""The function for each direction, and the kinds of memory that it reads and writes."""

_KERNEL_NODE_PARAMS = struct.Struct("Q7I2Q")

_MEMCPY3D = struct.Struct("32x3Q32x" * 2 + "3Q")
"""The source's and the target's kind, host address and device address; then width, height and depth."""

_PROGRAMMATIC_EDGE = struct.pack("3B5x", 1, 0, 1)
"""A `CUgraphEdgeData`: its two ports and its type."""

Command: TypeAlias = Sequence[int]
"""A row that launches a kernel, copies, or records an event."""


class Graph:
    """The driver copies each command's arguments, so a command that changes must be given to `update`."""

    def __init__(self, context: Context, commands: Sequence[Command]) -> None:
        self._context = context
        self._graph = context.make("make a graph", "cuGraphCreate", "cuGraphDestroy", 0)
        self._nodes = array("Q", bytes(WORD * len(commands)))
        first, calls = self._nodes.buffer_info()[0], _Calls(context)
        launch = address_of("cuLaunchKernel")
        for number, command in enumerate(commands):
            node = first + number * WORD
            overlaps = context.overlaps_kernels and number and command[0] == commands[number - 1][0] == launch
            after = (node - WORD, 1) if number and not overlaps else (0, 0)
            calls.add("cuGraphAdd{}Node", command, node, self._graph.value, *after)
            if overlaps:
                calls.add_overlap(self._graph.value, node - WORD, node)
        check("make a graph", calls.make())
        self._executable = context.make(
            "make a graph", "cuGraphInstantiateWithFlags", "cuGraphExecDestroy", self._graph.value, 0
        )

    def update(self, commands: Iterable[tuple[int, Command]]) -> bool:
        """Replace the commands with these numbers. False if the driver will not, which spoils the graph."""
        calls = _Calls(self._context)
        for number, command in commands:
            calls.add("cuGraphExec{}NodeSetParams", command, self._executable.value, self._nodes[number])
        return not calls.make()

    def launch(self, stream: int) -> None:
        self._context.call("start an operation", "cuGraphLaunch", self._executable.value, stream)


class _Calls:
    """Calls that each describe a command to the driver as a node. They are made in one go."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._words = array("q")
        self._structs: list[array[int]] = []
        self._copies = {address_of(function): kinds for function, *kinds in COPIES.values()}

    def add(self, function: str, command: Command, *leading: int) -> None:
        """`function` has a gap for the kind of node."""
        kind, *description = self._describe(*command)
        self._words.extend(row(address_of(function.format(kind)), *leading, *description))

    def add_overlap(self, graph: int, earlier: int, later: int) -> None:
        """Let a kernel start when an earlier one says so. Both are addresses of their nodes' handles."""
        function = address_of("cuGraphAddDependencies_v2")
        self._words.extend(row(function, graph, earlier, later, self._keep(_PROGRAMMATIC_EDGE), 1))

    def make(self) -> int:
        with self._context:
            return Rows(self._words).replay()

    def _describe(self, function: int, *arguments: int) -> tuple[str, int] | tuple[str, int, int]:
        if function == address_of("cuLaunchKernel"):
            *kernel_and_sizes, _, parameters, extra = arguments
            return "Kernel", self._keep(_KERNEL_NODE_PARAMS.pack(*kernel_and_sizes, parameters, extra))
        if function == address_of("cuEventRecord"):
            return "EventRecord", arguments[0]
        target, source, nbytes, *_ = arguments
        reads, writes = self._copies[function]
        copy = _MEMCPY3D.pack(reads, source, source, writes, target, target, nbytes, 1, 1)
        return "Memcpy", self._keep(copy), self._context.handle

    def _keep(self, packed: bytes) -> int:
        self._structs.append(array("q", packed))
        return self._structs[-1].buffer_info()[0]
