"""What the runtime asks of a backend. All of it is synchronous."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from trinn.backends.tensor import Buffer, Tensor, host_buffer
from trinn.graph.ir import Node
from trinn.graph.narrow import NARROW
from trinn.graph.ops import Types
from trinn.graph.pages import ALIGNMENT, lies_in_pages
from trinn.graph.types import Array, DType

ALL_DTYPES = frozenset([*map(np.dtype, "?bhiqBHIQefd"), *NARROW])


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the compiler and the device actor need to know of an open backend."""

    device: str
    """A description of the device, for people."""

    dtypes: Collection[DType] = ALL_DTYPES
    """The types that the backend has. It gets no node with others, and `supports` may refuse more."""

    host_memory: bool = True
    """Whether kernels work in host memory. If not, the backend allocates, uploads and downloads."""

    shares_memory: bool = False
    """Whether buffers from `allocate` are also `Buffer.on_host`, though it is not `host_memory`.

    Inputs and outputs then lie there, and their uploads and downloads have one place as source and target.
    """

    layout: Literal["NHWC", "NCHW"] = "NHWC"
    """How its kernels want the rank-4 tensors that are not constants: see `Tensor.channels_first`."""

    alignment: int = ALIGNMENT
    """What the offset of every whole tensor in a buffer must be a multiple of, in bytes."""

    subtensor_alignment: int | None = None
    """The alignment of the offset and the pitch of a view, or None if there can be no views."""

    largest_buffer: int | None = None
    """The most bytes that it can allocate at once. A larger arena is several buffers; a tensor never is."""

    lanes: int = 1
    """How many tasks can make progress at once."""

    shares_cores: bool = True
    """Whether the backend uses the host's cores, so that overlapping with another such gains nothing."""

    flops: float = 5e9
    bandwidth: float = 5e9
    overhead: float = 20e-6
    """Rough arithmetic operations and bytes per second, and seconds per kernel, to size sequences by."""

    integer_speedup: float = 1
    """How many times `flops` the backend reaches in products of 8-bit numbers."""

    half_speedup: float = 1
    """The same for float16."""

    simulated: bool = False
    """Whether the backend is a `Simulation`."""

    half_precision: bool = False
    """Whether `precision="float16"` applies to it: its float16 kernels are fast, and sum in float32."""

    joins_projections: bool = False
    """Whether one product should make attention's queries, keys and values, which then all have gaps."""

    can_copy: bool = False
    """Whether there is `Backend.copy`, which lets tensors stay on the device between requests."""

    binds_slowly: bool = False
    """Whether `Kernel.bind` may block, to build a program say, and so must be called in a thread."""

    preempts: bool = False
    """Whether launched tasks run by their `Backend.prioritize` ranks, and give way while they run."""

    @property
    def capacity(self) -> int:
        """The most tasks that are ever launched and not yet collected."""
        return max(32, 4 * self.lanes) * (8 if self.preempts else 1)


class Kernel(ABC):
    """A node, prepared for one backend and for any sizes."""

    packed: Mapping[int, Array] = MappingProxyType({})
    """Constant inputs in the kernel's own layout, by position.

    Such an input's tensor keeps its type and gets these bytes. The runtime empties this attribute once
    it has stored them, and a kernel should keep no other reference to a large constant.
    """

    reads_gaps: bool = False
    writes_gaps: bool = False
    """Whether input 0, and whether output 0, may have strides that leave a `Tensor.gap`."""

    gapped_inputs: int = 1
    """How many inputs, from the first, `reads_gaps` is true of."""

    variant: Hashable = None
    """Whatever its `template` and its `workspace` depend on, besides its node's op and types."""

    def workspace(self, inputs: Types, outputs: Types) -> int:
        """The bytes of temporary memory that it needs for these static types.

        It is also asked at load, with guesses for the sizes that are not known yet.
        """
        return 0

    @abstractmethod
    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> Any:
        """Make a step that computes `outputs`, for `Backend.record`. It may run any number of times.

        The shape rule has passed, and some output has elements; an input may have none. No output
        overlaps an input. Outputs and the workspace hold garbage at the start of each run.
        """

    def template(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor
    ) -> Callable[[Sequence[Tensor]], Any]:
        """Do the part of `bind` that needs no addresses, and give a function that does the rest.

        That function takes inputs, outputs and a workspace of these types and strides, in one list.
        A kernel that overrides this is relocatable: layers with the same op, types and `variant` share
        one template whatever their weights, and it is given callers' arrays and state without copies.
        """
        return lambda tensors: self.bind(tensors[: len(inputs)], tensors[len(inputs) : -1], tensors[-1])

    @property
    def is_relocatable(self) -> bool:
        return type(self).template is not Kernel.template


Rank: TypeAlias = tuple[int, float]
"""A task's level and its turn. A lower level goes first, and within a level an earlier turn is preferred."""


class Span(NamedTuple):
    """When a lane worked on one step of a task, by `time.perf_counter`."""

    step: int
    lane: int
    start: float
    end: float


