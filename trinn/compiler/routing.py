"""How arrays pass from a model's inputs, through its stages, to its outputs."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.compiler.binding import Arrays
from trinn.compiler.stages import Stage
from trinn.graph.ir import Graph
from trinn.graph.types import Array


class Routing:
    """A request keeps a list of arrays: the model's inputs, and then the outputs of each stage in turn."""

    def __init__(self, graph: Graph, stages: Sequence[Stage]) -> None:
        values = [*graph.inputs, *(value for stage in stages for value in stage.outputs)]
        positions = {value: position for position, value in enumerate(values)}
        self._stage_inputs = [[positions[value] for value in stage.inputs] for stage in stages]
        self._outputs = {
            name: value.type.array.copy() if value.is_constant else positions[value]
            for name, value in graph.outputs.items()
        }
        self._input_count = len(graph.inputs)

    def inputs_of(self, stage: int, arrays: Arrays) -> Arrays:
        return [arrays[position] for position in self._stage_inputs[stage]]

    def outputs(self, arrays: Arrays) -> dict[str, Array]:
        """Each is the caller's own, even one that is an input, a constant, or another output too."""
        outputs: dict[str, Array] = {}
        taken = set(range(self._input_count))
        for name, origin in self._outputs.items():
            array = arrays[origin] if isinstance(origin, int) else origin
            assert array is not None  # only values inside a branch can be absent
            if isinstance(origin, int) and origin not in taken:
                taken.add(origin)
                outputs[name] = array
            else:
                outputs[name] = array.astype(array.dtype.newbyteorder("="), order="C")
        return outputs
