"""The actors that all models share, and the backends and tasks behind them."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import ExitStack

import trio

from trinn.actors.device import DeviceActor
from trinn.actors.ordering import Policy
from trinn.actors.simulation import SimulatedDevice
from trinn.actors.tensor_manager import TensorManager
from trinn.actors.tracing import Trace, Tracer, event_sink
from trinn.backends.doorbell import open_doorbell
from trinn.backends.interface import Backend
from trinn.backends.registry import warn_of_unused
from trinn.errors import DeviceError


class ActorSystem:
    """One runtime's TensorManager and device actors, and the nursery in which all its actors run."""

    def __init__(
        self,
        backends: Sequence[Backend],
        policy: Policy | None,
        trace: Trace | None,
        memory_limit: int | None,
    ) -> None:
        self.policy, self._trace = policy, trace
        self.tracer: Tracer | None = None
        self.manager = TensorManager(memory_limit)
        self.devices: dict[Backend, DeviceActor] = {}
        self.request_numbers = itertools.count()
        self.op_actors = 0
        self._backends = backends
        self._opened = ExitStack()
        self._nursery: trio.Nursery | None = None

    def open_backends(self, optional: Container[str] = ()) -> None:
        """Open each backend. This blocks, and whether or not it fails, `close_backends` must follow.

        A backend whose id is among `optional` is left out if it cannot be opened.
        """
        self._sink = None if self._trace is None else self._opened.enter_context(event_sink(self._trace))
        for backend in self._backends:
            backend.traced = self._sink is not None
            listener, doorbell = self._opened.enter_context(open_doorbell())
            try:
                backend.open(doorbell)
            except Exception as error:
                if backend.id in optional:
                    warn_of_unused(backend.id, error)
                    continue
                if isinstance(error, DeviceError):
                    raise
                raise DeviceError(f"{backend.id} cannot be opened: {error}") from error
            self._opened.callback(backend.close)
            actor = SimulatedDevice if backend.config.simulated else DeviceActor
            self.devices[backend] = actor(backend, listener, self.policy, self.manager)

    async def close_backends(self, *, at_exit: bool = False) -> None:
        """Wait until every device has stopped, and only then free their memory."""
        try:
            if at_exit:  # early releases of Python 3.12 start no thread then
                self._opened.close()
            else:  # with a limiter of its own, since whatever holds trio's threads may be waiting for this
                await trio.to_thread.run_sync(self._opened.close, limiter=trio.CapacityLimiter(1))
        finally:
            self.manager.free_everything()
        if self.tracer is not None and self.tracer.error is not None:
            raise self.tracer.error

    @trio.lowlevel.enable_ki_protection
    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Run until `stop`. Cancellation from outside does not reach the actors, so clean-up can use them."""
        await trio.lowlevel.checkpoint_if_cancelled()  # or `start` would wait for the shielded actors to end
        if self._sink is not None:
            self.tracer = Tracer(self._sink, list(self.devices))
            self.manager.ledger.watcher = self.tracer.memory
            for device in self.devices.values():
                device.tracer = self.tracer
        async with trio.open_nursery() as self._nursery:
            self._nursery.cancel_scope.shield = True
            self.spawn(self.manager.serve, "TensorManager")
            self.spawn(self.manager.tidy, "pools")
            for backend, device in self.devices.items():
                self.spawn(device.serve, f"device {backend.id}")
                self.spawn(device.listen, f"doorbell {backend.id}")
            task_status.started()

    def spawn(self, actor: Callable[[], Awaitable[None]], name: str) -> None:
        assert self._nursery is not None
        self._nursery.start_soon(actor, name=f"trinn {name}")

    def stop(self) -> None:
        if self._nursery is not None:
            self._nursery.cancel_scope.cancel()
