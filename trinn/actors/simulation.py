"""The device actor of a simulated backend: it sleeps for the costs that the backend declares."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import cast

import trio

from trinn.actors.device import DeviceActor
from trinn.backends.interface import Simulation

INSTANT = 1e-9
"""trio shuffles the tasks that are ready at one moment. A virtual clock moves only when they are all
blocked, so deciding this much later sees all that they sent, and gives the same schedule every time."""


class SimulatedDevice(DeviceActor):
    """A device actor whose tasks end by trio's clock, in place of a doorbell."""

    _alarm: trio.CancelScope | None = None
    _due = math.inf
    _deferred: tuple[Callable[[], None], ...] = ()

    def when_settled(self, callback: Callable[[], None]) -> None:
        self._deferred += (callback,)
        self._wake_by(trio.current_time() + INSTANT)

    @trio.lowlevel.enable_ki_protection
    async def listen(self) -> None:
        simulation = cast("Simulation", self.backend)
        while True:
            with trio.move_on_at(self._due) as self._alarm:
                await trio.sleep_forever()
            now, deferred = trio.current_time(), self._deferred
            self._due, self._deferred = math.inf, ()
            for callback in deferred:
                callback()
            self._wake_by(simulation.advance(now))
            if ended := simulation.collect():
                self._end_all(ended)
                self.when_settled(self._dispatch)

    def _wake_by(self, deadline: float) -> None:
        self._due = min(self._due, deadline)
        if self._alarm is not None:
            self._alarm.deadline = self._due
