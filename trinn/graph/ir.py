"""Values, nodes and graphs.

A graph is an immutable expression: whatever its outputs depend on. A pass builds a new one, so code
that nothing uses is gone without being looked for.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trinn.errors import KernelError, ModelError, UnsupportedError
from trinn.graph import limits
from trinn.graph.boundary import Boundary
from trinn.graph.descriptions import Metadata
from trinn.graph.dims import Shape
from trinn.graph.lazy import LazyType, lazy
from trinn.graph.narrow import NARROW, kind_of
from trinn.graph.ops import Alias, Map, Op, Switch, Transpose, Types
from trinn.graph.types import Array, DType, NotYetKnown, Quantization, TensorType

Evaluator: TypeAlias = Callable[[Op, Sequence[Array]], Sequence[Array]]
Operand: TypeAlias = "Value | ArrayLike"

FOLDING_GROWTH = 1 << 22
"""Folding may make a constant this many bytes larger than its inputs; more is left to the kernels."""


class Source(NamedTuple):
    """An operator of the model file."""

    operator: str
    name: str

    def __str__(self) -> str:
        return f'{self.operator} "{self.name}"'


class PackagedSource(Source):
    """An operator of one `model` of a package. It is still a pair."""

    model: str

    @classmethod
    def of(cls, model: str, operator: str, name: str) -> PackagedSource:
        source = cls(operator, name)
        source.model = model
        return source


_evaluator: ContextVar[Evaluator | None] = ContextVar("evaluator", default=None)
_sources: ContextVar[tuple[Source, ...]] = ContextVar("sources", default=())
_serials = itertools.count()

enclosing_branch: ContextVar[tuple[Value, bool] | None] = ContextVar("enclosing_branch", default=None)
"""The condition of the branch that is being built, and the value for which it runs."""


class Value:
    """A tensor in a graph: an input, a constant, or a node's output. Arithmetic on it adds nodes."""

    __slots__ = ("__dict__", "__weakref__", "producer")  # `_Output` keeps the dict, but not the producer

    quantization: Quantization | None = None
    """What the model file says its integers stand for. It is for users to read, and passes drop it."""

    __array_ufunc__ = None  # so that `array * value` comes here

    def __init__(self, type: TensorType, producer: Node | None = None, name: str = "") -> None:
        self.type, self.producer, self.name = type, producer, name

    def __repr__(self) -> str:
        return f"<Value {self.name or (self.producer.op.name if self.producer else 'constant')}: {self.type}>"

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def is_constant(self) -> bool:
        return self.type.is_constant

    def __add__(self, other: Operand) -> Value:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return elementwise("div", other, self)

    def __neg__(self) -> Value:
        return elementwise("neg", self)


class _Output:
    """A node's weak reference to one of its outputs, with the attributes to make it again once it is gone.

    A strong one would form a cycle. Then a dropped graph and its weights would wait for a full garbage
    collection, which stops every thread for tens of milliseconds.
    """

    __slots__ = ("_attributes", "_reference")
    _remaking = threading.RLock()  # several threads may load one graph

    def __init__(self, value: Value) -> None:
        self._reference, self._attributes = weakref.ref(value), vars(value)

    def of(self, node: Node) -> Value:
        return self._reference() or self._remade(node)

    def _remade(self, node: Node) -> Value:
        with self._remaking:
            if (value := self._reference()) is None:
                value = Value(self._attributes["type"], node)
                value.__dict__, self._reference = self._attributes, weakref.ref(value)
            return value

    def __reduce__(self) -> tuple[Any, ...]:
        value = self._reference()
        if value is None:
            vars(value := Value.__new__(Value)).update(self._attributes)
        return _Output, (value,)


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """An op on its inputs. A node is always younger than its inputs, so `serial` is a topological order."""

    op: Op
    inputs: tuple[Value, ...]
    sources: tuple[Source, ...]
    _outputs: tuple[_Output, ...] = ()
    serial: int = field(default_factory=_serials.__next__)
    is_narrowed: bool = False
    """Whether its result is float16 only for speed, so that an overflow is an error and not an infinity."""

    def __repr__(self) -> str:
        return str(self.sources[0]) if self.sources else self.op.name

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple([output.of(self) for output in self._outputs])

    @outputs.setter
    def outputs(self, values: Iterable[Value]) -> None:
        self._outputs = tuple(map(_Output, values))

    @property
    def input_types(self) -> list[TensorType]:
        return [value.type for value in self.inputs]

    @property
    def operands(self) -> list[Value]:
        """The inputs that a kernel reads from memory."""
        return [self.inputs[position] for position in self.op.operands(len(self.inputs))]

    @property
    def parameters(self) -> list[Value]:
        """The inputs whose values the shape rule reads."""
        return [self.inputs[position] for position in self.op.parameters]


