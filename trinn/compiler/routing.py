"""How arrays pass from a graph's inputs, through its stages, to its outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from trinn.compiler.binding import Arrays
from trinn.compiler.stages import Stage
from trinn.graph.ir import Graph, Value
from trinn.graph.types import Array


class Routing:
    """A request keeps a list of arrays: the graph's inputs, and then the outputs of each stage in turn."""

    def __init__(self, graph: Graph, stages: Sequence[Stage]) -> None:
        values = [*graph.inputs, *(value for stage in stages for value in stage.outputs)]
        positions = {value: position for position, value in enumerate(values)}

        def origins(wanted: Iterable[Value]) -> list[int | Array]:
            return [value.type.array.copy() if value.is_constant else positions[value] for value in wanted]

        self._stage_inputs = [origins(stage.inputs) for stage in stages]
        self._outputs = origins(graph.outputs.values())
        self._input_count = len(graph.inputs)

    def inputs_of(self, stage: int, arrays: Arrays) -> Arrays:
        return [arrays[origin] if isinstance(origin, int) else origin for origin in self._stage_inputs[stage]]

    def through_one_stage(self, graph_input: int, graph_output: int) -> tuple[int, int] | None:
        """Where an input and an output are among the only stage's, unless either is used elsewhere too."""
        taken, given = _positions(self._stage_inputs[0]), _positions(self._outputs)
        origin = given[graph_output]
        if graph_input not in taken or graph_input in given:
            return None
        if origin < self._input_count or given.count(origin) > 1:
            return None
        return taken.index(graph_input), origin - self._input_count

    def outputs(self, arrays: Arrays) -> list[Array]:
        """Each is the caller's own, even one that is an input, a constant, or another output too."""
        outputs = []
        taken = set(range(self._input_count))
        for origin in self._outputs:
            array = arrays[origin] if isinstance(origin, int) else origin
            if array is None:  # no model outputs a value of a branch not taken, but a comparison does
                array = np.empty(0)
            if isinstance(origin, int) and origin not in taken:
                taken.add(origin)
                outputs.append(array)
            else:
                outputs.append(array.astype(array.dtype.newbyteorder("="), order="C"))
        return outputs


def _positions(origins: Sequence[int | Array]) -> list[int]:
    """A constant has none, which is -1 here."""
    return [origin if isinstance(origin, int) else -1 for origin in origins]