@dataclass(slots=True, eq=False)
class Token:
    """A token stands for a launched task until `Backend.collect` returns it."""

    error: Exception | None = None
    failed_step: int | None = None
    """Where the error is one step's, that step's position in what `Backend.record` was given."""

    spans: list[Span] = field(default_factory=list)
    """The times of the task's steps, which a backend that is `traced` fills in."""


class Backend(ABC):
    """A device and its kernels.

    `launch`, `prioritize`, `cancel` and `collect` come from the event loop alone and must not block. The
    rest may be called from any thread, several at once.
    """

    id: str
    config: Config

    traced: bool = False
    """Whether tokens should carry their `spans`. It is set before `open`."""

    @abstractmethod
    def open(self, doorbell: socket.socket) -> None:
        """Start, and set `config`. A byte sent to the non-blocking `doorbell` gets `collect` called."""

    @abstractmethod
    def close(self) -> None:
        """Drop what has not started, wait until no memory is in use, and end every thread."""

    def is_lost(self) -> bool:
        """Whether the device has stopped working, so that a new model should avoid it. It may block."""
        return False

    @abstractmethod
    def supports(self, node: Node) -> bool | str:
        """Answer True if the backend can run `node` at every size, or else give the reason why not."""

    @abstractmethod
    def prepare(self, node: Node) -> Kernel:
        """Compile what `node` needs, and pack its constants."""

    def preparing(self, checkpoint: Callable[[], None]) -> AbstractContextManager[None]:
        """A block in which a model's nodes are prepared. Their kernels are not bound until it has ended.

        So a backend may compile them all at the end. `checkpoint` raises if the load has been cancelled.
        """
        return nullcontext()

    def allocate(self, nbytes: int) -> Buffer:
        """Allocate a buffer, or raise `MemoryError` if there is no room. `nbytes` may be 0."""
        return host_buffer(nbytes)

    def allocate_staging(self, nbytes: int) -> Buffer | None:
        """Allocate host memory that the device copies fastest, if it has such. Dropping it frees it."""
        return None

    def store(self, array: Array) -> Buffer:
        """Give a buffer that holds a constant in row-major order. It may be the array's own memory."""
        if lies_in_pages(array):
            return Buffer(array.reshape(-1).view(np.uint8), array.nbytes, array.ctypes.data)
        buffer = host_buffer(array.nbytes)
        np.ndarray(array.shape, array.dtype, buffer.handle)[...] = array
        return buffer

    def free(self, buffer: Buffer) -> None:
        """Release a buffer that no launched task uses."""
        buffer.handle = None

    def upload(self, source: Tensor, target: Tensor) -> Any:
        """A step that copies from host memory, for a backend with memory of its own."""
        raise NotImplementedError

    def download(self, source: Tensor, target: Tensor) -> Any:
        """A step that copies to host memory, for a backend with memory of its own."""
        raise NotImplementedError

    def copy(self, source: Tensor, target: Tensor) -> Any:
        """A step that copies within its own memory, for a backend whose config says `can_copy`."""
        raise NotImplementedError

    def record(self, steps: Sequence[Any]) -> Any:
        """A task that runs `steps`, perhaps none, in order. It is never in flight twice at once."""
        return tuple(steps)

    def relocate(self, task: Any, steps: Sequence[Any], changed: Collection[int]) -> Any:
        """A task that runs `steps`, in place of an idle `task` that differs at the `changed` positions.

        Those steps do the same on other tensors. This is called on the event loop.
        """
        return self.record(steps)

    @abstractmethod
    def launch(self, task: Any, after: Sequence[Token], *, report: bool) -> Token:
        """Queue `task` behind the uncollected tokens `after`.

        The doorbell must ring when a task launched with `report` ends, and when the device falls idle.
        """

    def prioritize(self, token: Token, rank: Rank) -> None:  # noqa: B027
        """Give an uncollected task its rank, or a new one. It is called only where `Config.preempts`."""

    @abstractmethod
    def cancel(self, token: Token) -> None:
        """Skip as much of an uncollected task as can still be skipped. It is collected as any other."""

    @abstractmethod
    def collect(self) -> list[Token]:
        """The tokens of the tasks that have ended since the last call."""

    def can_run_inline(self, task: Any) -> bool:
        """Whether `run_inline` may be called now. A device with its own memory must judge the length."""
        return False

    def run_inline(self, task: Any) -> Token:
        """Run a very short task on the calling thread."""
        raise NotImplementedError


class Simulation(Backend):
    """A backend that takes time on the event loop's clock alone. It rings no doorbell."""

    @abstractmethod
    def advance(self, now: float) -> float:
        """End the tasks that are due and start those that can start. Gives the time when next to call."""


def answer_of(backend: Backend, node: Node) -> bool | str:
    """Ask `supports` about a node, if the config allows the node's tensors."""
    dtypes, largest = backend.config.dtypes, backend.config.largest_buffer
    for value in (*node.operands, *node.outputs):
        if value.dtype not in dtypes:
            return f"it has no {value.dtype} tensors"
        if largest is not None and value.type.is_static and value.type.nbytes > largest:
            return f"its buffers hold at most {largest:,} bytes, which is too few for {value.type}"
    return backend.supports(node)