class Graph:
    """A model: placeholders for its inputs, and the values computed from them, by output name.

    `variables` gives the initial value of each piece of state. Its name is that of an input, which is its
    value before a run, and of an output, which is its value after. Those follow the model's own.
    """

    def __init__(
        self,
        inputs: Iterable[Value],
        outputs: Mapping[str, Value],
        *,
        name: str = "graph",
        variables: Mapping[str, Array] | None = None,
    ) -> None:
        self.inputs = tuple(inputs)
        self.outputs = dict(outputs)
        self.name = name
        self.variables: Mapping[str, Array] = dict(variables or {})
        self._metadata = Metadata(graph_name=name)
        self._defaults: tuple[Value, ...] = ()
        self._boundary: Boundary | None = None
        if len({value.name for value in self.inputs}) != len(self.inputs):
            raise ModelError(f"{name}: two inputs have the same name")

    @cached_property
    def _reachable(self) -> list[Node]:
        inputs, found, stack = set(self.inputs), set(), list(self.outputs.values())
        while stack:
            value = stack.pop()
            if value in inputs or value.is_constant or value.producer in found:
                continue
            if value.producer is None:
                raise ModelError(f'{self.name}: "{value.name}" is used, but is not among the inputs')
            found.add(value.producer)
            stack += value.producer.inputs
        return sorted(found, key=lambda node: node.serial)


def with_defaults(graph: Graph, placeholders: Iterable[Value]) -> Graph:
    """Note the inputs that a request may leave out. They are constants here, until a new import."""
    graph._defaults = tuple(placeholders)
    return graph


def defaults_of(graph: Graph) -> tuple[Value, ...]:
    return graph._defaults


def with_metadata(graph: Graph, metadata: Metadata) -> Graph:
    graph._metadata = metadata
    return graph


def metadata_of(graph: Graph) -> Metadata:
    return graph._metadata


def with_boundary(graph: Graph, boundary: Boundary | None) -> Graph:
    """Note how the graph's tensors carry strings, sequences, maps and optionals, if it has any."""
    graph._boundary = boundary
    return graph


def boundary_of(graph: Graph) -> Boundary | None:
    return graph._boundary


def model_of(node: Node) -> str:
    """The model of a package that the node comes from, if any."""
    return node.sources[0].model if node.sources and isinstance(node.sources[0], PackagedSource) else ""


def nodes(graph: Graph) -> list[Node]:
    """The nodes that the outputs depend on, in topological order."""
    return graph._reachable


def constants_of(graph: Graph) -> set[Value]:
    """The constants that its nodes read."""
    return {value for node in nodes(graph) for value in node.inputs if value.is_constant}


def copy_nodes(originals: Iterable[Node], copies: dict[Value, Value]) -> None:
    """Add the outputs of a copy of each node to `copies`, which holds what stands for their inputs."""
    for old in originals:
        inputs = tuple(copies.get(value, value) for value in old.inputs)
        new = Node(old.op, inputs, old.sources, is_narrowed=old.is_narrowed)
        new.outputs = tuple(Value(value.type, new, value.name) for value in old.outputs)
        copies.update(zip(old.outputs, new.outputs, strict=True))


@contextmanager
def folding(evaluator: Evaluator) -> Iterator[None]:
    """Inside, an op on constants gives constants in place of a node."""
    token = _evaluator.set(evaluator)
    try:
        yield
    finally:
        _evaluator.reset(token)


@contextmanager
def attributed_to(*sources: Source) -> Iterator[None]:
    """Inside, new nodes stand for these operators of the model file."""
    token = _sources.set(tuple(dict.fromkeys(sources)))
    try:
        yield
    finally:
        _sources.reset(token)


def constant(contents: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """A value that is known at load. The array is not copied until the graph is loaded."""
    array = np.asarray(contents, dtype)
    limits.check_shape(array.shape)
    return Value(TensorType.of(array.astype(supported_dtype(array.dtype), copy=False)))


def supported_dtype(dtype: DTypeLike) -> DType:
    """`dtype` in this machine's byte order."""
    if np.dtype(dtype) in NARROW:
        return np.dtype(dtype)
    native = np.dtype(dtype).newbyteorder("=")
    if native.kind not in "biuf" or native.itemsize > 8 or native.type.__module__ != "numpy":
        raise UnsupportedError(f"tensors of {native} are not supported")
    return native


def as_value(operand: Operand, dtype: DTypeLike | None = None) -> Value:
    """`operand` itself if it is a value, or else a constant of `dtype`."""
    return operand if isinstance(operand, Value) else constant(operand, dtype)


def apply_all(op: Op, *inputs: Value) -> tuple[Value, ...]:
    """The outputs of `op`: a new node's, or constants where they are already known."""
    types = [value.type for value in inputs]
    results = op.infer(types)
    limits.spend_nodes(max(len(results), len(inputs) // 4))
    evaluator = _evaluator.get()
    if evaluator is not None and _is_worth_folding(op, types, results):

        def fold() -> Sequence[Array]:
            return evaluator(op, [tensor.array for tensor in types])

        if isinstance(types[0], LazyType) and _only_restates(op):
            return (Value(lazy(results[0].dtype, results[0].sizes, lambda: fold()[0], *types)),)
        try:
            return tuple(map(constant, fold()))
        except KernelError:  # the node stays, and fails the requests that come to it
            inputs = confined(inputs[0]), *inputs[1:]
    if (symbols := _symbols(op, types, results[0])) is not None:
        if all(isinstance(element, int) for element in symbols.flat):
            return (constant(symbols, results[0].dtype),)
        results = (TensorType(results[0].dtype, results[0].dims, symbols=symbols),)
    node = Node(op, inputs, _sources.get())
    outputs = node.outputs = tuple(Value(result, node) for result in results)
    return outputs


def apply(op: Op, *inputs: Value) -> Value:
    """The only output of `op`."""
    (output,) = apply_all(op, *inputs)
    return output


def confined(x: Value) -> Value:
    """`x`, such that what reads it runs only with the branch being built, though it may be a constant."""
    if (branch := enclosing_branch.get()) is None:
        return x
    condition, when = branch
    return apply(Switch(when), x, condition)


def _is_worth_folding(op: Op, inputs: Types, results: Types) -> bool:
    if not op.folds or not all(tensor.is_constant for tensor in inputs):
        return False
    if not op.is_pure or not all(tensor.is_static for tensor in results):
        return False
    # Twice the inputs, so that weights stored as float16 always widen.
    given, made = (sum(tensor.nbytes for tensor in tensors) for tensors in (inputs, results))
    if made > 2 * given + FOLDING_GROWTH:
        return False
    is_small = all(tensor.is_small for tensor in (*inputs, *results))
    return is_small or limits.spend_on_folding(made, op.work(inputs, results))


def _only_restates(op: Op) -> bool:
    """Whether it gives its input's numbers in another shape, order or dtype, which is quick to do again."""
    return isinstance(op, Alias | Transpose) or (isinstance(op, Map) and op.primitives == ["cast"])


def _symbols(op: Op, inputs: Types, result: TensorType) -> Array | None:
    if result.dtype.kind != "i" or not result.is_small:
        return None
    try:
        symbols = op.symbols(inputs)
    except NotYetKnown:
        return None
    return None if symbols is None else symbols.reshape(result.sizes)


def elementwise(primitive: str, *operands: Operand) -> Value:
    """One scalar primitive, with broadcasting. Plain numbers and arrays take the other operands' dtype."""
    flags, shared = (operands[:1], operands[1:]) if primitive == "where" else ((), operands)
    dtype = next((operand.dtype for operand in shared if isinstance(operand, Value)), None)
    inputs = [*map(as_value, flags), *(_as_operand(operand, dtype) for operand in shared)]
    return apply(Map.single(primitive, [value.dtype for value in inputs]), *inputs)


def _as_operand(operand: Operand, dtype: DType | None) -> Value:
    if isinstance(operand, Value) or dtype is None or kind_of(dtype) == "f":
        with np.errstate(over="ignore"):
            return as_value(operand, dtype)
    array = np.asarray(operand)
    if array.dtype.kind == "f" and not all(math.isfinite(x) and x == int(x) for x in array.flat):
        raise ModelError(f"{operand} is not {dtype}")
    return constant(array, dtype)
